"""One shard's replicas as they come and go: adding, removing and restarting them."""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from shardgym.cluster.protocol import ClusterError
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ShardConfigError, ShardSetupError
from shardgym.placement.replicas import ReplicaLayout, added_layout
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control import setup_errors
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.replica import Replica
from shardgym.shards.control.replica_table import ReplicaStatus, ReplicaTable
from shardgym.shards.messages import CUT_OFF, PATIENCE, Death

logger = logging.getLogger(__name__)

_TELL_SECONDS = 30.0
Failed = tuple[ReplicaStatus, Death]


class Roster:
    """Used on the loop only. The shard keeps `least` replicas. `lock` is held while a holder's order is obeyed."""

    def __init__(
        self,
        plan: ShardPlan,
        first: Sequence[Replica],
        table: ReplicaTable,
        bundles: Bundles,
        make: Callable[[ReplicaLayout], Replica],
    ) -> None:
        self.shard: ShardSpec = first[0].layout.shard
        self.least = len(first)
        self.lock = asyncio.Lock()
        self.peers: Iterable[Roster] = ()
        # One that was removed stays here: if its number is used again, its generations must go on.
        self.replicas = {replica.layout.replica: replica for replica in first}
        self.lives: dict[Replica, asyncio.Task[None]] = {}
        self._first = [replica.layout for replica in first]
        self._kept = 0  # By the latest shrinking.
        self._plan = plan
        self._bundles = bundles
        self._make = make
        self._placing: dict[Replica, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        table.listeners.append(lambda record: self._announce())

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def begin(self, replica: Replica, life: Coroutine[Any, Any, None]) -> None:
        self.lives[replica] = asyncio.create_task(life)
        self.lives[replica].add_done_callback(lambda _: self._announce())

    def tasks(self) -> list[asyncio.Task[None]]:
        return [*self.lives.values(), *self._placing.values()]

    def members(self) -> list[Replica]:
        """Those that serve or are about to, and are to stay."""
        return [each for each in self._present() if each.status.state != "failed" and each.wish != "remove"]

    def _present(self) -> list[Replica]:
        return [each for _, each in sorted(self.replicas.items()) if not each.record.removed]

    def given_up(self) -> list[Replica]:
        return [each for each in self._present() if each.status.state == "failed" and each.wish != "remove"]

    async def scale(self, count: int, drain_seconds: float | None) -> None:
        """Raises `ShardSetupError`, and keeps those that serve."""
        async with self.lock:
            await self.keep_leavers()
            if count < len(self.members()):
                await asyncio.gather(*(each.refresh_occupancy() for each in self.members()))
            await self._until(lambda: all(self.lives[each].done() for each in self._gone_or_given_up()))
            more = max(count - len(self.members()), 0)
            given_up = self.given_up()
            joining = [*given_up[:more], *self.vacancies(more - len(given_up))]
            if joining and (refusal := (await self.fit(joining))[1]):
                raise refusal
            failed = await (self.grow(joining) if joining else self.shrink(count, drain_seconds))
            await asyncio.gather(*(self._remove(each, None) for each in given_up[more:]))
            # Some may have been on their way already, or be back from a crash.
            late = (self._next_start(each, -1) for each in self.members() if each.status.state != "ready")
            failed += filter(None, await asyncio.gather(*late))
            serving = len(self.members())
            self.least = min(count, max(self.least, serving))
            if serving < count and not failed:
                lost = (each for each in self.replicas.values() if each.status.state in ("failed", "stopped"))
                failed = [(each.status, each.record.death) for each in lost if each.record.death]
            if failed:
                raise setup_errors.not_scaled(self.shard.name, count, serving, failed)

    async def fit(self, joining: Sequence[Replica]) -> tuple[Sequence[Replica], ShardSetupError | None]:
        """Those that the cluster could ever hold, and why not the rest."""
        layouts, count = [each.layout for each in joining], len(self.members()) + len(joining)
        elastic = (each for each in self.peers if each.shard.is_elastic and each is not self)
        may_go = {spare.layout.name for peer in elastic for spare in peer.spares(peer.least)}
        try:
            fitting, why = await self._bundles.could_hold(layouts, without=may_go)
            error: Exception = NoRoomError(why, impossible=True)
        except ClusterError as trouble:
            fitting, error = 0, trouble
        if fitting == len(joining):
            return joining, None
        lead = f"Shard {self.shard.name!r} cannot have {count} replicas, and goes on serving. "
        return joining[:fitting], setup_errors.not_placed(self._plan, layouts, error, lead)

    def _gone_or_given_up(self) -> Iterable[Replica]:
        return (each for each in self.lives if each.status.state in ("failed", "stopped"))

    def vacancies(self, count: int) -> list[Replica]:
        """Replicas that are not there, with the lowest numbers."""
        free = (n for n in itertools.count() if n not in self.replicas or self._is_gone(self.replicas[n]))
        numbers = list(itertools.islice(free, max(count, 0)))
        for number in numbers:
            if number not in self.replicas:
                self.replicas[number] = self._make(added_layout(self._first, number))
        return [self.replicas[number] for number in numbers]

    def _is_gone(self, replica: Replica) -> bool:
        return replica.record.removed and (replica not in self.lives or self.lives[replica].done())

    async def grow(self, joining: Sequence[Replica]) -> list[Failed]:
        """Return once each serves, or has failed to start. A new one that fails is removed again."""
        failed: list[Failed] = []
        if not joining:
            return failed
        placing = asyncio.create_task(self._bundles.place_fitting([each.layout for each in joining]))

        async def place(replica: Replica) -> None:
            await asyncio.shield(placing)
            await self._bundles.place_when_free(replica.layout)

        async def live(replica: Replica, is_new: bool) -> None:
            if (death := await replica.join(lambda: place(replica))) is None:
                await replica.supervise()
                return
            failed.append((replica.status, death))
            await replica.leave(death, remove=is_new)

        for replica in joining:
            is_new, self._placing[replica] = replica.record.removed, placing
            replica.enlist()
            self.begin(replica, live(replica, is_new))
        await self._until(
            lambda: all(each.status.state == "ready" or self.lives[each].done() for each in joining)
        )
        return failed

    def spares(self, count: int) -> list[Replica]:
        """Those beyond the `count` that are the most use, or would take the longest to drain."""

        def rank(each: Replica) -> tuple[bool, ...]:
            status, held = each.status, each.occupancy
            is_down = status.state != "ready"
            return (
                status.phase == "placing",
                is_down,
                status.phase == CUT_OFF,
                not held.vector_envs,
                not held.episodes,
            )

        return sorted(self.members(), key=rank)[count:]

    async def shrink(self, count: int, drain_seconds: float | None) -> list[Failed]:
        """Down to `count`. Returns those that did not drain in time."""
        self._kept = count
        stuck = await asyncio.gather(*(self._remove(each, drain_seconds) for each in self.spares(count)))
        return list(filter(None, stuck))

    async def keep_leavers(self) -> None:
        """Have those that drain in order to leave serve again."""
        leavers = [each for each in self._present() if each.wish == "remove" and each.status.state == "ready"]
        await asyncio.gather(*(each.set_wish("") for each in leavers))
        self._announce()

    async def _remove(self, replica: Replica, drain_seconds: float | None) -> Failed | None:
        if replica.status.state == "ready":
            await replica.set_wish("remove")
            if stuck := await self._drain(replica, drain_seconds):
                return stuck
        else:  # It has no rows to wait for.
            replica.wish = "remove"
            self.begin(replica, self._abandon(replica, self.lives[replica]))
        if replica.wish == "remove":
            await asyncio.wait([self.lives[replica]])
        return None

    async def _abandon(self, replica: Replica, life: asyncio.Task[None]) -> None:
        life.cancel()
        await asyncio.wait([life, self._placing.get(replica, life)])
        await replica.leave(replica.record.death or Death("It is no longer needed."), remove=True)

    async def _drain(self, replica: Replica, seconds: float | None) -> Failed | None:
        """Wait until this generation has ended, or is to stay.

        It serves again if it takes too long, or if it was to leave and one that was to stay has been given up.
        """
        shard, generation = self.shard, replica.record.generation
        limit = seconds or shard.rollout_timeout + PATIENCE * shard.health_timeout

        def is_over() -> bool:
            return not replica.wish or (replica.status.state, replica.record.generation) != (
                "ready",
                generation,
            )

        def is_missed() -> bool:
            return replica.wish == "remove" and len(self.members()) < self._kept

        def tell() -> None:
            logger.warning(
                "%s is draining, for up to %g s: %s.", replica.layout.name, limit, replica.status.detail
            )

        telling, rows = asyncio.get_running_loop().call_later(_TELL_SECONDS, tell), math.inf
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limit):
                        await self._until(lambda: is_over() or is_missed())
                        if not is_over():
                            await replica.set_wish("")
                        return None
                # Several holders' rows may have waited there for their turn, each with its own deadline.
                before, rows = rows, replica.occupancy.running_rows + replica.occupancy.waiting_rows
                if seconds or not 0 < rows < before:
                    break
        finally:
            telling.cancel()
        status = replica.status
        await replica.set_wish("")
        return status, setup_errors.undrained(status, limit)

    async def restart(self, number: int | None, drain_seconds: float | None) -> None:
        """Raises `ShardConfigError` for an unknown replica, and `ShardSetupError` at the first that fails."""
        async with self.lock:
            await self.keep_leavers()
            chosen = [each for each in self._present() if number in (None, each.layout.replica)]
            if not chosen:
                known = ", ".join(str(each.layout.replica) for each in self._present())
                raise ShardConfigError(f"Shard {self.shard.name!r} has no replica {number}. It has {known}.")
            # Those that are down come first, so that they serve while the others drain.
            for replica in sorted(chosen, key=lambda each: each.status.state == "ready"):
                if failed := await self._restart(replica, drain_seconds):
                    raise setup_errors.not_restarted(*failed)

    async def _restart(self, replica: Replica, drain_seconds: float | None) -> Failed | None:
        if replica.status.state == "failed":
            await asyncio.wait([self.lives[replica]])
            return next(iter(await self.grow([replica])), None)
        if replica.status.state == "starting" and replica.status.phase == "placing":
            return None  # It will be new when it starts.
        # A start that is under way does not count: what it has loaded may be older than this order.
        if failed := await self._next_start(replica, -1):
            return failed
        generation = replica.record.generation
        await replica.set_wish("restart")
        return await self._drain(replica, drain_seconds) or await self._next_start(replica, generation)

    async def _next_start(self, replica: Replica, generation: int) -> Failed | None:
        failures = replica.failed_starts
        await self._until(
            lambda: (
                (replica.status.state == "ready" and replica.record.generation > generation)
                or replica.failed_starts > failures
                or self.lives[replica].done()
            )
        )
        death = replica.record.death
        return None if death is None else (replica.status_at_death, death)
