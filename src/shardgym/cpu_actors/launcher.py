"""Placement groups for CPU workers, and plain actors inside or outside them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded.connecting import ClusterUse, connect
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray import departure, private
from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.cpu_actors.cursor import BundleError, bundle_range
from shardgym.errors import PoolTimeoutError, ShardConfigError, WorkerStartError
from shardgym.placement.fit import Demand
from shardgym.placement.packing import pack
from shardgym.placement.resources import Resources
from shardgym.placement.shortfall import explain
from shardgym.runtime.worker_bundles import group_wait_seconds, never_fits, reserve_for_workers

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

T = TypeVar("T")

START_TIMEOUT_SECONDS = 600.0


class CPUActorLauncher:
    """Starts Ray actors that need CPUs and memory only. It has no state: call its methods on the class."""

    @staticmethod
    def build_placement_group(config: "CPUResourcesConfig", pg_ready_timeout: float | None = None) -> Any:
        """A placed group with a bundle for each worker. A group that fails is removed.

        The wait is `pg_ready_timeout` seconds, else `SHARDGYM_PG_READY_TIMEOUT`, else 180. Raises
        `CPUCapacityError` at once if it can never fit, and `PoolTimeoutError` if it does not come free.
        """
        demand = Demand.of("worker", config)
        seconds = group_wait_seconds(pg_ready_timeout)
        _EmbeddedRoom.reclaim(seconds)
        use = connect(demand.total, seconds)
        try:
            group = _reserve(demand, seconds)
        except BaseException:
            use.release()
            raise
        _EmbeddedRoom.keep(group, use)
        return group

    @staticmethod
    def to_actor_class(worker_cls: Any) -> Any:
        """The Ray actor class for a plain class. One that is `ray.remote` already comes back as it is."""
        from shardgym.cluster.ray import groups as ray_groups

        if ray_groups.is_actor_class(worker_cls):
            return worker_cls
        if not isinstance(worker_cls, type):
            raise ShardConfigError(
                f"worker_cls must be a plain or ray.remote class, not {shown(worker_cls)}."
            )
        return ray_groups.actor_class(worker_cls)

    @staticmethod
    def build_actor(
        worker_cls: Any,
        /,
        *args: Any,
        pg: Any = None,
        bundle_idx: int | None = None,
        actor_cpus: float | None = None,
        actor_memory: int | str | None = None,
        start_timeout: float = START_TIMEOUT_SECONDS,
        **kwargs: Any,
    ) -> Any:
        """One actor, in bundle `bundle_idx` (0) of `pg` or outside any group. Otherwise as `build_actors`."""
        return _build(worker_cls, args, kwargs, 1, pg, bundle_idx, actor_cpus, actor_memory, start_timeout)[0]

    @staticmethod
    def build_actors(
        worker_cls: Any,
        /,
        *args: Any,
        num_workers: int = 1,
        pg: Any = None,
        start_bundle_idx: int | None = None,
        actor_cpus: float | None = None,
        actor_memory: int | str | None = None,
        start_timeout: float = START_TIMEOUT_SECONDS,
        **kwargs: Any,
    ) -> list[Any]:
        """Actors of `worker_cls(*args, **kwargs)`, one for each bundle from `start_bundle_idx` (0) on.

        Each gets `actor_cpus` and `actor_memory`, else what its `ray.remote` asks for, else its whole
        bundle, or one CPU outside a group. Waits up to `start_timeout` for the constructors; 0 does not
        wait. Raises `BundleError`, `CPUCapacityError` or `WorkerStartError`, and then no actor is left.
        """
        return _build(
            worker_cls,
            args,
            kwargs,
            num_workers,
            pg,
            start_bundle_idx,
            actor_cpus,
            actor_memory,
            start_timeout,
        )


def _build(
    worker_cls: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    num_workers: int,
    pg: Any,
    start_bundle_idx: int | None,
    actor_cpus: float | None,
    actor_memory: int | str | None,
    start_timeout: float,
) -> list[Any]:
    from shardgym.cluster.ray import groups as ray_groups

    remote_class = CPUActorLauncher.to_actor_class(worker_cls)
    arguments.count("num_workers", num_workers)
    arguments.positive("start_timeout", start_timeout, zero=True)
    asked = ray_groups.declared_resources(remote_class)
    if actor_cpus is not None:
        asked["CPU"] = arguments.positive("actor_cpus", actor_cpus, zero=True)
    if actor_memory is not None:
        asked["memory"] = arguments.size("actor_memory", actor_memory, zero=True)
    if pg is not None:
        specs = bundles_of(pg, start_timeout)
        bundles = bundle_range(len(specs), 0 if start_bundle_idx is None else start_bundle_idx, num_workers)
        seats = [(bundle, fit(asked, specs, bundle)) for bundle in bundles]
        return launch(remote_class, args, kwargs, pg, seats, start_timeout)
    if start_bundle_idx is not None:
        raise BundleError("A bundle index was given without a placement group. Give pg= too.")
    demand = Demand.of_workers("worker", num_workers, Resources.from_ray({"CPU": 1, **asked}), "SPREAD")
    with contextlib.ExitStack() as undo:
        undo.callback(connect(demand.total, start_timeout).release)
        ask_head(lambda: _refuse_the_impossible(demand), start_timeout)
        actors = launch(remote_class, args, kwargs, None, [(-1, demand.need)] * num_workers, start_timeout)
        undo.pop_all()
    return actors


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


def _refuse_the_impossible(demand: Demand) -> None:
    from shardgym.cluster.ray import state as ray_state

    nodes = ray_state.live_nodes()
    if pack(demand.bundles, nodes, demand.strategy).impossible and not ray_state.autoscales():
        raise never_fits(demand, explain(demand.bundles, nodes, demand.strategy))


def ask_head(function: Callable[[], T], start_timeout: float) -> T:
    """The result of a step of a launch. Raises `WorkerStartError` if Ray's head is silent."""
    try:
        return head.ask(function, start_timeout)
    except head.SilentHeadError as error:
        raise WorkerStartError(f"The workers were not started. {error}") from None


def bundles_of(pg: Any, start_timeout: float) -> list[dict[str, float]]:
    """The resources of each bundle. Raises `BundleError` for anything but a live placement group."""
    from shardgym.cluster.ray import groups as ray_groups

    private.refuse_client()
    if not ray_groups.is_group(pg):
        raise BundleError(f"pg must be a Ray placement group, not {shown(pg)}.")
    specs = (
        ask_head(lambda: ray_groups.live_bundles(pg), start_timeout)
        if exit_hooks.ray_is_connected()
        else None
    )
    if specs is None:
        raise BundleError("The placement group was removed, or its cluster is gone. Build a new one.")
    return specs


def fit(asked: Mapping[str, float], specs: Sequence[Mapping[str, float]], bundle: int) -> Resources:
    """What an actor gets: what it asks for, and else all of its bundle. Raises `BundleError`."""
    spec = specs[bundle]
    for name, amount in asked.items():
        if round(amount - spec.get(name, 0), 4) > 0:
            unit = "bytes of memory" if name == "memory" else name
            raise BundleError(
                f"The actor asks for {amount:.15g} {unit}, and bundle {bundle} has {spec.get(name, 0):.15g}. "
                "Ask for less, or build the group with larger bundles."
            )
    return Resources.from_ray({**spec, **asked})


def launch(
    remote_class: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    pg: Any,
    seats: Sequence[tuple[int, Resources]],
    start_timeout: float,
) -> list[Any]:
    """An actor for each bundle and size in `seats`, or none at all. Raises `WorkerStartError`."""
    from shardgym.cluster.ray import cpu_class
    from shardgym.cluster.ray import groups as ray_groups

    private.bound_farewell(head.tell)
    departure.watch(CPUActorLauncher)  # Never unwatched: the caller ends the actors with Ray's own calls.
    start = functools.partial(ray_groups.start_actor, cpu_class.prepared(remote_class), args, kwargs)
    actors: list[Any] = []
    try:
        for bundle, need in seats:
            actors.append(ask_head(functools.partial(start, need, pg, bundle), start_timeout))
        try:
            late = ray_groups.wait_until_built(actors, start_timeout) if start_timeout else []
        except ClusterError as error:
            raise WorkerStartError(f"A worker failed to start, so none was kept.\n{error}") from None
        if late:
            where = "" if pg is None else f" (bundles {[seats[position][0] for position in late]})"
            raise WorkerStartError(
                f"{len(late)} of {len(actors)} workers{where} did not start in {start_timeout:g} s, so none "
                "was kept. Check that their resources are free, or raise start_timeout."
            )
    except BaseException:
        ray_groups.kill(actors)
        raise
    return actors
