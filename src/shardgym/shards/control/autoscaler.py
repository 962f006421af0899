"""Watching the shards that have `max_replicas`, and doing what `scale_policy` decides."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.orders import Backlog, Backlogs
from shardgym.shards.control.policy import PolicyControl
from shardgym.shards.control.replica import SAMPLE_SECONDS, Replica
from shardgym.shards.control.roster import Failed, Roster
from shardgym.shards.control.scale_policy import Memory, Sample, decide

logger = logging.getLogger(__name__)

# A holder that has not repeated its backlog for this long has gone, or is stalled.
_STALE_SECONDS = 4 * SAMPLE_SECONDS
# After a start or a drain has failed, the shard is left alone this long, and twice as long after each further one.
_REST_SECONDS, _MOST_REST_SECONDS = 30.0, 960.0
# Time for a replica that has lost its node to take what is free, or has just been freed.
_YIELD_SECONDS = 5.0


async def tell_backlogs(
    shards: Sequence[str], backlog_of: Callable[[str], Backlog], tell: Callable[[Backlogs], None]
) -> None:
    """A holder's side. It says nothing while nothing waits."""
    holder, told = uuid.uuid4().hex, False
    while True:
        await asyncio.sleep(SAMPLE_SECONDS)
        backlogs = {shard: backlog for shard in shards if any(backlog := backlog_of(shard))}
        if backlogs or told:
            tell(Backlogs(holder, backlogs))
        told = bool(backlogs)


@dataclass
class _Rest:
    """From growing, or from shrinking, after that has failed."""

    seconds: float = _REST_SECONDS
    until: float = 0.0
    warning: str = ""

    def begin(self) -> None:
        self.until = asyncio.get_running_loop().time() + self.seconds
        self.seconds = min(2 * self.seconds, _MOST_REST_SECONDS)

    def warn(self, warning: str) -> None:
        if warning != self.warning:
            logger.warning("%s", warning)
        self.warning = warning


@dataclass
class _Watched:
    roster: Roster
    memory: Memory = field(default_factory=Memory)
    served: dict[Replica, int] = field(default_factory=dict)
    growing: _Rest = field(default_factory=_Rest)
    shrinking: _Rest = field(default_factory=_Rest)
    yielded_at: float = 0.0


class Autoscaler:
    """Used on the loop only."""

    def __init__(self, rosters: Sequence[Roster], bundles: Bundles, policy: PolicyControl) -> None:
        self._rosters = rosters
        self._bundles = bundles
        self._watched = [_Watched(roster) for roster in rosters if roster.shard.is_elastic]
        self._policy = policy
        self._backlogs: dict[str, tuple[float, Backlogs]] = {}
        self._tasks = Tasks(lambda failure: None)  # They carry no rows.

    def start(self) -> None:
        if self._watched:
            self._tasks.keep_running(self._watch)

    def note(self, backlogs: Backlogs) -> None:
        self._backlogs[backlogs.holder] = asyncio.get_running_loop().time(), backlogs

    def close(self) -> None:
        self._tasks.cancel()

    async def _watch(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            self._backlogs = {k: v for k, v in self._backlogs.items() if clock() - v[0] < _STALE_SECONDS}
            if self._policy.state.paused:  # Rows that wait for the weights say nothing of the shard.
                continue
            samples = {each.roster: self._sample(each) for each in self._watched}
            # One that a holder scales up has as good a claim as one whose rows queue.
            ordered = {each for each in self._rosters if each.lock.locked() and _lacks_room(each)}
            queue = ordered | {roster for roster, sample in samples.items() if sample.queues}
            lack_room = set(filter(_lacks_room, queue))
            for watched in self._watched:
                own = {watched.roster}
                seen = replace(
                    samples[watched.roster],
                    others_queue=bool(queue - own),
                    others_lack_room=bool(lack_room - own),
                )
                self._act(watched, seen, clock())

    def _sample(self, watched: _Watched) -> Sample:
        shard, members = watched.roster.shard, watched.roster.members()
        serving = [each for each in members if (each.status.state, each.status.phase) == ("ready", "serving")]
        held = [each.occupancy for each in serving]
        slots = 1 if any(each.record.serial for each in serving) else shard.max_in_flight
        most_episodes = max((each.most_episodes for each in held), default=0) or shard.max_episodes
        backlogs = [each.by_shard.get(shard.name, Backlog()) for _, each in self._backlogs.values()]
        rows = sum(each.rows for each in backlogs) + sum(each.waiting_rows for each in held)
        episodes = sum(each.episodes for each in backlogs)
        before, watched.served = watched.served, {each: each.served for each in serving}
        return Sample(
            seconds=SAMPLE_SECONDS,
            replicas=len(members),
            serving=len(serving),
            starting=sum(each.status.state == "starting" for each in members),
            busy=sum(
                min(each.running_rows / slots + each.episodes / most_episodes + each.vector_envs, 1)
                for each in held
            ),
            waiting=rows + episodes,
            unmet=rows / slots + episodes / most_episodes,
            longest_wait_seconds=max((each.longest_wait_seconds for each in backlogs), default=0),
            # An episode's calls count as served, and say nothing of when it will end.
            ended=0 if episodes else sum(max(n - before.get(r, n), 0) for r, n in watched.served.items()),
            start_seconds=min((each.status.start_seconds or 0 for each in serving), default=0),
        )

    def _act(self, watched: _Watched, sample: Sample, now: float) -> None:
        roster = watched.roster
        # One that was given up keeps its place, or a replica that keeps dying would be replaced for ever.
        most = max(roster.shard.max_replicas or 0, roster.least) - len(roster.given_up())
        wanted, watched.memory = decide(watched.memory, sample, roster.least, most)
        why = "rows queue" if wanted > sample.replicas else "they are not needed"
        if displaced := self._bundles.displaced:
            # A replica that has lost its node comes before any that is extra, however busy. They go one by one.
            wanted = min(wanted, sample.replicas)
            if now - max(min(displaced.values()), watched.yielded_at) >= _YIELD_SECONDS:
                watched.yielded_at, why = now, f"{next(iter(displaced))} finds no room"
                wanted = min(wanted, max(sample.replicas - sample.starting - 1, roster.least))
        rest = watched.growing if wanted > sample.replicas else watched.shrinking
        if wanted != sample.replicas and not roster.lock.locked() and now >= rest.until:
            logger.info("%s: %d -> %d replicas, as %s", roster.shard.name, sample.replicas, wanted, why)
            self._tasks.spawn(self._resize(roster, wanted, rest))

    async def _resize(self, roster: Roster, wanted: int, rest: _Rest) -> None:
        refusal, failed = None, list[Failed]()
        if wanted > len(roster.members()):
            async with roster.lock:
                await roster.keep_leavers()
                joining: Sequence[Replica] = roster.vacancies(wanted - len(roster.members()))
                if joining:
                    joining, refusal = await roster.fit(joining)
            failed = await roster.grow(joining)
        elif not roster.lock.locked():
            failed = await roster.shrink(wanted, None)
        if failed:
            status, death = failed[0]
            count = len(roster.members())
            rest.warn(
                f"{status.shard} goes on with {count} replicas, not {wanted}. {status.name}: {death.reason}"
            )
            if death.kind != "placement":  # That has taken its time already.
                rest.begin()
        elif refusal is not None:
            rest.warn(str(refusal))
            rest.begin()
        else:
            rest.seconds, rest.warning = _REST_SECONDS, ""


def _lacks_room(roster: Roster) -> bool:
    return any(each.status.phase == "placing" for each in roster.members())
