"""The books on a job's CPU pools: do they all fit, beside the trainer and the shards?"""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardgym.cluster import exit_hooks, head
from shardgym.cluster.embedded.connecting import connect
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray import private
from shardgym.config import arguments
from shardgym.config.fields import shown
from shardgym.cpu_actors.capacity import Capacity, shortfall
from shardgym.errors import CPUCapacityError, ShardConfigError
from shardgym.placement.fit import Demand, fit
from shardgym.placement.resources import Node, Resources

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

logger = logging.getLogger(__name__)


class NoManagerError(CPUCapacityError, ValueError):
    """The process has no manager. xtuner's programs catch `ValueError`."""


class _Entry(NamedTuple):
    """The caller's config, and a copy of it as it was registered."""

    given: "CPUResourcesConfig"
    booked: "CPUResourcesConfig"


class CPUResourceManager:
    """Checks node by node that the registered pools fit outside the accelerator groups and the shards.

    It keeps the books only: it reserves nothing and starts nothing. Safe from any thread. `pools` has each
    config by name. Adding or deleting an entry there changes the books, with no check.
    """

    def __init__(self, accelerator_placement_groups: Any = None) -> None:
        self._accelerator_ids = _group_ids(accelerator_placement_groups)
        self.pools: dict[str, CPUResourcesConfig] = {}
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for an actor, has books of its own."""
        with self._lock:
            return {**vars(self), "pools": dict(self.pools), "_entries": dict(self._entries), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def register(self, name: str, config: "CPUResourcesConfig") -> str:
        """Add a pool, and return the name it got: `name#2` if `name` is taken.

        Raises `CPUCapacityError`, and then nothing has changed.
        """
        return next(iter(self._register_all({name: config})))

    def get(self, name: str) -> "CPUResourcesConfig | None":
        """A copy of the pool's config; None for a name that is not registered."""
        with self._lock:
            return self._booked(name).model_copy() if name in self.pools else None

    def unregister(self, name: str) -> None:
        """Take a pool off the books. Safe to repeat."""
        with self._lock:
            self.pools.pop(name, None)
            self._entries.pop(name, None)

    def validate_or_raise(self) -> None:
        """Check the registered pools against the cluster as it is now. Raises `CPUCapacityError`."""
        with self._lock:
            if self.pools:
                self._check(self._books(), "The registered CPU pools do not fit the cluster.")

    def log_initial_snapshot(self) -> None:
        """Log what each node has, and what of it is left for pools."""
        logger.info("CPU capacity by node:\n%s", self._survey()[0].table())

    def log_registered_summary(self) -> None:
        """Log the registered pools, and the capacity that they share."""
        with self._lock:
            demands = [Demand.of(name, config) for name, config in self._books().items()]
        capacity, unplaced = self._survey()
        logger.info("%s", _report([*demands, *unplaced], capacity))

    def _booked(self, name: str) -> "CPUResourcesConfig":
        config, entry = self.pools[name], self._entries.get(name)
        if entry is None or entry.given is not config:
            return config
        if config != entry.booked:
            logger.warning(
                "The config of the CPU pool %s has changed since it was registered, and the books keep the "
                "old size. To resize the pool, unregister it and register it again.",
                name,
            )
        return entry.booked

    def _books(self) -> dict[str, "CPUResourcesConfig"]:
        return {name: self._booked(name) for name in list(self.pools)}

    def _register_all(
        self,
        pools: Mapping[str, "CPUResourcesConfig"],
        nodes: Sequence[Node] | None = None,
        seconds: float = 0,
    ) -> dict[str, _Entry]:
        with self._lock:
            added: dict[str, _Entry] = {}
            for name, config in pools.items():
                if not isinstance(name, str) or not name.strip():
                    raise ShardConfigError(f"A pool's name must be non-empty text, not {shown(name)}.")
                Demand.of(name, config)
                used, repeat = name, 1
                while used in self.pools or used in added:
                    repeat += 1
                    used = f"{name}#{repeat}"
                added[used] = _Entry(config, config.model_copy())
            books = self._books() | {name: entry.booked for name, entry in added.items()}
            self._check(books, f"Cannot register the CPU pool {', '.join(added)}.", nodes, seconds)
            self._entries |= added
            self.pools |= {name: entry.given for name, entry in added.items()}
            return added

    def _withdraw(self, added: Mapping[str, _Entry]) -> None:
        with self._lock:
            for name, entry in added.items():
                if self._entries.get(name) is entry:
                    self.unregister(name)

    def _check(
        self,
        pools: Mapping[str, "CPUResourcesConfig"],
        headline: str,
        nodes: Sequence[Node] | None = None,
        seconds: float = 0,
    ) -> None:
        capacity, unplaced = self._survey(seconds) if nodes is None else (_capacity_of(nodes), [])
        demands = [*(Demand.of(name, config) for name, config in pools.items()), *unplaced]
        found = fit(demands, capacity.for_pools())
        if not found.proven:
            logger.warning("The CPU pools are a tight fit, if they fit.\n%s", _report(demands, capacity))
        elif found.impossible:
            raise CPUCapacityError(
                f"{headline} {shortfall(demands, capacity.for_pools())}\n{_report(demands, capacity)}\n"
                "Lower num_workers, num_cpus_per_worker or cpu_memory_per_worker, or add nodes."
            )

    def _survey(self, seconds: float = 0) -> tuple[Capacity, list[Demand]]:
        """The cluster now, and the bundles of accelerators and shards that still wait for a node."""
        private.refuse_client()
        if not exit_hooks.ray_is_connected():
            if os.environ.get("RAY_ADDRESS", "").strip() in ("", "local"):
                raise ClusterError(
                    "CPUResourceManager checks pools against a Ray cluster, and none is connected. "
                    "Call ray.init() first, or set RAY_ADDRESS."
                )
            connect(Resources(), seconds)
        private.bound_farewell(head.tell)
        from shardgym.cluster.ray import groups as ray_groups
        from shardgym.cluster.ray import state as ray_state

        accelerators: dict[str, Resources] = {}
        shards: dict[str, Resources] = {}
        unplaced: list[Demand] = []
        groups, nodes = head.ask(lambda: (ray_groups.live_groups(), ray_state.live_nodes()), seconds)
        for key, group in groups.items():
            if group.holds_shards or key in self._accelerator_ids:
                held = shards if group.holds_shards else accelerators
                waiting: Counter[Resources] = Counter()
                for need, node_id in zip(group.bundles, group.node_ids, strict=True):
                    if node_id is None:
                        waiting[need] += 1
                    else:
                        held[node_id] = held.get(node_id, Resources()).plus(need)
                name = f"unplaced group {group.name or key[:8]}"
                unplaced += [
                    Demand.of_workers(name, number, need, group.strategy) for need, number in waiting.items()
                ]
        return Capacity(nodes, accelerators, shards), unplaced


def _group_ids(groups: Any) -> frozenset[str]:
    if groups is None:
        return frozenset()
    from shardgym.cluster.ray import groups as ray_groups

    listed = list(groups) if isinstance(groups, Iterable) else [groups]
    for group in listed:
        if not ray_groups.is_group(group):
            raise ShardConfigError(
                f"accelerator_placement_groups takes Ray placement groups, not {shown(group)}."
            )
    return frozenset(map(ray_groups.group_id, listed))


def _capacity_of(nodes: Sequence[Node]) -> Capacity:
    return Capacity(nodes, {}, {node.id: node.total.minus(node.free) for node in nodes})


def _report(demands: Sequence[Demand], capacity: Capacity) -> str:
    listing = [f"  {demand}" for demand in demands] or ["  none"]
    return "\n".join(["CPU pools:", *listing, "Capacity:", capacity.table()])


class _ProcessWide:
    lock = threading.Lock()
    manager: CPUResourceManager | None = None


def set_cpu_resource_manager(manager: CPUResourceManager | None) -> None:
    """Make this the manager of the process: `register_cpu_resources` and `cpu_pools` then go to it."""
    if manager is not None and not isinstance(manager, CPUResourceManager):
        raise ShardConfigError(
            f"set_cpu_resource_manager takes a CPUResourceManager or None, not {shown(manager)}."
        )
    with _ProcessWide.lock:
        _ProcessWide.manager = manager


def get_cpu_resource_manager() -> CPUResourceManager | None:
    """The manager of the process, if one is set."""
    with _ProcessWide.lock:
        return _ProcessWide.manager


def clear_cpu_resource_manager() -> None:
    """Leave the process without a manager."""
    set_cpu_resource_manager(None)


def format_cpu_resource_manager_uninitialized_error(owner: str) -> str:
    """What `register_cpu_resources` says about the pool `owner` when the process has no manager."""
    return (
        f"Cannot register the CPU pool {owner}: this process's CPUResourceManager is not initialized. "
        "Call set_cpu_resource_manager(CPUResourceManager([trainer_pg])) first."
    )


def register_cpu_resources(
    name: str,
    config: "CPUResourcesConfig | None" = None,
    *,
    cpu_resources: "CPUResourcesConfig | None" = None,
) -> str:
    """`register` on the manager of the process. Raises `CPUCapacityError`, also if no manager is set.

    `cpu_resources` is xtuner's spelling of `config`. Giving both raises `ShardConfigError`.
    """
    _, size = arguments.either(config=config, cpu_resources=cpu_resources)
    manager = get_cpu_resource_manager()
    if manager is None:
        raise NoManagerError(format_cpu_resource_manager_uninitialized_error(name))
    return manager.register(name, size)


def register_plan_pools(
    pools: Mapping[str, "CPUResourcesConfig"], nodes: Sequence[Node] | None = None, seconds: float = 0
) -> Callable[[], None]:
    """Register all of a plan's pools or none, and return the undo. Blocks. Raises `CPUCapacityError`.

    They go to the manager of the process, or else to one of their own. For a cluster that is not Ray,
    give its `nodes`: the pools must then fit into what is free. `seconds` bounds the wait for Ray's head.
    """
    manager = get_cpu_resource_manager() or CPUResourceManager()
    added = manager._register_all(pools, nodes, seconds) if pools else {}
    return lambda: manager._withdraw(added)
