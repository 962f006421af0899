"""The rig is what the other tests take it for."""

import sys

from tests.support import ROOT, eventually

KNOCK = "import socket, sys; socket.create_connection((sys.argv[1], 6379), 0.5)"


def test_hosts_share_no_name_and_no_file_and_have_no_route_out(hosts, write):
    private = write("on_the_head", "")
    for name in hosts.names:
        assert hosts.run(name, "hostname").stdout == f"{name}\n"
        assert hosts.path(name, private).exists() == (name == "head")
        assert hosts.path(name, ROOT / "pyproject.toml").exists() == (name == "head")
        (route,) = hosts.run(name, "ip", "route").stdout.splitlines()
        assert route.startswith("10.77.0.0/24 dev eth0")


def test_a_cut_is_silent_and_spares_the_third_host(hosts):
    hosts.cut("node1", "head")
    assert "timed out" in hosts.run("node1", sys.executable, "-c", KNOCK, "head").stderr
    assert hosts.run("node2", sys.executable, "-c", KNOCK, "head").returncode == 0
    hosts.heal()
    assert hosts.run("node1", sys.executable, "-c", KNOCK, "head").returncode == 0


def test_a_left_process_is_found_on_its_host(hosts):
    with hosts.popen("node2", "sleep", "600") as process:
        try:
            eventually(lambda: hosts.left() == {process.pid: "node2: sleep 600"}, 10)
        finally:
            process.kill()
