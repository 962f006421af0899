"""A plan's replicas, each with its bundle and its own slice of ports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardgym.config.backend_specs import spec_of
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.placement.fit import Demand
from shardgym.placement.resources import Bundle, Resources

# Enough for the largest known recipe. Below it, shards leave their ports to those whose backend needs them.
_ROOMY_SLICE = 128


@dataclass(frozen=True)
class ReplicaLayout:
    shard: ShardSpec
    replica: int
    bundle: Bundle
    ports: range

    @property
    def name(self) -> str:
        return self.bundle.name


def lay_out(plan: ShardPlan) -> list[ReplicaLayout]:
    """Every replica of a plan. Raises `ShardConfigError` if one that needs ports would get none."""
    slices = _slice_ports(plan.shards)
    needy = [shard for shard in plan.shards if spec_of(shard.backend).needs_ports]
    if any(len(slices[shard.name, 0]) < _ROOMY_SLICE for shard in needy):
        apart = [
            s for s in plan.shards if spec_of(s.backend).needs_ports or not any(_overlap(s, n) for n in needy)
        ]
        slices = _slice_ports(apart)
    problems = [
        ConfigProblem(
            f"{shard.path}.port_range_high".lstrip("."),
            f"{shard.port_range_low}-{shard.port_range_high} has too few ports for the replicas that share it. "
            "Widen the range.",
        )
        for shard in needy
        if not slices[shard.name, 0]
    ]
    if problems:
        raise ShardConfigError(problems)
    return [
        ReplicaLayout(shard, replica, _bundle(shard, replica), slices.get((shard.name, replica), range(0)))
        for shard in plan.shards
        for replica in range(shard.replicas)
    ]


def added_layout(first: Sequence[ReplicaLayout], replica: int) -> ReplicaLayout:
    """For a replica beyond a shard's `first` ones, whose slices have taken all its ports.

    A backend that needs ports finds free ones in the whole range. Any other gets the upper part of a slice, from
    1/2 on, then from 1/4, 3/4, 1/8 and so on: an env that counts up from its lowest port meets no other.
    """
    turn, place = divmod(replica, len(first))
    shard, ports = first[place].shard, first[place].ports
    if spec_of(shard.backend).needs_ports:
        ports = range(shard.port_range_low, shard.port_range_high + 1)
    else:
        parts = 2 ** turn.bit_length()
        ports = ports[len(ports) * (2 * turn + 1 - parts) // parts :]
    return ReplicaLayout(shard, replica, replace(first[place].bundle, name=f"{shard.name}/{replica}"), ports)


def _bundle(shard: ShardSpec, replica: int) -> Bundle:
    need = Resources(shard.actor_cpus, shard.actor_gpus, shard.actor_memory)
    return Bundle(f"{shard.name}/{replica}", need, shard.nodes)


def demands_of(plan: ShardPlan, layouts: Sequence[ReplicaLayout]) -> list[Demand]:
    """The placement groups of a job: first that of the shards, and then one for each of its `cpu_pools`."""
    shards = Demand("shards", [layout.bundle for layout in layouts], plan.placement_strategy)
    return [shards, *(Demand.of(name, pool, "prefer_cpu") for name, pool in plan.cpu_pools.items())]


def _overlap(one: ShardSpec, other: ShardSpec) -> bool:
    return one.port_range_low <= other.port_range_high and other.port_range_low <= one.port_range_high


def _slice_ports(shards: Sequence[ShardSpec]) -> dict[tuple[str, int], range]:
    """Disjoint slices for the whole job: a replica may restart on any node, and nodes may share a host."""
    claims: dict[range, list[tuple[str, int]]] = {}
    for shard in shards:
        ports = range(shard.port_range_low, shard.port_range_high + 1)
        claims.setdefault(ports, []).extend((shard.name, replica) for replica in range(shard.replicas))
    tangles: list[list[range]] = []
    for ports in sorted(claims, key=lambda ports: ports.start):
        if not tangles or ports.start >= max(other.stop for other in tangles[-1]):
            tangles.append([])
        tangles[-1].append(ports)

    slices = {}
    for tangle in tangles:
        # Overlapping ranges all give up the same share of their ports, as little as will do.
        cuts = (_cut(tangle, claims, percent / 100) for percent in range(100, 0, -1))
        nothing = {replica: range(0) for ports in tangle for replica in claims[ports]}
        slices.update(next(filter(None, cuts), nothing))
    return slices


def _cut(
    tangle: list[range], claims: dict[range, list[tuple[str, int]]], share: float
) -> dict[tuple[str, int], range] | None:
    slices = {}
    gaps = [range(1, 65536)]
    for ports in sorted(tangle, key=len):
        size = max(1, math.ceil(len(ports) // len(claims[ports]) * share))
        for replica in claims[ports]:
            for position, gap in enumerate(gaps):
                start = max(gap.start, ports.start)
                if start + size <= min(gap.stop, ports.stop):
                    slices[replica] = range(start, start + size)
                    gaps[position : position + 1] = filter(
                        None, (range(gap.start, start), range(start + size, gap.stop))
                    )
                    break
            else:
                return None
    return slices
