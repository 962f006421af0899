"""Getting a placement group: at once if there is room, never if there cannot be, or else after a wait."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardgym.cluster.protocol import Cluster, Purpose, Request
from shardgym.placement.fit import Demand, fit
from shardgym.placement.packing import pack
from shardgym.placement.resources import NODE_ID_LABEL, Bundle, Node
from shardgym.placement.shortfall import explain
from shardgym.runtime.head_deadline import HeadDeadline

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# Ray's figures of what is free lag by about this much.
_LAG_SECONDS = 0.4
_FIRST_PATIENCE_SECONDS = 3.0


class NoRoomError(Exception):
    """`impossible` tells a plan that can never fit from one that waited in vain."""

    def __init__(self, explanation: str, impossible: bool) -> None:
        super().__init__(explanation)
        self.impossible = impossible


@dataclass(frozen=True)
class Placed:
    """`reservations` is one for all the bundles, or if they are apart, one for each."""

    reservations: Sequence[Any]
    node_ids: Sequence[str]
    hosts: Sequence[str]

    @property
    def reservation(self) -> Any:
        (only,) = self.reservations
        return only


async def reserve(
    cluster: Cluster,
    demand: Demand,
    timeout_seconds: float,
    *,
    purpose: Purpose = "shards",
    beside: Sequence[Demand] = (),
    usable: Callable[[Node], bool] = lambda node: True,
    wait_for_nodes: bool = False,
    apart: bool = False,
) -> Placed:
    """Reserve the bundles on usable nodes, leaving room for those `beside` them if that can be done.

    Ray releases only whole groups. So bundles that may be given back one by one are reserved `apart`.
    Raises `NoRoomError`, and then holds nothing; or `ClusterError`, and the caller then closes the session.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_seconds
    bundles, strategy = demand.bundles, demand.strategy
    # A replica that moves has a deadline of its own, and outwaits a head that is away for a while.
    head = cluster if wait_for_nodes else HeadDeadline(cluster, deadline)
    claim = _Claim(head, strategy, purpose)
    patience = _FIRST_PATIENCE_SECONDS
    fresh = False
    told = False

    async def pin(node_ids: Sequence[str]) -> list[str] | None:
        pinned = [Request(b.need, {NODE_ID_LABEL: i}) for b, i in zip(bundles, node_ids, strict=True)]
        await claim.ask(pinned, apart)
        return await claim.wait(min(patience, max(deadline - loop.time(), 1)))

    try:
        while True:
            everyone = await head.nodes()
            nodes = [node for node in everyone if usable(node)]
            by_id = {node.id: node for node in nodes}
            if (ids := await claim.wait(0)) is not None:
                suits = all(i in by_id and b.admits(by_id[i]) for b, i in zip(bundles, ids, strict=True))
                if suits and (not apart or len(bundles) == 1 or await pin(ids)):
                    return claim.keep(ids, by_id)
                await claim.drop()  # It went to a node that has just joined, or another job took the room.
            now = _layout_now(demand, beside, nodes)
            if now is not None and not _strays(bundles, now, by_id):
                ideal = None
            else:
                ideal = pack(bundles, nodes, strategy)
                if ideal.impossible and not wait_for_nodes and not await head.autoscales():
                    raise NoRoomError(explain(bundles, nodes, strategy), impossible=True)
            cpu_only = ideal is None or (
                ideal.node_ids is not None and not _strays(bundles, ideal.node_ids, by_id)
            )
            if ideal is not None and cpu_only and not fresh:
                fresh = True
                await asyncio.sleep(min(_LAG_SECONDS, timeout_seconds / 4))
                continue
            unpinned = _open_requests(bundles, everyone, usable, cpu_only)
            if now is not None:
                # Shards are pinned, as Ray's scheduler is greedy, and knows nothing of our preference for CPU
                # nodes. Workers are all alike, so greed loses nothing, and Ray may move one off a lost node.
                if purpose == "shards" or apart:
                    ids = await pin(now)
                else:
                    await claim.ask(unpinned)
                    ids = await claim.wait(min(patience, max(deadline - loop.time(), 1)))
                if ids is not None:
                    return claim.keep(ids, by_id)
                patience *= 2
            # An open request keeps our place in Ray's queue, and is what an autoscaler reacts to.
            await claim.ask(unpinned)
            expired = loop.time() >= deadline
            if expired or not told:
                fits = ideal is None or not ideal.impossible
                why = (
                    explain(bundles, nodes, strategy, now=fits)
                    if now is None
                    else "Ray has not granted them."
                )
                if barred := len(everyone) - len(nodes):
                    ruled_out = (
                        f"placement_strategy, or a recent fault, rules out {barred} of {len(everyone)} nodes"
                    )
                    why = f"{why}\nAlso, {ruled_out}." if nodes else f"For {demand.name}, {ruled_out}."
                if expired:
                    raise NoRoomError(why, impossible=False)
                told = True
                key = "placement_timeout" if purpose == "shards" else "pg_ready_timeout"
                what = "busy resources" if fits else "more nodes"
                logger.warning("Waiting up to %g s (%s) for %s. %s", timeout_seconds, key, what, why)
            await asyncio.sleep(min(_POLL_SECONDS, deadline - loop.time()))
    except BaseException:  # Not `finally`: a cancellation there would lose what has been kept.
        await asyncio.shield(claim.drop())
        raise


def _layout_now(demand: Demand, beside: Sequence[Demand], nodes: Sequence[Node]) -> Sequence[str] | None:
    if beside and (together := fit([demand, *beside], nodes).node_ids) is not None:
        return together[0]
    return pack(demand.bundles, nodes, demand.strategy, now=True).node_ids


def _strays(bundles: Sequence[Bundle], node_ids: Sequence[str], by_id: dict[str, Node]) -> bool:
    """Whether a bundle that prefers CPU nodes is on a GPU node."""
    return any(b.prefers_cpu and by_id[i].total.gpus for b, i in zip(bundles, node_ids, strict=True))


def _open_requests(
    bundles: Sequence[Bundle], nodes: Sequence[Node], usable: Callable[[Node], bool], cpu_only: bool
) -> list[Request]:
    by_kind: dict[object, Request] = {}
    for bundle in bundles:
        if bundle.kind not in by_kind:
            off_gpus = cpu_only and bundle.prefers_cpu
            barred = sorted(
                n.id for n in nodes if not usable(n) or not bundle.admits(n) or (off_gpus and n.total.gpus)
            )
            selector = {NODE_ID_LABEL: f"!in({','.join(barred)})"} if barred else {}
            labels = {} if isinstance(bundle.nodes, str) else bundle.nodes
            by_kind[bundle.kind] = Request(bundle.need, {**selector, **labels})
    return [by_kind[bundle.kind] for bundle in bundles]


class _Claim:
    """The reservations for one list of requests, which are not ours to keep yet."""

    def __init__(self, cluster: Cluster | HeadDeadline, strategy: str, purpose: Purpose) -> None:
        self._cluster = cluster
        self._strategy = strategy
        self._purpose = purpose
        self._parts: list[list[Request]] = []
        self._asked: list[asyncio.Task[Any]] = []

    async def ask(self, requests: list[Request], apart: bool = False) -> None:
        parts = [[request] for request in requests] if apart else [requests]
        if not self._asked or parts != self._parts:
            await self.drop()
            self._parts = parts
            for part in parts:
                # A task, so that `drop` finds the reservation even if we are cancelled while it is made.
                self._asked.append(
                    asyncio.create_task(self._cluster.reserve(part, self._strategy, self._purpose))
                )
                await asyncio.shield(self._asked[-1])

    async def wait(self, seconds: float) -> list[str] | None:
        """The node of each bundle. The time runs anew with each reservation that is granted."""
        loop, placed = asyncio.get_running_loop(), list[str]()
        for asked in self._asked:
            deadline, pause = loop.time() + seconds, 0.005
            while not all(node_ids := await self._cluster.locate(asked.result())):
                if loop.time() >= deadline:
                    return None
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.25)
            placed += filter(None, node_ids)
        return placed or None

    def keep(self, node_ids: list[str], nodes: dict[str, Node]) -> Placed:
        asked, self._asked = self._asked, []
        hosts = [nodes[each].host if each in nodes else "" for each in node_ids]
        return Placed([each.result() for each in asked], node_ids, hosts)

    async def drop(self) -> None:
        while self._asked:
            await self._cluster.release(await self._asked.pop())
