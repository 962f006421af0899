"""Which node each bundle goes to, or the proof that there is no way.

Ray's own scheduler is greedy, and shows an impossible group exactly as it shows a busy cluster.
"""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from shardgym.placement.resources import Bundle, Node, Resources

# Bin packing is NP-hard. This bounds the exact search to about a second.
_SEARCH_STEPS = 300_000


@dataclass(frozen=True)
class Packing:
    """`node_ids` has a node for each bundle. Without it, `proven` says whether none can exist."""

    node_ids: tuple[str, ...] | None
    proven: bool = True

    @property
    def impossible(self) -> bool:
        return self.node_ids is None and self.proven


@dataclass
class _Kind:
    """Bundles that can swap places, and the nodes that could hold one of them, best first."""

    need: Resources
    members: list[int]
    preferred: list[int]
    fallback: list[int]

    @property
    def hosts(self) -> list[int]:
        return self.preferred + self.fallback


def pack(bundles: Sequence[Bundle], nodes: Sequence[Node], strategy: str, *, now: bool = False) -> Packing:
    """Fit the bundles into what the nodes have in total, or with `now` into what is free."""
    room = [node.free if now else node.total for node in nodes]
    kinds = _kinds(bundles, nodes, room)
    if strategy == "STRICT_SPREAD":
        places, proven = _match(kinds), True
    elif strategy == "STRICT_PACK":
        places, proven = _on_one_node(kinds, room), True
    else:
        places, proven = _share(kinds, room, spread=strategy == "SPREAD")
    if places is None:
        return Packing(None, proven)
    return Packing(tuple(nodes[places[index]].id for index in range(len(bundles))))


def total_need(bundles: Sequence[Bundle]) -> Resources:
    return reduce(Resources.plus, (bundle.need for bundle in bundles), Resources())


def _kinds(bundles: Sequence[Bundle], nodes: Sequence[Node], room: list[Resources]) -> list[_Kind]:
    order = sorted(range(len(nodes)), key=lambda index: (nodes[index].total.gpus > 0, -room[index].cpus))
    kinds: dict[object, _Kind] = {}
    for index, bundle in enumerate(bundles):
        if bundle.kind not in kinds:
            kind = kinds[bundle.kind] = _Kind(bundle.need, [], [], [])
            for host in order:
                if room[host].holds(bundle.need) and bundle.admits(nodes[host]):
                    unwanted = bundle.prefers_cpu and nodes[host].total.gpus > 0
                    (kind.fallback if unwanted else kind.preferred).append(host)
        kinds[bundle.kind].members.append(index)
    # The choosiest go first, then the largest.
    return sorted(
        kinds.values(), key=lambda k: (len(k.preferred), -k.need.gpus, -k.need.cpus, -k.need.memory)
    )


def _match(kinds: list[_Kind]) -> dict[int, int] | None:
    """A node of its own for each bundle: a maximum bipartite matching, over preferred nodes first."""
    taken: dict[int, int] = {}
    missing = [len(kind.members) for kind in kinds]
    for hosts in ([kind.preferred for kind in kinds], [kind.hosts for kind in kinds]):
        unseen = [deque(listed) for listed in hosts]
        for index in range(len(kinds)):
            while missing[index] and _augment(index, hosts, unseen, taken):
                missing[index] -= 1
    if any(missing):
        return None
    members = [iter(kind.members) for kind in kinds]
    return {next(members[index]): host for host, index in taken.items()}


def _augment(start: int, hosts: list[list[int]], unseen: list[deque[int]], taken: dict[int, int]) -> bool:
    """Win one more node for a kind, moving other kinds along to free nodes if that is what it takes."""
    asked_by: dict[int, tuple[int, int] | None] = {start: None}
    queue = deque([start])
    while queue:
        index = queue.popleft()
        while unseen[index] and unseen[index][0] in taken:
            unseen[index].popleft()
        if unseen[index]:
            taken[unseen[index].popleft()] = index
            while (step := asked_by[index]) is not None:
                index, host = step
                taken[host] = index
            return True
        for host in hosts[index]:
            if taken[host] not in asked_by:
                asked_by[taken[host]] = (index, host)
                queue.append(taken[host])
    return False


def _on_one_node(kinds: list[_Kind], room: list[Resources]) -> dict[int, int] | None:
    if not kinds:
        return {}
    need = reduce(Resources.plus, (kind.need for kind in kinds for _ in kind.members))
    shared = set.intersection(*(set(kind.hosts) for kind in kinds))
    for host in kinds[0].hosts:
        if host in shared and room[host].holds(need):
            return {member: host for kind in kinds for member in kind.members}
    return None


def _share(kinds: list[_Kind], room: list[Resources], spread: bool) -> tuple[dict[int, int] | None, bool]:
    attempts = [kinds]
    if any(kind.fallback for kind in kinds):
        attempts.insert(0, [_Kind(kind.need, kind.members, kind.preferred, []) for kind in kinds])
    proven = True
    for attempt in attempts:
        if _too_little(attempt, room):
            proven = True
            continue
        places = _greedy(attempt, list(room), spread)
        if places is None:
            places, proven = _search(attempt, list(room))
        if places is not None:
            return places, True
    return None, proven


def _too_little(kinds: list[_Kind], room: list[Resources]) -> bool:
    """Quick bounds that prove most impossible plans impossible."""
    for kind in kinds:
        hosts = set(kind.hosts)
        rivals = [other for other in kinds if hosts.issuperset(other.hosts)]
        for axis in range(len(kind.need)):
            wanted = sum(other.need[axis] * len(other.members) for other in rivals)
            if wanted > sum(room[host][axis] for host in hosts) + 1e-6:
                return True
        as_large = sum(len(other.members) for other in rivals if other.need.holds(kind.need))
        if any(kind.need) and as_large > sum(_copies(room[host], kind.need) for host in hosts):
            return True
    return False


def _copies(room: Resources, need: Resources) -> int:
    return min(int(have / amount + 1e-9) for have, amount in zip(room, need, strict=True) if amount)


def _greedy(kinds: list[_Kind], room: list[Resources], spread: bool) -> dict[int, int] | None:
    places = {}
    load: Counter[int] = Counter()
    step = 1 if spread else -1
    for kind in kinds:
        tiers = enumerate((kind.preferred, kind.fallback))
        heap = [(tier, step * load[h], rank, h) for tier, hosts in tiers for rank, h in enumerate(hosts)]
        heapq.heapify(heap)
        for member in kind.members:
            while heap and not room[heap[0][3]].holds(kind.need):
                heapq.heappop(heap)
            if not heap:
                return None
            tier, _, rank, host = heap[0]
            places[member] = host
            room[host] = room[host].minus(kind.need)
            load[host] += 1
            heapq.heapreplace(heap, (tier, step * load[host], rank, host))
    return places


def _search(kinds: list[_Kind], room: list[Resources]) -> tuple[dict[int, int] | None, bool]:
    """Depth-first search that tries only one of any nodes, or bundles, that could swap places."""
    hosts = [kind.hosts for kind in kinds]
    suits = [set(listed) for listed in hosts]
    profile = [tuple(host in suited for suited in suits) for host in range(len(room))]
    items = [(index, member) for index, kind in enumerate(kinds) for member in kind.members]
    chosen: list[tuple[int, set[object]]] = []
    rank = 0
    tried: set[object] = set()
    for _ in range(_SEARCH_STEPS):
        if len(chosen) == len(items):
            return {m: hosts[i][at] for (i, m), (at, _) in zip(items, chosen, strict=True)}, True
        index = items[len(chosen)][0]
        if rank == len(hosts[index]):
            if not chosen:
                return None, True
            rank, tried = chosen.pop()
            index = items[len(chosen)][0]
            room[hosts[index][rank]] = room[hosts[index][rank]].plus(kinds[index].need)
            rank += 1
            continue
        host = hosts[index][rank]
        state = (room[host], profile[host])
        if state in tried or not room[host].holds(kinds[index].need):
            rank += 1
            continue
        tried.add(state)
        room[host] = room[host].minus(kinds[index].need)
        chosen.append((rank, tried))
        tried = set()
        if len(chosen) < len(items) and items[len(chosen)][0] != index:
            rank = 0
    return None, False
