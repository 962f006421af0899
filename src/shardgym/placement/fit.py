"""Whether several pools fit the nodes together, and the table that shows it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.placement.packing import pack, total_need
from shardgym.placement.resources import Bundle, Node, Resources

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

# How many layouts of the STRICT_SPREAD pools are tried, before the question is left open.
_MOST_LAYOUTS = 200
_MOST_ROWS = 24


@dataclass(frozen=True)
class Demand:
    """`workers` bundles of one size, laid out by a placement strategy."""

    name: str
    workers: int
    need: Resources
    strategy: str

    @classmethod
    def of(cls, name: str, config: "CPUResourcesConfig") -> "Demand":
        """Raises `ShardConfigError` for anything but a `CPUResourcesConfig`."""
        from shardgym.config.resources import CPUResourcesConfig

        if not isinstance(config, CPUResourcesConfig):
            raise ShardConfigError(f"{name} needs a CPUResourcesConfig, not {shown(config)}.")
        need = Resources(config.num_cpus_per_worker, 0, config.cpu_memory_per_worker)
        return cls(name, config.num_workers, need, config.pg_pack_strategy)

    @property
    def bundles(self) -> list[Bundle]:
        return [Bundle(f"{self.name}/{worker}", self.need) for worker in range(self.workers)]

    @property
    def total(self) -> Resources:
        return total_need(self.bundles)

    def __str__(self) -> str:
        return f"{self.name}: {self.workers} x ({self.need}), {self.strategy}"


@dataclass(frozen=True)
class Capacity:
    """The nodes, and by node id what accelerator groups and shards hold of each."""

    nodes: Sequence[Node]
    accelerators: Mapping[str, Resources]
    shards: Mapping[str, Resources]

    def for_pools(self) -> list[Node]:
        """The nodes, each with only what is left for pools."""
        rooms = [self._held(node)[0].plus(self._held(node)[1]).lacking(node.total) for node in self.nodes]
        return [replace(node, total=room, free=room) for node, room in zip(self.nodes, rooms, strict=True)]

    def _held(self, node: Node) -> tuple[Resources, Resources]:
        return self.accelerators.get(node.id, Resources()), self.shards.get(node.id, Resources())

    def table(self) -> str:
        """A row for each node. On a large cluster, nodes that are alike share one."""
        alike: dict[object, list[list[str]]] = {}
        for node, left in zip(self.nodes, self.for_pools(), strict=True):
            amounts = (node.total, *self._held(node), left.total)
            cells = [f"{amount.cpus:g} CPU, {amount.memory / 2**30:.1f} GiB" for amount in amounts]
            key = node.id if len(self.nodes) <= _MOST_ROWS else tuple(amount.cpus for amount in amounts)
            alike.setdefault(key, []).append([node.name, *cells])
        rows = [["node", "total", "accelerator groups", "shards", "left for pools"]]
        for (name, *cells), *others in list(alike.values())[:_MOST_ROWS]:
            rows.append([f"{name} and {len(others)} like it" if others else name, *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"  {'   '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]
        if len(alike) > _MOST_ROWS:
            lines.append(f"  and {len(alike) - _MOST_ROWS} more kinds of node")
        return "\n".join(lines)


def fits(demands: Sequence[Demand], nodes: Sequence[Node]) -> bool | None:
    """Whether all can be placed at once, each by its own strategy. None if the search gave up."""
    spread = [demand for demand in demands if demand.strategy == "STRICT_SPREAD"]
    loose: list[Bundle] = []
    for demand in demands:
        if demand.strategy == "STRICT_PACK":
            loose.append(Bundle(demand.name, demand.total))
        elif demand.strategy != "STRICT_SPREAD":
            loose += demand.bundles
    if spread and pack([*loose, *(b for d in spread for b in d.bundles)], nodes, "PACK").impossible:
        return False
    for tried, rooms in enumerate(_layouts(spread, [node.total for node in nodes])):
        if tried == _MOST_LAYOUTS:
            return None
        if rooms is not None:
            packing = pack(loose, [replace(n, total=r) for n, r in zip(nodes, rooms, strict=True)], "PACK")
            if not packing.impossible:
                return True if packing.proven else None
    return False


def _layouts(spread: Sequence[Demand], rooms: list[Resources]) -> Iterator[list[Resources] | None]:
    """What is left of the nodes after each way to place the pools; None for each dead end."""
    if not spread:
        yield rooms
        return
    first, *rest = spread
    hosts = Counter(sorted((room for room in rooms if room.holds(first.need)), reverse=True))
    if hosts.total() < first.workers:
        yield None
        return
    for picked in _picks(list(hosts.values()), first.workers):
        used = Counter(dict(zip(hosts, picked, strict=True)))
        left = []
        for room in rooms:
            left.append(room.minus(first.need) if used[room] > 0 else room)
            used[room] -= 1
        yield from _layouts(rest, left)


def _picks(stocks: list[int], wanted: int) -> Iterator[list[int]]:
    """Each way to take `wanted` in all from the stocks, the earliest stocks first."""
    picked: list[int] = []
    while True:
        missing = wanted - sum(picked)
        for stock in stocks[len(picked) :]:
            picked.append(min(stock, missing))
            missing -= picked[-1]
        yield list(picked)
        spare = 0
        while picked and not (picked[-1] and spare):
            spare += stocks[len(picked) - 1] - picked.pop()
        if not picked:
            return
        picked[-1] -= 1


def shortfall(demands: Sequence[Demand], nodes: Sequence[Node]) -> str:
    """In a sentence, why the demands do not fit."""
    left = total_need([Bundle(node.name, node.total) for node in nodes])._replace(gpus=0)
    for demand in demands:
        piece = demand.total if demand.strategy == "STRICT_PACK" else demand.need
        hosts = sum(node.total.holds(piece) for node in nodes)
        if not hosts:
            return f"{demand.name} needs {piece} on one node, and no node has that much left."
        if demand.strategy == "STRICT_SPREAD" and hosts < demand.workers:
            return f"{demand.name} needs {demand.workers} nodes for STRICT_SPREAD, and {hosts} have room."
    asked = total_need([Bundle(demand.name, demand.total) for demand in demands])._replace(gpus=0)
    if any(short := left.lacking(asked)):
        return f"They need {asked} in all, and {left} is left: short by {short}."
    return f"They need {asked} of the {left} left, but each worker must fit whole on one node."
