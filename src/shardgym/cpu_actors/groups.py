"""Placement groups that the caller keeps, and removes with Ray's own call."""

import threading
from typing import Any, ClassVar

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded.connecting import ClusterUse, connect
from shardgym.errors import PoolTimeoutError
from shardgym.placement.fit import Demand
from shardgym.placement.resources import Resources
from shardgym.runtime.worker_bundles import reserve_for_workers


def placed_group(demand: Demand, seconds: float) -> Any:
    """Raises `CPUCapacityError` or `PoolTimeoutError`, and then holds nothing."""
    _EmbeddedRoom.reclaim(seconds)
    use = connect(demand.total, seconds)
    try:
        group = _reserve(demand, seconds)
    except BaseException:
        use.release()
        raise
    _EmbeddedRoom.keep(group, use)
    return group


class _EmbeddedRoom:
    """What the launcher's groups use of an embedded cluster.

    The caller removes a group with Ray's own call, so the cluster stays until exit. The room of a removed
    group goes to the next one.
    """

    _lock = threading.Lock()
    _uses: ClassVar[dict[str, ClusterUse]] = {}

    @classmethod
    def keep(cls, group: Any, use: ClusterUse) -> None:
        from shardgym.cluster.ray import groups as ray_groups

        if use.embedded:
            connect(Resources())  # Never released.
            with cls._lock:
                cls._uses[ray_groups.group_id(group)] = use

    @classmethod
    def reclaim(cls, seconds: float) -> None:
        with cls._lock:
            if cls._uses and exit_hooks.ray_is_connected():
                from shardgym.cluster.ray import groups as ray_groups

                try:
                    live = head.ask(ray_groups.live_groups, seconds)
                except head.SilentHeadError as error:
                    raise PoolTimeoutError(f"The placement group was not made. {error}") from None
                for removed in cls._uses.keys() - live.keys():
                    cls._uses.pop(removed).release()


def _reserve(demand: Demand, seconds: float) -> Any:
    from shardgym.cluster.ray.cluster import RayCluster

    cluster = RayCluster()
    try:
        return cluster.loop_thread.run(reserve_for_workers(cluster, demand, seconds, "caller"))
    except BaseException:
        cluster.loop_thread.run(cluster.close())
        raise
