"""How many more replicas the nodes have room for, beside the rest of the job."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardgym.placement.packing import pack, total_need
from shardgym.placement.resources import Bundle, Node
from shardgym.placement.shortfall import explain


@dataclass
class Room:
    """`pools` are the bundles of `cpu_pools`, which may be claimed at any time.

    It `leaves_a_cpu` if servers submit Ray tasks, which hang when every CPU is reserved.
    """

    strategy: str
    pools: Sequence[Bundle] = ()
    leaves_a_cpu: bool = False

    def never(self, bundles: Sequence[Bundle], nodes: Sequence[Node]) -> str:
        """Why the job could not have these bundles even on idle nodes, if so."""
        if pack(bundles, nodes, self.strategy).impossible:
            return explain(bundles, nodes, self.strategy)
        return self._crowds_pools(bundles, nodes)

    def _crowds_pools(self, bundles: Sequence[Bundle], nodes: Sequence[Node]) -> str:
        is_crowded = self.pools and pack([*bundles, *self.pools], nodes, "PACK").impossible
        return "It would take the room of cpu_pools." if is_crowded else ""

    def owed(self, held: Sequence[Bundle], more: Sequence[Bundle], nodes: Sequence[Node]) -> str:
        """Why `more` would take what is free, but not for them, if so."""
        if self.leaves_a_cpu and sum(node.free.cpus for node in nodes) - total_need(more).cpus < 1:
            return "It would take the last free CPU, which Gym's servers need for Ray tasks."
        return self._crowds_pools([*held, *more], nodes)


def most_of(more: Sequence[Bundle], is_too_much: Callable[[Sequence[Bundle]], object]) -> int:
    """How many of the first of these are not too much."""
    return bisect.bisect(range(1, len(more) + 1), False, key=lambda count: bool(is_too_much(more[:count])))
