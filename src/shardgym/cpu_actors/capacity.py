"""What is left of the nodes for pools: the table that shows it, and why it is too little."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shardgym.placement.fit import Demand
from shardgym.placement.packing import total_need
from shardgym.placement.resources import Bundle, Node, Resources

_MOST_ROWS = 24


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


def shortfall(demands: Sequence[Demand], nodes: Sequence[Node]) -> str:
    """In a sentence, why the demands do not fit."""
    left = total_need([Bundle(node.name, node.total) for node in nodes])._replace(gpus=0)
    for demand in demands:
        piece = demand.total if demand.strategy == "STRICT_PACK" else demand.need
        roomy = sum(node.total.holds(piece) for node in nodes)
        if not roomy:
            return f"{demand.name} needs {piece} on one node, and no node has that much left."
        if demand.strategy == "STRICT_SPREAD" and roomy < demand.workers:
            return f"{demand.name} needs {demand.workers} nodes for STRICT_SPREAD, and {roomy} have room."
    asked = total_need([Bundle(demand.name, demand.total) for demand in demands])._replace(gpus=0)
    if any(short := left.lacking(asked)):
        return f"They need {asked} in all, and {left} is left: short by {short}."
    return f"They need {asked} of the {left} left, but each worker must fit whole on one node."
