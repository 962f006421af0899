"""Real Ray on this machine, with simulated nodes, on loopback only."""

import atexit
import contextlib
import itertools
import json
import os
import secrets
import select
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardgym.cluster import exit_hooks
from shardgym.cluster.embedded import notes
from shardgym.cluster.embedded.node_defaults import NODE_DEFAULTS
from shardgym.cluster.head import tell
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray import departure, private
from shardgym.config.fields import Section, did_you_mean
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.process.child import Child
from shardgym.process.forking import ForkServer

_START_TIMEOUT_SECONDS = 120.0
_OBJECT_STORE_BYTES = 512 * 2**20
# Sockets lie below the temp folder, and a socket's path ends at 107 bytes.
_LONGEST_TEMP_ROOT = 20

_starts = itertools.count()


def local_cluster(nodes: Sequence[Mapping[str, Any]] | None = None) -> "LocalCluster":
    """Start Ray with one simulated node for each mapping, and connect this process to it.

    A mapping has `CPU`, `GPU`, `memory`, custom resources and `labels`. The first node is the head.
    Raises `ShardConfigError` for a bad mapping, and `ClusterError` if Ray is connected or does not start.
    """
    return LocalCluster([{"CPU": os.cpu_count() or 1}] if nodes is None else nodes)


class LocalCluster:
    """A running local cluster. Leaving its `with` block, or this process's death, ends all its processes."""

    def __init__(self, nodes: Sequence[Mapping[str, Any]]) -> None:
        if isinstance(nodes, Mapping) or not nodes:
            raise ShardConfigError("local_cluster takes a non-empty list of nodes, such as [{'CPU': 4}].")
        head, *others = node_options(nodes)
        private.refuse_client()
        if exit_hooks.ray_is_connected():
            raise ClusterError("This process is already connected to Ray. Call ray.shutdown() first.")
        self.address = ""
        self._nodes: dict[str, Child] = {}
        self._lock = threading.RLock()
        self._owner_pid = os.getpid()
        self._undo = contextlib.ExitStack()
        try:
            self._start(head, others)
        except BaseException:
            self.shutdown()
            raise

    @property
    def node_ids(self) -> list[str]:
        """Ray's id for each running node, in the order given."""
        return list(self._nodes)

    def _start(self, head: dict[str, Any], others: list[dict[str, Any]]) -> None:
        root = tempfile.gettempdir()
        self._folder = Path(
            tempfile.mkdtemp(prefix="sg", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
        )
        self._undo.callback(shutil.rmtree, self._folder, ignore_errors=True)
        settings = {
            "RAY_AUTH_MODE": "token",
            # Without one, Ray writes a token into the home folder.
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        env = {**NODE_DEFAULTS, **os.environ, **settings}
        env.pop("RAY_ADDRESS", None)
        env["RAY_TMPDIR"] = str(self._folder)
        self._parent = ForkServer(
            "shardgym.cluster.ray.private:remove_api_server", env=env, log=self._folder / "parent.log"
        )
        self._undo.callback(self._parent.process.wait, 10)
        self._undo.callback(self._parent.close)
        booting = self._boot({**head, "temp_dir": str(self._folder)})
        self._undo.enter_context(private.driver_settings(settings))
        import ray

        self._await_node(*booting)
        for booting in [self._boot(options) for options in others]:
            self._await_node(*booting)
        self._undo.callback(ray.shutdown)
        with _own_sigterm_handler(), _one_exporter():
            private.init_in_place(self.address, _node_ip_address="127.0.0.1")
        private.bound_farewell(tell)
        departure.note_own_cluster()
        self._undo.enter_context(notes.published(self.address, settings["RAY_AUTH_TOKEN"]))
        self._undo.callback(exit_hooks.run_all)
        atexit.register(self.shutdown)
        self._undo.callback(atexit.unregister, self.shutdown)

    def _boot(self, options: dict[str, Any]) -> tuple[Child, int]:
        # Ray numbers sockets by looking for a free name, so nodes that start together would collide.
        stem = self._folder / secrets.token_hex(4)
        options = {
            **options,
            "raylet_socket_name": f"{stem}.raylet",
            "plasma_store_socket_name": f"{stem}.plasma",
        }
        if self.address:
            options["gcs_address"] = self.address
        reader, writer = os.pipe()
        self._undo.callback(os.close, reader)
        try:
            log = stem.with_suffix(".log")
            node = self._parent.fork(
                "shardgym.cluster.embedded.node_process:run", [options], log=log, pass_fds=[writer]
            )
        finally:
            os.close(writer)
        self._undo.callback(node.wait, 10)
        self._undo.callback(node.stop)
        return node, reader

    def _await_node(self, node: Child, reader: int) -> str:
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not poller.poll(200):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"A Ray node did not start in {_START_TIMEOUT_SECONDS:g} s.\n{node.log_tail()}"
                )
        if not (data := os.read(reader, 4096)):
            node.wait(5)
            culprit = self._parent.process if self._parent.process.wait(0.5) is not None else node
            raise ClusterError(culprit.obituary("A Ray node"))
        reply = json.loads(data)
        self.address = reply["address"]
        self._nodes[reply["node_id"]] = node
        return str(reply["node_id"])

    def add_node(self, node: Mapping[str, Any]) -> str:
        """Start one more node, and return its id."""
        with self._lock:
            return self._await_node(*self._boot(node_options([node])[0]))

    def kill_node(self, node_id: str) -> None:
        """SIGKILL every process of a node, as a power cut would. The head cannot be killed."""
        with self._lock:
            if node_id not in self.node_ids[1:]:
                raise ShardConfigError(f"{node_id} is the head or no running node. Pick one of node_ids[1:].")
            node = self._nodes.pop(node_id)
            node.stop()
            node.wait(10)

    def shutdown(self) -> None:
        """Shut down what still runs on the cluster, disconnect, and end every process. Safe to repeat."""
        if os.getpid() == self._owner_pid:
            with self._lock:
                self._undo.close()
                self._nodes.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()


def node_options(nodes: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Ray's options for each node. Raises `ShardConfigError`."""
    problems: list[ConfigProblem] = []
    options = []
    known = ("CPU", "GPU", "memory", "labels")
    for node in Section({"nodes": list(nodes)}, "", problems).sections("nodes"):
        custom = [name for name in node.values if name not in known]
        for name in custom:
            if str(name).lower().removeprefix("num_").removesuffix("s") in ("cpu", "gpu", "memory", "label"):
                node.note(name, f"is no resource of Ray.{did_you_mean(name.removeprefix('num_'), known)}")
        options.append(
            {
                "num_cpus": node.integer("CPU", 1, least=0),
                "num_gpus": node.integer("GPU", 0, least=0),
                "memory": node.size("memory", 0) or None,
                "labels": dict(node.section("labels").values),
                "resources": {name: node.number(name, 0, zero=True) for name in custom},
                "object_store_memory": _OBJECT_STORE_BYTES,
            }
        )
    if problems:
        raise ShardConfigError(problems)
    return options


def _one_exporter() -> contextlib.AbstractContextManager[None]:
    """Each exporter of metrics that Ray starts leaves a thread for good, so only the first start gets one."""
    asked = os.environ.get("RAY_enable_open_telemetry", "").lower() in ("1", "true")  # noqa: SIM112
    return private.no_metrics_exporter() if next(_starts) and not asked else contextlib.nullcontext()


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the SIGTERM handler, and a trainer may checkpoint in its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
