"""Workers that each take a bundle of a placement group, and never the same one."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from shardgym.cluster.ray import private
from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.cpu_actors.cursor import ALL_REMAINING, BundleCursor
from shardgym.cpu_actors.launcher import (
    START_TIMEOUT_SECONDS,
    CPUActorLauncher,
    ask_head,
    bundles_of,
    fit,
    launch,
)
from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig


@dataclass
class _Seating:
    """One group's cursor, and the bundle of each of its workers by actor id."""

    cursor: BundleCursor
    bundles: dict[str | None, int] = field(default_factory=dict)


class AutoCPUWorkers:
    """Starts a `worker_cls(worker_config)` actor in each of some bundles. Safe from any thread."""

    _lock = threading.Lock()
    _groups: ClassVar[dict[str, _Seating]] = {}

    @classmethod
    def from_config(
        cls,
        worker_cls: Any,
        worker_config: Any,
        cpu_config: "CPUResourcesConfig",
        *,
        pg_ready_timeout: float | None = None,
        start_timeout: float = START_TIMEOUT_SECONDS,
    ) -> tuple[list[Any], Any]:
        """Build a placement group, and fill it. Returns the actor handles and the group.

        Raises what `build_placement_group` and `from_placement_group` raise, and then no group is left.
        """
        remote_class = CPUActorLauncher.to_actor_class(worker_cls)
        pg = CPUActorLauncher.build_placement_group(cpu_config, pg_ready_timeout)
        try:
            return cls.from_placement_group(remote_class, worker_config, pg, start_timeout=start_timeout), pg
        except BaseException:
            from shardgym.cluster.ray import groups as ray_groups

            ray_groups.remove(pg)
            raise

    @classmethod
    def from_placement_group(
        cls,
        worker_cls: Any,
        worker_config: Any,
        pg: Any,
        num_workers: int = ALL_REMAINING,
        start_bundle_idx: int | None = None,
        *,
        start_timeout: float = START_TIMEOUT_SECONDS,
    ) -> list[Any]:
        """Workers in the lowest free bundles, or from `start_bundle_idx` on; -1 takes all that remain.

        Each has the CPUs and memory of its own bundle. Waits up to `start_timeout` for the constructors;
        0 does not wait. Raises `BundleError` or `WorkerStartError`, and then the bundles are free again.
        """
        from shardgym.cluster.ray import groups as ray_groups

        remote_class = CPUActorLauncher.to_actor_class(worker_cls)
        arguments.positive("start_timeout", start_timeout, zero=True)
        declared = ray_groups.declared_resources(remote_class)
        extras = {name: amount for name, amount in declared.items() if name not in ("CPU", "memory")}
        specs = bundles_of(pg, start_timeout)
        seating = cls._seating(ray_groups.group_id(pg), len(specs), start_timeout)
        bundles = seating.cursor.claim(num_workers, start_bundle_idx)
        try:
            seats = [(bundle, fit(extras, specs, bundle)) for bundle in bundles]
            workers = launch(remote_class, [worker_config], {}, pg, seats, start_timeout)
        except BaseException:
            seating.cursor.release(bundles)
            raise
        with cls._lock:
            seating.bundles.update(zip(map(ray_groups.actor_id, workers), bundles, strict=True))
        return workers

    @classmethod
    def release(cls, workers: Iterable[Any]) -> None:
        """Kill the workers, and make their bundles free. An actor that holds no bundle is left alone."""
        from shardgym.cluster.ray import groups as ray_groups

        private.refuse_client()
        listed = list(workers) if isinstance(workers, Iterable) else [workers]
        for worker in listed:
            if ray_groups.actor_id(worker) is None:
                raise ShardConfigError(
                    f"release takes a list of actor handles, and got {shown(worker)} in it."
                )
        with cls._lock:
            seated = [
                (worker, seating.cursor, seating.bundles.pop(key))
                for worker, key in zip(listed, map(ray_groups.actor_id, listed), strict=True)
                for seating in cls._groups.values()
                if key in seating.bundles
            ]
        ray_groups.kill([worker for worker, _, _ in seated])
        for _, cursor, bundle in seated:
            cursor.release([bundle])

    @classmethod
    def _seating(cls, group_id: str, size: int, start_timeout: float) -> _Seating:
        from shardgym.cluster.ray import groups as ray_groups

        with cls._lock:
            known = set(cls._groups)
        removed = (
            set() if group_id in known else known - ask_head(ray_groups.live_groups, start_timeout).keys()
        )
        with cls._lock:
            for key in removed:
                cls._groups.pop(key, None)
            return cls._groups.setdefault(group_id, _Seating(BundleCursor(size)))
