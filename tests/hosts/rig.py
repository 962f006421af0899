"""Three Ray hosts on this machine, made of namespaces with no route out. Needs root.

    python -m tests.hosts.rig COMMAND...

runs the command on the head, with `RAY_ADDRESS` set. From Python, `call(function)` does so for a function.

Each host has its own address, name, /tmp, /dev/shm and home. Only the head sees the checkout. All see the
interpreter and shardgym, and import `tests`, `benchmarks` and `examples` as if they were installed.
The hosts share one PID namespace, so a process id means the same on each, and all end with the command.
"""

import json
import os
import pickle
import pkgutil
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.hosts.controls import ADDRESSES, RIG, Hosts

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
PROGRAMS = ("ip", "tc", "nft", "unshare", "nsenter", "setpriv")
INSTALLED = ("tests", "benchmarks", "examples")
SANDBOX = ("unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
FILTER = """table ip rig {
    set cut { type ipv4_addr; }
    chain in { type filter hook input priority 0; iif != lo ip saddr @cut drop; }
}"""


def why_unavailable():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not installed; run scripts/install-test-tools as root"
    if os.geteuid() or subprocess.run([*SANDBOX, "true"]).returncode:
        return "the three hosts need root, and network, mount and PID namespaces"
    return None


def launch(*command, cpus=(4, 4, 4), store_bytes=500_000_000, env=None, **options):
    """Run a command on the head of a new rig, as `subprocess.run` would. `env` is added on every host."""
    settings = json.dumps({"cpus": dict(zip(ADDRESSES, cpus, strict=True)), "store_bytes": store_bytes})
    first = [
        sys.executable,
        "-c",
        f"from {__spec__.name} import _first; _first()",
        settings,
        *map(str, command),
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TMPDIR"))}
    environment = {**inherited, "PATH": PATH, **(env or {})}
    return subprocess.run(
        ["setpriv", "--pdeathsig", "KILL", *SANDBOX, *first], cwd=ROOT, env=environment, **options
    )


def call(function, *arguments, **options):
    """What `function(hosts, *arguments)` returns on the head of a new rig, with Ray connected.

    The function is imported by name, also from a module that is run with `-m`. `options` are those of
    `launch`. Raises `CalledProcessError`.
    """
    name = f"{sys.modules[function.__module__].__spec__.name}:{function.__qualname__}"
    with tempfile.TemporaryFile(buffering=0) as file:
        pickle.dump((name, arguments), file)
        code = f"from {__spec__.name} import _answer; _answer({file.fileno()})"
        launch(sys.executable, "-c", code, pass_fds=[file.fileno()], check=True, **options)
        file.seek(0)
        return pickle.load(file)


def _answer(descriptor):
    os.set_inheritable(descriptor, False)
    with open(descriptor, "r+b") as file:
        file.seek(0)
        name, arguments = pickle.load(file)
        hosts = Hosts()
        hosts.connect()
        result = pkgutil.resolve_name(name)(hosts, *arguments)
        file.seek(0)
        pickle.dump(result, file)
    sys.stdout.flush()
    os._exit(0)  # Ray's exit hook would wait for a head that the function may have ended.


def _first():
    """The sandbox's first process. It reaps orphans, and its exit ends every process of the rig."""
    settings, command = json.loads(sys.argv[1]), sys.argv[2:]
    _run("mount", "-t", "tmpfs", "rig", "/run")
    for package in INSTALLED:
        _bind(ROOT / package, RIG / "site" / package)
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (RIG / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    _run("mount", "--bind", RIG / "hosts", "/etc/hosts")
    _run("mount", "--bind", os.devnull, "/etc/resolv.conf")
    _run("ip", "link", "add", "switch", "up", "type", "bridge")

    holders = {name: _new_host(name) for name in ADDRESSES}
    (RIG / "settings.json").write_text(json.dumps({**settings, "holders": holders}))
    os.environ.update(
        HOME="/tmp/home",
        PYTHONPATH=str(RIG / "site"),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        # Ray would start a worker for each CPU that the hosts claim.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    hosts = Hosts()
    os.environ["RAY_ADDRESS"] = hosts.ray_address
    with ThreadPoolExecutor() as threads:
        list(threads.map(hosts.start_ray, ADDRESSES))

    child = subprocess.Popen(hosts.command("head", *command), close_fds=False)
    while (ended := os.wait())[0] != child.pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _new_host(name):
    """Furnish a host, and return the id of the process that holds its namespaces open."""
    holder = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "infinity"], cwd="/").pid
    while Path(f"/proc/{holder}/comm").read_text() != "sleep\n":
        time.sleep(0.005)
    inside = ("nsenter", "--target", holder, "--net", "--uts", "--mount")
    _run("ip", "link", "add", name, "up", "master", "switch", "type", "veth", "peer", "eth0", "netns", holder)
    links = f"address add {ADDRESSES[name]}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
    _run(*inside, "ip", "-batch", "-", input=links)
    _run(*inside, "nft", "-f", "-", input=FILTER)
    _run(*inside, "hostname", name)

    # A folder that is to stay may lie under one that is covered, so it is set aside first.
    kept = [Path(sys.base_prefix), Path(sys.prefix), ROOT if name == "head" else ROOT / "src"]
    for number, folder in enumerate(kept):
        _bind(folder, RIG / "kept" / str(number), inside)
    for folder in (ROOT, "/tmp", "/dev/shm"):
        _run(*inside, "mount", "-t", "tmpfs", name, folder)
    for number, folder in enumerate(kept):
        _bind(RIG / "kept" / str(number), folder, inside)

    home = Path(f"/proc/{holder}/root/tmp/home")
    home.mkdir(exist_ok=True)
    # Without this file, Ray's head asks the cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return holder


def _bind(source, target, inside=()):
    _run(*inside, "mount", "--rbind", "-o", "X-mount.mkdir", source, target)


def _run(*command, input=None):
    subprocess.run(list(map(str, command)), input=input, text=True, check=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if reason := why_unavailable():
        print(f"NOT RUN: {reason}", file=sys.stderr)
        sys.exit(os.environ.get("CI") == "true")
    sys.exit(launch(*sys.argv[1:]).returncode)
