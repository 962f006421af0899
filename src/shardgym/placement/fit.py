"""Whether several placement groups fit the nodes together. `check`, the start and the CPU books all ask here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.placement.packing import pack, total_need
from shardgym.placement.resources import NODE_ID_LABEL, Bundle, Node, Resources

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

# This many layouts of the STRICT_SPREAD groups are tried before the question is left open; more if they are small.
_FEWEST_LAYOUTS = 200
_LAYOUT_STEPS = 50_000
_MOST_WORKERS = 1_000_000

# A bundle, as the positions of its demand, and of itself in that.
_Place = tuple[int, int]


@dataclass(frozen=True)
class Demand:
    """One placement group."""

    name: str
    bundles: Sequence[Bundle]
    strategy: str

    @classmethod
    def of_workers(
        cls, name: str, workers: int, need: Resources, strategy: str, nodes: str = "any"
    ) -> "Demand":
        """Raises `ShardConfigError` for a number that must be a slip."""
        if workers > _MOST_WORKERS:
            raise ShardConfigError(f"Pool {name!r} has {workers:,} workers. Check its num_workers.")
        return cls(name, [Bundle(f"{name}/{worker}", need, nodes) for worker in range(workers)], strategy)

    @classmethod
    def of(cls, name: str, config: "CPUResourcesConfig", nodes: str = "any") -> "Demand":
        """Raises `ShardConfigError` for anything but a `CPUResourcesConfig`."""
        from shardgym.config.resources import CPUResourcesConfig

        if not isinstance(config, CPUResourcesConfig):
            raise ShardConfigError(f"{name} needs a CPUResourcesConfig, not {shown(config)}.")
        need = Resources(config.num_cpus_per_worker, 0, config.cpu_memory_per_worker)
        return cls.of_workers(name, config.num_workers, need, config.pg_pack_strategy, nodes)

    @property
    def workers(self) -> int:
        return len(self.bundles)

    @property
    def need(self) -> Resources:
        """Of each worker, in a group of workers."""
        return self.bundles[0].need

    @property
    def total(self) -> Resources:
        return total_need(self.bundles)

    def __str__(self) -> str:
        return f"{self.name}: {self.workers} x ({self.need}), {self.strategy}"


@dataclass(frozen=True)
class Misfit:
    """A demand that found no room in `nodes`, which is what those before it had left."""

    demand: Demand
    nodes: Sequence[Node]


@dataclass(frozen=True)
class Fit:
    """`node_ids` has, for each demand, a node for each bundle. Without it, `proven` says whether none can exist.

    `misfits` are those that fail when each demand in turn is laid out as its strategy likes best. If there
    are `node_ids` all the same, the fit is tight.
    """

    node_ids: Sequence[Sequence[str]] | None
    proven: bool = True
    misfits: Sequence[Misfit] = ()

    @property
    def impossible(self) -> bool:
        return self.node_ids is None and self.proven


def fit(demands: Sequence[Demand], nodes: Sequence[Node]) -> Fit:
    """Fit all at once into what is free. The first keeps the layout that it likes best, if the others allow."""
    layouts, misfits, left = [], [], nodes
    for demand in demands:
        packing = pack(demand.bundles, left, demand.strategy, now=True)
        if packing.node_ids is None:
            misfits.append(Misfit(demand, left))
            if left is nodes:  # It fails even alone.
                return Fit(None, packing.proven, misfits)
        else:
            layouts.append(packing.node_ids)
            left = after([demand], [packing.node_ids], left)
    if not misfits:
        return Fit(layouts)
    rest = _search(demands[1:], after(demands[:1], layouts[:1], nodes))
    if rest.node_ids is not None:
        return Fit([layouts[0], *rest.node_ids], misfits=misfits)
    return replace(_search(demands, nodes), misfits=misfits)


def after(demands: Sequence[Demand], node_ids: Sequence[Sequence[str]], nodes: Sequence[Node]) -> list[Node]:
    """The nodes, with what is free once the demands are placed there."""
    free = {node.id: node.free for node in nodes}
    for demand, layout in zip(demands, node_ids, strict=True):
        for bundle, node_id in zip(demand.bundles, layout, strict=True):
            free[node_id] = free[node_id].minus(bundle.need)
    return [node if node.free is free[node.id] else replace(node, free=free[node.id]) for node in nodes]


@dataclass(frozen=True)
class _Apart:
    """Bundles of one STRICT_SPREAD demand that can swap places. `like` is any of them."""

    demand: int
    like: Bundle
    members: list[int]


def _search(demands: Sequence[Demand], nodes: Sequence[Node]) -> Fit:
    """Try each layout of the STRICT_SPREAD demands. All else is one question for `pack`."""
    apart: dict[object, _Apart] = {}
    loose: list[tuple[Bundle, list[_Place]]] = []
    for number, demand in enumerate(demands):
        if demand.strategy == "STRICT_PACK":
            loose.append((_as_one(demand, nodes), [(number, member) for member in range(demand.workers)]))
            continue
        for member, bundle in enumerate(demand.bundles):
            if demand.strategy == "STRICT_SPREAD":
                apart.setdefault((number, bundle.kind), _Apart(number, bundle, [])).members.append(member)
            else:
                loose.append((bundle, [(number, member)]))
    bundles = [bundle for bundle, _ in loose]
    everything = [*bundles, *(each.like for each in apart.values() for _ in each.members)]
    if apart and pack(everything, nodes, "PACK", now=True).impossible:
        return Fit(None)
    kinds = {str(bundle.nodes): bundle for bundle in everything}.values()
    suits = {node.id: tuple(bundle.admits(node) for bundle in kinds) for node in nodes}
    most = max(_FEWEST_LAYOUTS, _LAYOUT_STEPS // (len(nodes) + len(everything)))
    for tried, layout in enumerate(_layouts(list(apart.values()), nodes, suits, {})):
        if tried == most:
            return Fit(None, proven=False)
        if layout is None:
            continue
        placed, left = layout
        packing = pack(bundles, left, "PACK", now=True)
        if packing.node_ids is not None:
            for (_, places), node_id in zip(loose, packing.node_ids, strict=True):
                placed.update(dict.fromkeys(places, node_id))
            return Fit([[placed[n, member] for member in range(d.workers)] for n, d in enumerate(demands)])
        if not packing.proven:
            return Fit(None, proven=False)
    return Fit(None)


def _as_one(demand: Demand, nodes: Sequence[Node]) -> Bundle:
    kinds = {bundle.kind: bundle for bundle in demand.bundles}.values()
    barred = [node.id for node in nodes if not all(bundle.admits(node) for bundle in kinds)]
    return Bundle(demand.name, demand.total, {NODE_ID_LABEL: f"!in({','.join(barred)})"} if barred else "any")


def _layouts(
    apart: Sequence[_Apart],
    nodes: Sequence[Node],
    suits: Mapping[str, tuple[bool, ...]],
    placed: dict[_Place, str],
) -> Iterator[tuple[dict[_Place, str], Sequence[Node]] | None]:
    """Each way to place the bundles, and what it leaves of the nodes; None for each dead end."""
    if not apart:
        yield dict(placed), nodes
        return
    first, *rest = apart
    taken = {node_id for (demand, _), node_id in placed.items() if demand == first.demand}
    alike: dict[tuple[bool, Resources, tuple[bool, ...]], list[str]] = {}
    for node in nodes:
        if node.id not in taken and node.free.holds(first.like.need) and first.like.admits(node):
            alike.setdefault((not node.total.gpus, node.free, suits[node.id]), []).append(node.id)
    # The order in which the nodes are listed must not decide what is tried before the search gives up.
    stocks = [alike[key] for key in sorted(alike, reverse=True)]
    if sum(map(len, stocks)) < len(first.members):
        yield None
        return
    demand = Demand("", [first.like] * len(first.members), "STRICT_SPREAD")
    for picked in _picks(list(map(len, stocks)), len(first.members)):
        node_ids = [node_id for stock, count in zip(stocks, picked, strict=True) for node_id in stock[:count]]
        own = {
            (first.demand, member): node_id for member, node_id in zip(first.members, node_ids, strict=True)
        }
        yield from _layouts(rest, after([demand], [node_ids], nodes), suits, placed | own)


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
