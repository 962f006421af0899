"""Tests that start, and may damage, a cluster of their own."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardgym as sg
from shardgym.cluster.protocol import ClusterError
from tests import forked_workers
from tests.envs import by_index, config, kinds, numbered, shard
from tests.support import ROOT, all_gone, eventually, family, port_is_free, python, restarted

pytestmark = pytest.mark.ray

# Imported by every Python process below the test: it refuses, and notes, whatever leaves loopback.
GUARD = """
import os, sys

def guard(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost", None, os.uname().nodename):
        with open(os.environ["GUARD_LOG"], "a") as log:
            log.write(f"{event} {host}\\n")
        raise OSError("refused by the test")

sys.addaudithook(guard)
with open(os.environ["GUARD_LOG"] + ".loaded", "a") as log:
    log.write(".")
"""

DRIVER = """
import json, time
import shardgym as sg
from tests.envs import config, shard

gym = sg.build_sharded_gym_actors(config(shard(replicas=2, nodes="gpu", options={"grandchild": True})))
print(json.dumps([out.value["port"] for out in gym.run_rollouts([{"sleep": 0.2}] * 2)]), flush=True)
time.sleep(600)
"""


def test_embedded_ray_stays_on_loopback_and_out_of_home_and_dies_with_its_driver(tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    log = tmp_path / "guard.log"
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(home), "GUARD_LOG": str(log), "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as driver:
        try:
            ports = json.loads(driver.stdout.readline())
            processes = family(driver.pid)
            sockets = [each for pid in processes for each in psutil.Process(pid).net_connections()]
        finally:
            driver.kill()
        assert all_gone(processes) and all(map(port_is_free, ports))
        assert driver.stderr.read().count("embedded") == 1
    addresses = {address.ip for each in sockets for address in (each.laddr, each.raddr) if address}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert len((tmp_path / "guard.log.loaded").read_text()) >= 8
    assert not log.exists(), log.read_text()
    assert not list(home.iterdir())


def test_a_lost_node_is_replaced_before_ray_gives_it_up_and_the_cluster_ends_what_is_left(tmp_path):
    import ray

    before = set(family(os.getpid()))
    with sg.local_cluster([{"CPU": 0}, {"CPU": 1}, {"CPU": 1}, {"CPU": 1}]) as cluster:
        with pytest.raises(ClusterError, match="already connected"):
            sg.local_cluster()
        gym = sg.build_sharded_gym_actors(config(shard(replicas=2, options={"folder": str(tmp_path)})))
        lost, kept = gym.status()

        def cut_the_power():
            eventually(lambda: len(list(tmp_path.glob("began-*"))) == 4)
            cluster.kill_node(lost.node_id)
            (tmp_path / "go").touch()

        threading.Thread(target=cut_the_power).start()
        outcomes = by_index(gym.run_rollouts(numbered(4, until="go")))
        assert kinds(outcomes) == ["crashed", "ok", "crashed", "ok"]
        assert lost.node_id[:8] in outcomes[0].failure.message
        assert restarted(gym).node_id not in (lost.node_id, kept.node_id)

        # The first group now has a bundle on a dead node. Its other bundle must still take an actor.
        eventually(lambda: not all(node["Alive"] for node in ray.nodes()), 60)
        os.kill(kept.pid, signal.SIGKILL)
        assert restarted(gym, replica=1).node_id == kept.node_id
        assert kinds(gym.run_rollouts(numbered(4))) == ["ok"] * 4
        processes = set(family(os.getpid())) - before
    assert all_gone(processes)
    assert {status.state for status in gym.status()} == {"stopped"} and not ray.is_initialized()


def test_a_busy_extra_replica_gives_way_to_one_that_has_lost_its_node():
    elastic = shard("a", max_replicas=2, nodes={"for": "!b"})
    cfg = config(elastic, shard("b"), placement_strategy="SPREAD", max_in_flight=1)
    nodes = [{"CPU": 2}, {"CPU": 1, "labels": {"for": "b"}}]
    with forked_workers.local_cluster(nodes) as cluster, sg.build_sharded_gym_actors(cfg) as gym:
        moved = threading.Event()
        rows = ({"sleep": 0.2} for _ in iter(moved.is_set, True))

        def ready():
            return {each.name: each.node_id for each in gym.status() if each.state == "ready"}

        with ThreadPoolExecutor() as threads:
            outcomes = threads.submit(lambda: list(gym.run_rollouts(rows, route="a", max_pending=16)))
            try:
                before = eventually(lambda: len(now := ready()) == 3 and now)
                cluster.kill_node(before["b/0"])
                eventually(lambda: ready().get("b/0") == before["a/1"], 90)
            finally:
                moved.set()
        assert set(kinds(outcomes.result())) == {"ok"} and len(ready()) == 2
        assert kinds(gym.run_rollouts([{}], route="b")) == ["ok"]


def test_a_dead_address_fails_quickly_and_says_what_to_change(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(sg.ShardSetupError, match="Cannot join Ray at 127.0.0.1:1"):
        sg.build_sharded_gym_actors(config())


@pytest.mark.parametrize("nodes", [[], {"CPU": 1}, [{"cpu": 1}], [{"CPU": -1}], [{"num_gpus": 1}]])
def test_a_bad_node_is_refused(nodes):
    with pytest.raises(sg.ShardConfigError):
        sg.local_cluster(nodes)


def test_the_trainer_example_learns():
    done = python("examples/trainer.py")
    rewards = [float(line.split()[4].rstrip(",")) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and rewards[0] < 0.5 < 0.9 < rewards[-1]


def test_the_smoke_test_runs_from_a_wheel_with_no_extra(tmp_path):
    uv = [sys.executable, "-m", "uv", "--quiet", "--offline"]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    interpreter = tmp_path / "venv/bin/python"
    # The versions that are installed here are the ones in uv's cache.
    freeze = ["pip", "freeze", "--python", sys.executable, "--exclude-editable"]
    (tmp_path / "pins.txt").write_bytes(subprocess.check_output([sys.executable, "-m", "uv", *freeze]))
    install = ["pip", "install", "--python", interpreter, "--constraint", tmp_path / "pins.txt"]
    subprocess.run([*uv, *install, *tmp_path.glob("*.whl")], check=True)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [interpreter, "-m", "shardgym.smoke"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("│")] for line in done.stdout.splitlines() if "│" in line]
    assert [(row[1], row[4], row[6]) for row in rows] == [
        (name, "20", "0") for name in ("guess/0", "guess/1", "fractions/0")
    ]
    assert all(0 < float(row[5]) < 1 for row in rows)
    assert list((tmp_path / "venv").glob("lib/*/site-packages/shardgym/py.typed"))

    script = "import shardgym as sg; sg.build_sharded_gym_actors({'config_paths': ['a.yaml']})"
    done = subprocess.run([interpreter, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "NeMo Gym is not installed" in done.stderr and "shardgym[nemo]" in done.stderr


def test_a_small_chaos_run_keeps_every_promise():
    done = python(
        "benchmarks/chaos.py", "--rows=600", "--faults=4", "--gap=1.5", "--cold-starts=1", "--no-memory"
    )
    assert done.returncode == 0, done.stderr
    assert "600 rows, 4 faults: one right outcome each" in done.stdout


def test_starting_and_stopping_ray_leaves_no_thread():
    script = """
import psutil, shardgym as sg
from tests.support import eventually

def life(embedded):
    with sg.WorkerPool(abs) if embedded else sg.local_cluster([{"CPU": 1}]), sg.WorkerPool(abs) as pool:
        assert pool.map([-1])[0].value == 1

life(embedded=True)
first = psutil.Process().num_threads()
life(embedded=True)
life(embedded=False)
eventually(lambda: psutil.Process().num_threads() <= first)
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
