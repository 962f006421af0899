"""The fake's nodes and placement groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shardgym.cluster.protocol import Request
from shardgym.placement.packing import pack
from shardgym.placement.resources import NODE_ID_LABEL, Bundle, Node, Resources


@dataclass
class _Group:
    requests: Sequence[Request]
    strategy: str
    node_ids: list[str | None]


class Scheduler:
    """A group is a number. As in Ray, one that cannot be placed just stays pending."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.groups: dict[int, _Group] = {}
        self._made_nodes = 0
        self._made_groups = 0

    def add_node(self, total: Resources, labels: Mapping[str, str]) -> str:
        name = f"node-{self._made_nodes}"
        self._made_nodes += 1
        self.nodes[name] = Node(name, name, total, total, {**labels, NODE_ID_LABEL: name}, host=name)
        self._schedule()
        return name

    def remove_node(self, node_id: str) -> None:
        del self.nodes[node_id]
        for group in self.groups.values():
            group.node_ids = [None if held == node_id else held for held in group.node_ids]
        self._schedule()

    def take(self, node_id: str, amount: Resources) -> None:
        self.nodes[node_id] = replace(self.nodes[node_id], free=self.nodes[node_id].free.minus(amount))

    def give_back(self, node_id: str | None, amount: Resources) -> None:
        if node_id is not None and node_id in self.nodes:
            self.nodes[node_id] = replace(self.nodes[node_id], free=self.nodes[node_id].free.plus(amount))

    def reserve(self, requests: Sequence[Request], strategy: str) -> int:
        self._made_groups += 1
        self.groups[self._made_groups] = _Group(requests, strategy, [None] * len(requests))
        self._schedule()
        return self._made_groups

    def locate(self, number: int) -> list[str | None]:
        self._schedule()
        return list(self.groups[number].node_ids) if number in self.groups else []

    def release(self, number: int) -> None:
        if (group := self.groups.pop(number, None)) is not None:
            for request, node_id in zip(group.requests, group.node_ids, strict=True):
                self.give_back(node_id, request.need)

    def _schedule(self) -> None:
        for group in self.groups.values():
            missing = [index for index, node_id in enumerate(group.node_ids) if node_id is None]
            if missing and (node_ids := self._choose(group, [group.requests[index] for index in missing])):
                for index, node_id in zip(missing, node_ids, strict=True):
                    group.node_ids[index] = node_id
                    self.take(node_id, group.requests[index].need)

    def _choose(self, group: _Group, requests: list[Request]) -> Sequence[str] | None:
        barred = set(group.node_ids) if group.strategy == "STRICT_SPREAD" else set()
        pins = [request.selector.get(NODE_ID_LABEL, "") for request in requests]
        if not all(pin in self.nodes for pin in pins):
            bundles = [Bundle("", request.need, request.selector) for request in requests]
            nodes = [node for node in self.nodes.values() if node.id not in barred]
            return pack(bundles, nodes, group.strategy, now=True).node_ids
        # Pinned bundles leave nothing to choose, and a thousand selectors would make packing slow.
        free = {pin: self.nodes[pin].free for pin in pins}
        for pin, request in zip(pins, requests, strict=True):
            free[pin] = free[pin].minus(request.need)
        distinct = {"STRICT_SPREAD": len(pins), "STRICT_PACK": 1}.get(group.strategy, len(free))
        return pins if len(free) == distinct and all(min(left) >= 0 for left in free.values()) else None
