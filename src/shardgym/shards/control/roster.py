"""One shard's replicas as they come and go: adding, removing and restarting them."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from shardgym.cluster.protocol import ClusterError
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ShardConfigError
from shardgym.placement.replicas import ReplicaLayout, added_layout
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control import setup_errors
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.replica import Replica
from shardgym.shards.control.replica_table import ReplicaStatus, ReplicaTable
from shardgym.shards.messages import PATIENCE, Death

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
        # One that was removed stays here: if its number is used again, its generations must go on.
        self.replicas = {replica.layout.replica: replica for replica in first}
        self.lives: dict[Replica, asyncio.Task[None]] = {}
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
            await self._scale(count, drain_seconds)
            self.least = count

    async def _scale(self, count: int, drain_seconds: float | None) -> None:
        await self.keep_leavers()
        await self._until(lambda: all(self.lives[each].done() for each in self._gone_or_given_up()))
        more = max(count - len(self.members()), 0)
        given_up = self.given_up()
        joining = [*given_up[:more], *self.vacancies(more - len(given_up))]
        if joining:
            layouts = [each.layout for each in joining]
            try:
                await self._bundles.check_room(layouts)
            except (NoRoomError, ClusterError) as error:
                lead = f"Shard {self.shard.name!r} cannot have {count} replicas, and goes on as it was. "
                raise setup_errors.not_placed(self._plan, layouts, error, lead) from None
        failed = await (self.grow(joining) if joining else self.shrink(count, drain_seconds))
        await asyncio.gather(*(self._remove(each, None) for each in given_up[more:]))
        # Some may have been on their way already, or be back from a crash.
        late = (self._next_start(each, -1) for each in self.members() if each.status.state != "ready")
        if failed := failed + list(filter(None, await asyncio.gather(*late))):
            raise setup_errors.not_scaled(self.shard.name, count, len(self.members()), failed)

    def _gone_or_given_up(self) -> Iterable[Replica]:
        return (each for each in self.lives if each.status.state in ("failed", "stopped"))

    def vacancies(self, count: int) -> list[Replica]:
        """Replicas that are not there, with the lowest numbers."""
        free = (n for n in itertools.count() if n not in self.replicas or self._is_gone(self.replicas[n]))
        numbers = list(itertools.islice(free, max(count, 0)))
        for number in numbers:
            if number not in self.replicas:
                self.replicas[number] = self._make(added_layout(self.replicas[0].layout, number))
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

    async def shrink(self, count: int, drain_seconds: float | None) -> list[Failed]:
        """Down to `count`, sparing those that are the most use. Returns those that did not drain in time."""
        members = sorted(
            self.members(), key=lambda each: (each.status.state != "ready", not each.occupancy.vector_envs)
        )
        stuck = await asyncio.gather(*(self._remove(each, drain_seconds) for each in members[count:]))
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
        """Wait until this generation has ended, or is to stay. One that takes too long serves again."""
        shard, generation = self.shard, replica.record.generation
        seconds = seconds or shard.rollout_timeout + PATIENCE * shard.health_timeout

        def is_over() -> bool:
            return not replica.wish or (replica.status.state, replica.record.generation) != (
                "ready",
                generation,
            )

        def tell() -> None:
            logger.warning(
                "%s is draining, for up to %g s: %s.", replica.layout.name, seconds, replica.status.detail
            )

        telling = asyncio.get_running_loop().call_later(_TELL_SECONDS, tell)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._until(is_over)
                    return None
        finally:
            telling.cancel()
        status = replica.status
        await replica.set_wish("")
        return status, setup_errors.undrained(status, seconds)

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
