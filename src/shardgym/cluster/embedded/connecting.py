"""Getting a Ray to run on: the connected one, the one at `RAY_ADDRESS`, or an embedded one."""

import logging
import math
import os
import threading

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded.local import LocalCluster
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray import private
from shardgym.placement.resources import Resources

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10.0


class _Embedded:
    """The embedded cluster of this process, which lasts as long as any use of it."""

    lock = threading.RLock()
    cluster: LocalCluster | None = None
    capacity = Resources()
    used = Resources()
    uses = 0


class ClusterUse:
    """The use of a Ray cluster. `embedded` says that it is our own, on this machine."""

    def __init__(self, need: Resources, embedded: bool) -> None:
        self.embedded = embedded
        self._need = need
        self._held = embedded

    def grow(self, need: Resources) -> None:
        """Have an embedded cluster hold `need` for this use, if that is more than before. Raises `ClusterError`."""
        with _Embedded.lock:
            if self._held and need.cpus > self._need.cpus:
                more = need.minus(self._need)
                _make_room(more)
                _Embedded.used, self._need = _Embedded.used.plus(more), need

    def release(self) -> None:
        """End the embedded cluster if this was the last use of it. Safe to repeat."""
        with _Embedded.lock:
            if not self._held:
                return
            self._held = False
            _Embedded.uses -= 1
            _Embedded.used = _Embedded.used.minus(self._need)
            if not _Embedded.uses and _Embedded.cluster is not None:
                cluster, _Embedded.cluster = _Embedded.cluster, None
                cluster.shutdown()


def connect(need: Resources, deadline_seconds: float = 0) -> ClusterUse:
    """Make sure that Ray is connected. An embedded cluster gets room for `need`. Raises `ClusterError`.

    A head that is to be joined is waited for no longer than the caller's deadline, if it has one.
    """
    private.refuse_client()
    with _Embedded.lock:
        if _Embedded.cluster is None:
            address = os.environ.get("RAY_ADDRESS", "").strip()
            if exit_hooks.ray_is_connected():
                private.bound_farewell(head.tell)
                return ClusterUse(need, embedded=False)
            # To Ray, `local` means a new cluster on this machine.
            if address not in ("", "local"):
                private.refuse_client(address)
                remedy = "Check the address and that the cluster runs, or give none for an embedded cluster."
                join(address, deadline_seconds, remedy)
                return ClusterUse(need, embedded=False)
            node = _node_for(need, private.gpus_here() if need.gpus else 0)
            _Embedded.cluster = LocalCluster([node.to_ray()])
            _Embedded.capacity = node
            logger.warning(
                "No Ray is connected and RAY_ADDRESS is unset: packing everything onto an embedded "
                "one-node cluster (%d CPU).",
                node.cpus,
            )
        else:
            _make_room(need)
        _Embedded.uses += 1
        _Embedded.used = _Embedded.used.plus(need)
        return ClusterUse(need, embedded=True)


def _make_room(need: Resources) -> None:
    free = _Embedded.capacity.minus(_Embedded.used)
    if _Embedded.cluster is not None and not free.holds(need._replace(gpus=0)):
        node = _node_for(need, 0)
        _Embedded.cluster.add_node(node.to_ray())
        _Embedded.capacity = _Embedded.capacity.plus(node)


def _node_for(need: Resources, gpus: int) -> Resources:
    # Some verifiers submit Ray tasks of their own, and hang if every CPU is reserved.
    cpus = math.ceil(need.cpus) + (os.cpu_count() or 1)
    return Resources(cpus, gpus, max(need.memory, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")))


def join(address: str, deadline_seconds: float, remedy: str, **options: object) -> None:
    """Become a driver of a running cluster. Raises `ClusterError`."""
    seconds = min(head.patience(deadline_seconds), _CONNECT_TIMEOUT_SECONDS)
    try:
        # Ray itself would retry a dead address for many minutes.
        head.knock(private.latest_address() if address == "auto" else address, seconds)
        private.init_in_place(address, **options)
    except Exception as error:
        why = f"its head has not answered for {seconds:g} s" if isinstance(error, TimeoutError) else error
        raise ClusterError(f"Cannot join Ray at {address}: {why}. {remedy}") from error
    private.bound_farewell(head.tell)
