"""Each replica's bundle, and finding it another when its node is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardgym.cluster.protocol import ActorSpec, ActorUnreachableError, Cluster, ClusterError
from shardgym.placement.fit import Demand
from shardgym.placement.packing import pack, total_need
from shardgym.placement.replicas import ReplicaLayout
from shardgym.placement.resources import Bundle, Node, Resources
from shardgym.runtime.reserving import NoRoomError, Placed, reserve
from shardgym.runtime.suspects import Suspects, is_listed
from shardgym.shards.actor.actor import ReplicaActor
from shardgym.shards.control.room import Room, most_of

# A suspect node gets this long to prove itself before another is looked for too.
_HEAD_START_SECONDS = 1.5
_POLL_SECONDS = 1.0
# Bundles that fit into what is free are granted within this time, unless another job has taken it.
_GRANT_SECONDS = 5.0


@dataclass(frozen=True)
class _Held:
    reservation: Any
    node_id: str
    host: str


class Bundles:
    """Each replica has a placement group of its own, which it gives back when it moves or is given up.

    We move it ourselves, because Ray would do so only after it has declared the node dead.
    `make_room(need)` has an embedded cluster grow, so that it holds that much.
    """

    def __init__(
        self,
        cluster: Cluster,
        layouts: Sequence[ReplicaLayout],
        strategy: str,
        timeout_seconds: float,
        make_room: Callable[[Resources], Awaitable[None]],
    ) -> None:
        self.room = Room(strategy)
        self.displaced: dict[str, float] = {}  # Since when each replica has looked for another node.
        self._make_room = make_room
        self._cluster = cluster
        self._bundles = {layout.name: layout.bundle for layout in layouts}
        self._strategy = strategy
        self._timeout_seconds = timeout_seconds
        self._held: dict[str, _Held] = {}
        self._suspects = Suspects(cluster)
        self._moving = asyncio.Lock()
        self._queueing = asyncio.Lock()

    async def place_all(self, shards: Demand, pools: Sequence[Demand]) -> None:
        """Leaves room for the pools if it can. Raises `NoRoomError`."""
        self.room.pools = [bundle for pool in pools for bundle in pool.bundles]
        placed = await reserve(self._cluster, shards, self._timeout_seconds, beside=pools, apart=True)
        held = map(_Held, placed.reservations, placed.node_ids, placed.hosts)
        self._held.update(zip([bundle.name for bundle in shards.bundles], held, strict=True))

    async def could_hold(
        self, layouts: Sequence[ReplicaLayout], without: Container[str] = ()
    ) -> tuple[int, str]:
        """How many of these the job could ever have, `without` some that it has, and why no more.

        Raises `ClusterError`.
        """
        held = [bundle for name, bundle in self._bundles.items() if name not in without]
        more = [layout.bundle for layout in layouts]
        await self._make_room(total_need([*self._bundles.values(), *more]))
        nodes = await self._cluster.nodes()
        if not (why := self.room.never([*held, *more], nodes)) or await self._cluster.autoscales():
            return len(more), ""
        return most_of(more, lambda some: self.room.never([*held, *some], nodes)), why

    async def place_fitting(self, layouts: Sequence[ReplicaLayout]) -> None:
        """Place as many new replicas of one shard as there is room for now."""
        first, more = layouts[0], [layout.bundle for layout in layouts]

        def is_usable(node: Node) -> bool:
            return self._is_usable(first, node)

        def is_too_much(some: Sequence[Bundle]) -> bool:
            fits = pack(some, list(filter(is_usable, nodes)), self._strategy, now=True).node_ids is not None
            return not fits or bool(self.room.owed(list(self._bundles.values()), some, nodes))

        with contextlib.suppress(NoRoomError, ClusterError):
            nodes = await self._cluster.nodes()
            if count := most_of(more, is_too_much):
                demand = Demand(first.shard.name, more[:count], self._strategy)
                placed = await reserve(self._cluster, demand, _GRANT_SECONDS, usable=is_usable, apart=True)
                await self._keep(layouts, placed)

    async def place_when_free(self, layout: ReplicaLayout) -> None:
        """Unless it has a place. Raises `NoRoomError` after `placement_timeout`, or `ClusterError`."""
        if layout.name in self._held:
            return
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._timeout_seconds
        # An autoscaler has to see all requests. Without one, they would only race each other.
        autoscales = await self._cluster.autoscales()
        async with contextlib.nullcontext() if autoscales else self._queueing:
            while layout.name not in self._held:
                if (self.room.leaves_a_cpu or self.room.pools) and not autoscales:
                    await self._until_not_owed(layout, deadline)
                placed = await reserve(
                    self._cluster,
                    Demand(layout.name, [layout.bundle], "PACK"),
                    max(round(deadline - clock()), 0),
                    usable=lambda node: self._is_usable(layout, node),
                    wait_for_nodes=True,
                )
                await self._keep([layout], placed)

    async def _until_not_owed(self, layout: ReplicaLayout, deadline: float) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)  # Ray's figures lag.
            nodes = await self._cluster.nodes()
            if not (why := self.room.owed(list(self._bundles.values()), [layout.bundle], nodes)):
                return
            if asyncio.get_running_loop().time() >= deadline:
                raise NoRoomError(why, impossible=False)

    async def _keep(self, layouts: Sequence[ReplicaLayout], placed: Placed) -> None:
        """But for one whose node has been ruled out meanwhile, by where another replica went."""
        unfit = []
        for layout, *place in zip(layouts, placed.reservations, placed.node_ids, placed.hosts, strict=False):
            held = _Held(*place)
            is_taken = self._strategy == "STRICT_SPREAD" and held.node_id in self._others(layout)
            if is_taken or self._is_astray(layout, held.node_id):
                unfit.append(held.reservation)
            else:
                self._held[layout.name], self._bundles[layout.name] = held, layout.bundle
        await asyncio.gather(*map(self._cluster.release, unfit))

    def place_of(self, layout: ReplicaLayout) -> dict[str, Any]:
        """As fields of the replica's status."""
        held = self._held[layout.name]
        return {"node_id": held.node_id, "host": held.host or None}

    async def spawn(self, layout: ReplicaLayout) -> Any:
        return await self._spawn_in(layout, self._held[layout.name])

    async def _spawn_in(self, layout: ReplicaLayout, held: _Held) -> Any:
        need, runtime_env = layout.bundle.need, layout.shard.runtime_env
        return await self._cluster.spawn(
            ActorSpec(ReplicaActor, (), held.reservation, 0, need, runtime_env, layout.name)
        )

    async def vacate(self, layout: ReplicaLayout) -> None:
        """Give a replica's bundle back."""
        self._bundles.pop(layout.name, None)
        if (held := self._held.pop(layout.name, None)) is not None:
            await self._cluster.release(held.reservation)

    def close(self) -> None:
        self._suspects.close()

    async def respawn(self, layout: ReplicaLayout, node_suspect: bool) -> Any:
        """A new actor that answers, in the old bundle or on another node, whichever comes first.

        Raises `NoRoomError` or `ClusterError`.
        """
        old = self._held[layout.name]
        if node_suspect:
            self._suspects.add(old.node_id)
        here = asyncio.create_task(self._stay(layout, old))
        elsewhere = asyncio.create_task(self._move(layout, old, node_suspect))
        winner = None
        try:
            await asyncio.wait([here, elsewhere], return_when=asyncio.FIRST_COMPLETED)
            if here.done() and isinstance(here.exception(), ActorUnreachableError):
                await asyncio.wait([elsewhere])
            winner = elsewhere if elsewhere.done() and (not here.done() or here.exception()) else here
        finally:
            losers = [task for task in (here, elsewhere) if task is not winner]
            for task in losers:
                task.cancel()
            for left in await asyncio.gather(*losers, return_exceptions=True):
                if isinstance(left, tuple):
                    await self._discard(*left, keep=old)
            self.displaced.pop(layout.name, None)
            if winner is None or winner is here or winner.exception():
                self._held[layout.name] = old
        actor, held = winner.result()
        self._held[layout.name] = held
        self._suspects.discard(held.node_id)
        if winner is elsewhere:
            await self._discard(None, old, keep=held)
        return actor

    async def _stay(self, layout: ReplicaLayout, old: _Held) -> tuple[Any, _Held]:
        while True:
            try:
                actor, node_id = await self._greet(layout, old, keep=old)
            except ActorUnreachableError:
                self._suspects.add(old.node_id)
                if not await is_listed(self._cluster, old.node_id):
                    raise
                await asyncio.sleep(_POLL_SECONDS)
            else:  # If the group was placed by an open request, Ray may have moved it by now.
                if self._is_astray(layout, node_id):
                    await self._discard(actor, old, keep=old)
                    raise ActorUnreachableError("the other replicas have left its node")
                return actor, old if node_id == old.node_id else replace(old, node_id=node_id, host="")

    async def _move(self, layout: ReplicaLayout, old: _Held, node_suspect: bool) -> tuple[Any, _Held]:
        await asyncio.sleep(_HEAD_START_SECONDS)
        while (
            not node_suspect
            and old.node_id not in self._suspects
            and await is_listed(self._cluster, old.node_id)
        ):
            await asyncio.sleep(_POLL_SECONDS)
        if not node_suspect:
            self._suspects.add(old.node_id)
        self.displaced[layout.name] = asyncio.get_running_loop().time()
        # Under a strict strategy each move narrows the choice of the next.
        async with self._moving if self._strategy.startswith("STRICT") else contextlib.nullcontext():
            while True:
                placed = await reserve(
                    self._cluster,
                    Demand(layout.name, [layout.bundle], "PACK"),
                    self._timeout_seconds,
                    usable=lambda node: node.id != old.node_id and self._is_usable(layout, node),
                    wait_for_nodes=True,
                )
                if not self._is_astray(layout, placed.node_ids[0]):
                    break
                await self._cluster.release(placed.reservation)
            held = self._held[layout.name] = _Held(placed.reservation, placed.node_ids[0], placed.hosts[0])
        del self.displaced[layout.name]
        actor, _ = await self._greet(layout, held, keep=old)
        return actor, held

    def _others(self, layout: ReplicaLayout) -> set[str]:
        """The nodes of the other replicas, but for suspects."""
        nodes = {held.node_id for name, held in self._held.items() if name != layout.name}
        return {node_id for node_id in nodes if node_id not in self._suspects}

    def _is_astray(self, layout: ReplicaLayout, node_id: str) -> bool:
        """Whether replicas that must share a node have settled on another, as when a cut ends while they move."""
        return self._strategy == "STRICT_PACK" and node_id not in (self._others(layout) or {node_id})

    def _is_usable(self, layout: ReplicaLayout, node: Node) -> bool:
        if node.id in self._suspects or self._is_astray(layout, node.id):
            return False
        if self._strategy == "STRICT_SPREAD":
            return node.id not in self._others(layout)
        if self._strategy == "STRICT_PACK" and not self._others(layout):
            return node.total.holds(total_need(list(self._bundles.values())))
        return True

    async def _greet(self, layout: ReplicaLayout, held: _Held, keep: _Held) -> tuple[Any, str]:
        spawning = asyncio.create_task(self._spawn_in(layout, held))
        try:
            actor = await asyncio.shield(spawning)
            return actor, await self._cluster.call(actor, "hello")
        except BaseException:
            actor = None
            with contextlib.suppress(ClusterError):
                actor = await spawning
            await self._discard(actor, held, keep)
            raise

    async def _discard(self, actor: Any, held: _Held, keep: _Held) -> None:
        with contextlib.suppress(ClusterError):
            if actor is not None:
                await self._cluster.kill(actor)
            if held.reservation is not keep.reservation:
                await self._cluster.release(held.reservation)
