"""Workers that each take a bundle of a placement group, and never the same one."""

import functools
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from shardgym.cluster.ray import private
from shardgym.config import arguments
from shardgym.config.fields import is_whole, shown
from shardgym.cpu_actors.cursor import ALL_REMAINING, BundleCursor
from shardgym.cpu_actors.keywords import open_parameters
from shardgym.cpu_actors.launcher import START_TIMEOUT_SECONDS, CPUActorLauncher
from shardgym.cpu_actors.starting import Seat, ask_head, bundles_of, fit, launch
from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

# `ray.kill` returns before the head knows of the death.
_DEATH_LAG_SECONDS = 1.0


@dataclass
class _Seating:
    """One group's cursor, and the bundle of each of its workers by actor id."""

    cursor: BundleCursor
    bundles: dict[str | None, int] = field(default_factory=dict)


class AutoCPUWorkers(CPUActorLauncher):
    """Starts a `worker_cls(worker_config)` actor in each of some bundles. Safe from any thread.

    A constructor that names `num_cpus` also gets the CPUs of its bundle there.
    """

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
        cls.to_actor_class(worker_cls)  # Refuses what is no class, before any wait.
        # A subclass that was written for xtuner overrides these two without the timeouts.
        wait = () if pg_ready_timeout is None else (pg_ready_timeout,)
        limit: Any = {} if start_timeout is START_TIMEOUT_SECONDS else {"start_timeout": start_timeout}
        pg = cls.build_placement_group(cpu_config, *wait)
        try:
            return cls.from_placement_group(worker_cls, worker_config, pg, **limit), pg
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
        """Workers in the lowest free bundles, or from `start_bundle_idx` on; below 1 takes all that remain.

        Each has the CPUs and memory of its own bundle. Waits up to `start_timeout` for the constructors;
        0 does not wait. Raises `BundleError` or `WorkerStartError`, and then the bundles are free again.
        """
        from shardgym.cluster.ray import groups as ray_groups

        cls._warn_of_overrides("from_placement_group", "build_actors", "build_actor")
        remote_class = cls.to_actor_class(worker_cls)
        arguments.positive("start_timeout", start_timeout, zero=True)
        declared = ray_groups.declared_resources(remote_class)
        extras = {name: amount for name, amount in declared.items() if name not in ("CPU", "memory")}
        specs = bundles_of(pg, start_timeout)
        seating = cls._seating(ray_groups.group_id(pg), len(specs), start_timeout)
        if start_bundle_idx is not None and all(map(is_whole, (start_bundle_idx, num_workers))):
            end = len(specs) if num_workers < 1 else start_bundle_idx + num_workers
            cls._unseat_the_dead(seating, range(start_bundle_idx, end), start_timeout)
        bundles = seating.cursor.claim(num_workers, start_bundle_idx)
        try:
            told = "num_cpus" in open_parameters(remote_class, [worker_config])
            needs = {bundle: fit(extras, specs, bundle) for bundle in bundles}
            seats = [Seat(at, need, {"num_cpus": need.cpus} if told else {}) for at, need in needs.items()]
            workers = launch(remote_class, [worker_config], pg, seats, start_timeout)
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
    def _unseat_the_dead(cls, seating: _Seating, wanted: range, start_timeout: float) -> None:
        """Free those of the bundles whose workers have died, so that the caller can replace them."""
        with cls._lock:
            holders = [key for key, bundle in seating.bundles.items() if key and bundle in wanted]
        deadline = time.monotonic() + _DEATH_LAG_SECONDS
        for key in holders:
            while not ask_head(functools.partial(private.is_dead, key), start_timeout):
                if time.monotonic() >= deadline:
                    return
                time.sleep(0.05)
            with cls._lock:
                if key in seating.bundles:
                    seating.cursor.release([seating.bundles.pop(key)])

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
