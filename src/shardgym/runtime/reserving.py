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
    reservation: Any
    node_ids: Sequence[str]


async def reserve(
    cluster: Cluster,
    demand: Demand,
    timeout_seconds: float,
    *,
    purpose: Purpose = "shards",
    beside: Sequence[Demand] = (),
    usable: Callable[[Node], bool] = lambda node: True,
    wait_for_nodes: bool = False,
) -> Placed:
    """Reserve the bundles on usable nodes, leaving room for those `beside` them if that can be done.

    Raises `NoRoomError`, and then holds nothing.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_seconds
    bundles, strategy = demand.bundles, demand.strategy
    claim = _Claim(cluster, strategy, purpose)
    patience = _FIRST_PATIENCE_SECONDS
    fresh = False
    told = False
    try:
        while True:
            everyone = await cluster.nodes()
            nodes = [node for node in everyone if usable(node)]
            by_id = {node.id: node for node in nodes}
            if (ids := await claim.wait(0)) is not None:
                if all(
                    i in by_id and bundle.admits(by_id[i]) for bundle, i in zip(bundles, ids, strict=True)
                ):
                    return claim.keep(ids)
                await claim.drop()  # It went to a node that has just joined, and does not suit.
            now = _layout_now(demand, beside, nodes)
            if now is not None and not _strays(bundles, now, by_id):
                ideal = None
            else:
                ideal = pack(bundles, nodes, strategy)
                if ideal.impossible and not wait_for_nodes and not await cluster.autoscales():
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
                pinned = [Request(b.need, {NODE_ID_LABEL: i}) for b, i in zip(bundles, now, strict=True)]
                await claim.ask(pinned if purpose == "shards" else unpinned)
                if (ids := await claim.wait(min(patience, max(deadline - loop.time(), 1)))) is not None:
                    return claim.keep(ids)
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
                if expired:
                    raise NoRoomError(why, impossible=False)
                told = True
                key = "placement_timeout" if purpose == "shards" else "pg_ready_timeout"
                what = "busy resources" if fits else "more nodes"
                logger.warning("Waiting up to %g s (%s) for %s. %s", timeout_seconds, key, what, why)
            await asyncio.sleep(min(_POLL_SECONDS, deadline - loop.time()))
    finally:
        await asyncio.shield(claim.drop())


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
    """At most one reservation that is not ours to keep yet."""

    def __init__(self, cluster: Cluster, strategy: str, purpose: Purpose) -> None:
        self._cluster = cluster
        self._strategy = strategy
        self._purpose = purpose
        self._requests: list[Request] = []
        self._asked: asyncio.Task[Any] | None = None

    async def ask(self, requests: list[Request]) -> None:
        if self._asked is None or requests != self._requests:
            await self.drop()
            self._requests = requests
            # A task, so that `drop` finds the reservation even if we are cancelled while it is made.
            self._asked = asyncio.create_task(self._cluster.reserve(requests, self._strategy, self._purpose))
            await asyncio.shield(self._asked)

    async def wait(self, seconds: float) -> list[str] | None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        pause = 0.005
        while self._asked is not None:
            node_ids = await self._cluster.locate(self._asked.result())
            if all(node_ids):
                return list(filter(None, node_ids))
            if loop.time() >= deadline:
                break
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.25)
        return None

    def keep(self, node_ids: list[str]) -> Placed:
        asked: Any = self._asked
        self._asked = None
        return Placed(asked.result(), node_ids)

    async def drop(self) -> None:
        asked, self._asked = self._asked, None
        if asked is not None:
            await self._cluster.release(await asked)
