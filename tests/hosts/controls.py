"""What a process inside the rig can do to its hosts."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

RIG = Path("/run/rig")
ADDRESSES = {"head": "10.77.0.1", "node1": "10.77.0.2", "node2": "10.77.0.3"}
CHECKOUT = Path(__file__).parents[2]
# With these given, a raylet does not wait for its agents to name theirs, which fails on a busy machine.
AGENT_PORTS = {
    "runtime-env-agent-port": 1301,
    "metrics-export-port": 1302,
    "dashboard-agent-grpc-port": 1303,
    "dashboard-agent-listen-port": 1304,
}
RAYS_OWN = re.compile(
    r"ray::(IDLE|\w+Agent\b)|ray-dashboard|(\S+ (-\S+ )*)?\S+/site-packages/ray/|\S+ -m ray\."
)


def inside_rig():
    return (RIG / "settings.json").exists()


class Hosts:
    """Each is a Ray node, with its name as the label `host`, and "head" or "worker" as the label `role`."""

    names = tuple(ADDRESSES)
    ray_address = f"{ADDRESSES['head']}:6379"

    def __init__(self):
        settings = json.loads((RIG / "settings.json").read_text())
        self.cpus = settings["cpus"]
        self._store_bytes = settings["store_bytes"]
        self._holders = settings["holders"]
        self._slowed = set()

    def address(self, name):
        return ADDRESSES[name]

    def path(self, name, path):
        """Where this process finds a host's own file, given by its absolute path there."""
        return Path(f"/proc/{self._holders[name]}/root{path}")

    # Processes.

    def command(self, name, *argv, cwd=None):
        """The command line that runs `argv` on a host: in the checkout on the head, and at home elsewhere."""
        cwd = cwd or (CHECKOUT if name == "head" else "/tmp/home")
        enter = ["nsenter", "--target", self._holders[name], "--net", "--uts", "--mount"]
        return list(map(str, [*enter, "env", "--chdir", cwd, *argv]))

    def run(self, name, *argv, cwd=None, timeout=120, **options):
        """Run a command on a host to its end, and capture what it prints."""
        command = self.command(name, *argv, cwd=cwd)
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)

    def popen(self, name, *argv, cwd=None, **options):
        return subprocess.Popen(self.command(name, *argv, cwd=cwd), text=True, **options)

    def host_of(self, pid):
        """None for a process that has ended."""
        with contextlib.suppress(OSError):
            network = os.readlink(f"/proc/{pid}/ns/net")
            for name, holder in self._holders.items():
                if os.readlink(f"/proc/{holder}/ns/net") == network:
                    return name
        return None

    def pids(self, name):
        """A host's live processes, but for this one and its ancestors."""
        spared = {self._holders[name], os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
        return [pid for pid in psutil.pids() if pid not in spared and self.host_of(pid) == name]

    def left(self, *names):
        """The processes that are neither Ray's daemons nor its idle workers, as `{pid: "host: command"}`."""
        found = {}
        for name in names or self.names:
            for pid in self.pids(name):
                if (command := _command_of(pid)) and not RAYS_OWN.match(command):
                    found[pid] = f"{name}: {command}"
        return found

    # Faults.

    def cut(self, name, *peers):
        """Drop, in silence, all that a host and its peers (by default both) send each other."""
        for peer in peers or set(self.names) - {name}:
            for here, there in ((name, peer), (peer, name)):
                self._do(here, "nft", f"add element ip rig cut {{ {ADDRESSES[there]} }}")

    def slow(self, name, mbit):
        """Limit a host's link to `mbit` Mbit/s each way."""
        self._slowed.add(name)
        self._shape(name, "replace", "tbf", "rate", f"{mbit}mbit", "burst", "128kb", "latency", "100ms")

    def heal(self):
        """Undo every cut and slow link."""
        for name in self.names:
            self._do(name, "nft", "flush set ip rig cut")
        while self._slowed:
            self._shape(self._slowed.pop(), "delete")

    def freeze(self, name):
        """Stop all of `pids(name)`. The host's kernel still accepts connections and data."""
        self._signal_all(name, signal.SIGSTOP)

    def thaw(self, name):
        self._signal_all(name, signal.SIGCONT)

    def crash(self, name):
        """Kill all of `pids(name)`. Ray takes about 15 s to declare the node dead."""
        self._signal_all(name, signal.SIGKILL)

    def revive(self, name):
        """Start Ray again on a host whose raylet has ended or was declared dead, and wait until it has joined.

        Heal and thaw first. What else runs there is left alone. Does nothing to a live node.
        """
        if self._raylets(name) and self.node_id(name):
            return
        # A raylet ends once it hears that it was declared dead.
        _until(lambda: not self._raylets(name), f"the old raylet of {name} still runs")
        _until(lambda: not self.node_id(name), f"Ray still lists the old node of {name}")
        for pid in self.pids(name):
            if RAYS_OWN.match(_command_of(pid)):
                _send(pid, signal.SIGKILL)  # Old agents would hold their ports.
        self.start_ray(name)
        _until(lambda: self.node_id(name), f"{name} has not joined")

    # Ray.

    def connect(self):
        """Make this process a driver."""
        import ray

        ray.init(self.ray_address)
        _until(lambda: all(map(self.node_id, self.names)), "a host has not joined")

    def node_id(self, name):
        """None while Ray lists no live node for the host."""
        import ray

        live = (node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Labels"]["host"] == name)
        return next(live, None)

    def start_ray(self, name):
        options = {
            "node-ip-address": ADDRESSES[name],
            "labels": f"host={name},role={'head' if name == 'head' else 'worker'}",
            "num-cpus": self.cpus[name],
            "object-store-memory": self._store_bytes,
            **AGENT_PORTS,
        }
        if name == "head":
            role = ["--head", "--port=6379", "--include-dashboard=false"]
        else:
            role = [f"--address={self.ray_address}"]
        command = self.command(
            name, "ray", "start", *role, *(f"--{key}={value}" for key, value in options.items())
        )
        # The daemons would keep a pipe open.
        with tempfile.TemporaryFile("w+", dir=RIG) as log:
            if subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=180
            ).returncode:
                log.seek(0)
                raise RuntimeError(f"Ray did not start on {name}:\n{log.read()}")

    def _raylets(self, name):
        return [pid for pid in self.pids(name) if _command_of(pid).partition(" ")[0].endswith("/raylet")]

    def _signal_all(self, name, number):
        reached = set()
        while pids := set(self.pids(name)) - reached:  # One may have forked meanwhile.
            for pid in pids:
                _send(pid, number)
            reached |= pids

    def _shape(self, name, verb, *discipline):
        self._do(name, "tc", "qdisc", verb, "dev", "eth0", "root", *discipline)
        at_switch = ["nsenter", "--target", "1", "--net", "tc", "qdisc", verb, "dev", name, "root"]
        subprocess.run([*at_switch, *discipline], check=True)

    def _do(self, name, *argv):
        subprocess.run(self.command(name, *argv, cwd="/"), check=True)


def _command_of(pid):
    try:
        return " ".join(psutil.Process(pid).cmdline()).strip()
    except psutil.NoSuchProcess:
        return ""


def _send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _until(condition, complaint, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"After {seconds} s, {complaint}.")
        time.sleep(0.1)
