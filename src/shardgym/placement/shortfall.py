"""Saying why bundles do not fit."""

from collections.abc import Sequence

from shardgym.placement.packing import total_need
from shardgym.placement.resources import Bundle, Node, Resources

_MOST_LINES = 12


def explain(bundles: Sequence[Bundle], nodes: Sequence[Node], strategy: str, *, now: bool = False) -> str:
    """The shortfall in a sentence, then each node's figures. `now` is as for `pack`."""
    room = {node.id: node.free if now else node.total for node in nodes}
    free = " free" if now else ""
    kinds: dict[object, list[Bundle]] = {}
    for bundle in bundles:
        kinds.setdefault(bundle.kind, []).append(bundle)
    hosts = {
        key: {node.id for node in nodes if group[0].admits(node) and room[node.id].holds(group[0].need)}
        for key, group in kinds.items()
    }
    for key, group in kinds.items():
        if not hosts[key]:
            return "\n".join([_unplaceable(group, nodes, room, free), *_figures(nodes, room, group[0].need)])

    asked = "; ".join(
        f"{_names(group)}: {group[0].need}{' each' * (len(group) > 1)}" for group in kinds.values()
    )
    if strategy == "STRICT_SPREAD":
        choices = [*hosts.values(), set().union(*hosts.values())]
        counts = [(sum(len(kinds[k]) for k in kinds if hosts[k] <= ids), len(ids)) for ids in choices]
        needs, has = max(counts, key=lambda pair: pair[0] - pair[1])
        reason = "STRICT_SPREAD gives each bundle a node of its own, and too few nodes suit them"
        if needs > has:
            reason = f"STRICT_SPREAD needs {needs} nodes with room, and the cluster has {has}{free}"
    elif strategy == "STRICT_PACK":
        reason = f"STRICT_PACK needs one node that suits every bundle and has {total_need(bundles)}{free}"
    else:
        usable = Resources()
        for node_id in set().union(*hosts.values()):
            usable = usable.plus(room[node_id])
        short = usable.lacking(total_need(bundles))
        gap = f"are short by {short}" if any(short) else "cannot hold them, as a bundle must fit on one node"
        reason = f"The bundles need {total_need(bundles)}{free} in all, and the nodes that suit them {gap}"
    return "\n".join([f"{reason} ({asked}).", *_figures(nodes, room, None)])


def _unplaceable(group: list[Bundle], nodes: Sequence[Node], room: dict[str, Resources], free: str) -> str:
    bundle = group[0]
    admitted = [room[node.id] for node in nodes if bundle.admits(node)]
    start = f"{_names(group)} needs {bundle.need} on one node"
    if not admitted:
        return f"{start}, and no node matches nodes: {bundle.nodes}."
    short = min((have.lacking(bundle.need) for have in admitted), key=lambda gap: (gap.gpus, gap))
    among = "" if len(admitted) == len(nodes) else f" that matches nodes: {bundle.nodes}"
    return f"{start}, and no node{among} has that much{free}: the closest is short by {short}."


def _names(group: list[Bundle]) -> str:
    names = [bundle.name for bundle in group]
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def _figures(nodes: Sequence[Node], room: dict[str, Resources], need: Resources | None) -> list[str]:
    alike: dict[object, list[Node]] = {}
    for node in nodes:
        shape = (node.total.cpus, node.total.gpus, node.free.cpus, node.free.gpus)
        alike.setdefault(node.id if len(nodes) <= _MOST_LINES else shape, []).append(node)
    lines = []
    for node, *others in list(alike.values())[:_MOST_LINES]:
        line = f"  {node.name}{f' and {len(others)} like it' if others else ''}: has {node.total}"
        if node.free != node.total:
            line += (
                f"; free {node.free.cpus:g} CPU, {node.free.gpus:g} GPU, {node.free.memory / 2**30:.1f} GiB"
            )
        if need is not None and any(short := room[node.id].lacking(need)):
            line += f"; short by {short}"
        if labels := {key: value for key, value in node.labels.items() if not key.startswith("ray.io/")}:
            line += f"; labels {labels}"
        lines.append(line)
    if len(alike) > _MOST_LINES:
        lines.append(f"  and {len(alike) - _MOST_LINES} more kinds of node")
    return lines
