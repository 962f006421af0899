"""Placement groups for CPU workers, and plain actors inside or outside them."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardgym.config import arguments
from shardgym.config.fields import is_number, is_whole, shown
from shardgym.cpu_actors.cursor import bundle_range
from shardgym.cpu_actors.groups import placed_group
from shardgym.cpu_actors.keywords import for_constructor
from shardgym.cpu_actors.starting import ANY_BUNDLE, Seat, bundles_of, fit, launch, launch_outside
from shardgym.errors import ShardConfigError
from shardgym.placement.fit import Demand
from shardgym.placement.resources import Resources
from shardgym.runtime.worker_bundles import group_wait_seconds

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

logger = logging.getLogger(__name__)

START_TIMEOUT_SECONDS = 600.0


class CPUActorLauncher:
    """Starts Ray actors that need CPUs and memory only. It has no state: call its methods on the class.

    Where an argument has two spellings, the second is xtuner's. Giving both raises `ShardConfigError`.
    """

    @staticmethod
    def build_placement_group(
        config: "CPUResourcesConfig | None" = None,
        pg_ready_timeout: float | None = None,
        *,
        resources_config: "CPUResourcesConfig | None" = None,
    ) -> Any:
        """A placed group with a bundle for each worker. A group that fails is removed.

        The wait is `pg_ready_timeout` seconds, else `SHARDGYM_PG_READY_TIMEOUT`, else
        `XTUNER_PG_READY_TIMEOUT`, else 180. Raises `CPUCapacityError` at once if it can never fit, and
        `PoolTimeoutError` if it does not come free.
        """
        _, size = arguments.either(config=config, resources_config=resources_config)
        return placed_group(Demand.of("worker", size), group_wait_seconds(pg_ready_timeout))

    @staticmethod
    def get_pg_options(pg: Any, num_cpus: float = -1) -> dict[str, float]:
        """For an actor's `options`: `num_cpus`, or if that is negative, the CPUs of the first bundle."""
        if not is_number(num_cpus):
            raise ShardConfigError(f"num_cpus must be a number, or -1 for a bundle's, not {shown(num_cpus)}.")
        first = bundles_of(pg, 0)[0]
        return {"num_cpus": first.get("CPU", 1) if num_cpus < 0 else num_cpus}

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

    @classmethod
    def build_actor(
        cls,
        worker_cls: Any = None,
        /,
        *args: Any,
        pg: Any = None,
        bundle_idx: int | None = None,
        actor_cpus: float | None = None,
        actor_num_cpus: float | None = None,
        actor_memory: int | str | None = None,
        capture_child_tasks: bool | None = None,
        start_timeout: float = START_TIMEOUT_SECONDS,
        **kwargs: Any,
    ) -> Any:
        """One actor, in bundle `bundle_idx` (0; -1 is any) of `pg`, or in no group. Else as `build_actors`."""
        cpus = arguments.either(actor_cpus=actor_cpus, actor_num_cpus=actor_num_cpus)
        memory = ("actor_memory", actor_memory)
        remote_class = cls.to_actor_class(
            kwargs.pop("worker_cls", None) if worker_cls is None else worker_cls
        )
        return _build(
            remote_class, args, kwargs, 1, pg, bundle_idx, cpus, memory, capture_child_tasks, start_timeout
        )[0]

    @classmethod
    def build_actors(
        cls,
        worker_cls: Any = None,
        /,
        *args: Any,
        num_workers: int = 1,
        pg: Any = None,
        start_bundle_idx: int | None = None,
        actor_cpus: float | None = None,
        actor_num_cpus_per_worker: float | None = None,
        actor_memory: int | str | None = None,
        actor_memory_per_worker: int | str | None = None,
        capture_child_tasks: bool | None = None,
        start_timeout: float = START_TIMEOUT_SECONDS,
        **kwargs: Any,
    ) -> list[Any]:
        """Actors of `worker_cls(*args, **kwargs)`, one for each bundle from `start_bundle_idx` (0) on.

        Each gets `actor_cpus` and `actor_memory`, else what its `ray.remote` asks for, else its whole
        bundle, or one CPU outside a group. With `capture_child_tasks`, its own tasks and actors go to `pg`
        too. Waits up to `start_timeout` for the constructors; 0 does not wait. Raises `BundleError`,
        `CPUCapacityError` or `WorkerStartError`, and then no actor is left.
        """
        cls._warn_of_overrides("build_actors", "build_actor")
        cpus = arguments.either(actor_cpus=actor_cpus, actor_num_cpus_per_worker=actor_num_cpus_per_worker)
        memory = arguments.either(actor_memory=actor_memory, actor_memory_per_worker=actor_memory_per_worker)
        remote_class = cls.to_actor_class(
            kwargs.pop("worker_cls", None) if worker_cls is None else worker_cls
        )
        if is_whole(num_workers) and num_workers == 0:
            return []
        return _build(
            remote_class,
            args,
            kwargs,
            arguments.count("num_workers", num_workers),
            pg,
            start_bundle_idx,
            cpus,
            memory,
            capture_child_tasks,
            start_timeout,
        )

    @classmethod
    def _warn_of_overrides(cls, caller: str, *builders: str) -> None:
        """In xtuner `caller` goes through these, so a subclass may count on its own."""
        for name in builders:
            if inspect.getattr_static(cls, name) is not vars(CPUActorLauncher)[name]:
                logger.warning(
                    "%s does not call %s.%s, as xtuner's does. Override %s too, if its actors need that.",
                    caller,
                    cls.__name__,
                    name,
                    caller,
                )


def _build(
    remote_class: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    num_workers: int,
    pg: Any,
    first_bundle: int | None,
    cpus: arguments.Spelled,
    memory: arguments.Spelled,
    capture_child_tasks: bool | None,
    start_timeout: float,
) -> list[Any]:
    from shardgym.cluster.ray import groups as ray_groups

    arguments.positive("start_timeout", start_timeout, zero=True)
    if capture_child_tasks not in (None, True, False):
        raise ShardConfigError(
            f"capture_child_tasks must be True or False, not {shown(capture_child_tasks)}."
        )
    asked = ray_groups.declared_resources(remote_class)
    if cpus[1] is not None:
        asked["CPU"] = arguments.positive(*cpus, zero=True)
    if memory[1] is not None:
        asked["memory"] = arguments.size(*memory, zero=True)
    given = {
        **dict([cpus, memory]),
        "capture_child_tasks": capture_child_tasks,
        "start_timeout": None if start_timeout is START_TIMEOUT_SECONDS else start_timeout,
    }
    kwargs = for_constructor(remote_class, args, kwargs, given)
    if pg is None:
        if first_bundle not in (None, 0, ANY_BUNDLE):
            logger.warning(
                "Bundle %r is ignored, as no placement group was given. Give pg= too.", first_bundle
            )
        demand = Demand.of_workers("worker", num_workers, Resources.from_ray({"CPU": 1, **asked}), "SPREAD")
        return launch_outside(remote_class, args, kwargs, demand, start_timeout)
    specs = bundles_of(pg, start_timeout)
    if first_bundle == ANY_BUNDLE and num_workers == 1:
        bundles = [ANY_BUNDLE]  # As in xtuner, it is sized by the last.
    else:
        bundles = bundle_range(len(specs), 0 if first_bundle is None else first_bundle, num_workers)
    seats = [Seat(bundle, fit(asked, specs, bundle), kwargs) for bundle in bundles]
    return launch(remote_class, args, pg, seats, start_timeout, bool(capture_child_tasks))
