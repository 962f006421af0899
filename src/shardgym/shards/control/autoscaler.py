"""Watching the shards that have `max_replicas`, and doing what `scale_policy` decides."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardgym.runtime.tasks import Tasks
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
class _Watched:
    roster: Roster
    memory: Memory = field(default_factory=Memory)
    served: dict[Replica, int] = field(default_factory=dict)
    rest_seconds: float = _REST_SECONDS
    rests_until: float = 0.0


class Autoscaler:
    """Used on the loop only."""

    def __init__(self, rosters: Iterable[Roster], policy: PolicyControl) -> None:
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
            samples = [self._sample(each) for each in self._watched]
            queue = {at for at, sample in enumerate(samples) if sample.queues}
            lack_room = {at for at in queue if _lacks_room(self._watched[at].roster)}
            for at, (watched, sample) in enumerate(zip(self._watched, samples, strict=True)):
                seen = replace(
                    sample, others_queue=bool(queue - {at}), others_lack_room=bool(lack_room - {at})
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
        if wanted != sample.replicas and not roster.lock.locked() and now >= watched.rests_until:
            why = "rows queue" if wanted > sample.replicas else "they are not needed"
            logger.info("%s: %d -> %d replicas, as %s", roster.shard.name, sample.replicas, wanted, why)
            self._tasks.spawn(self._resize(watched, wanted))

    async def _resize(self, watched: _Watched, wanted: int) -> None:
        roster = watched.roster
        failed: list[Failed] = []
        if wanted < len(roster.members()):
            failed = await roster.shrink(wanted, None)
        else:
            await roster.keep_leavers()
            if not roster.lock.locked():
                failed = await roster.grow(roster.vacancies(wanted - len(roster.members())))
        if not failed:
            watched.rest_seconds = _REST_SECONDS
            return
        status, death = failed[0]
        serving = len(roster.members())
        logger.warning(
            "%s goes on with %d replicas, not %d. %s: %s",
            status.shard,
            serving,
            wanted,
            status.name,
            death.reason,
        )
        if death.kind != "placement":  # That has taken its time already.
            watched.rests_until = asyncio.get_running_loop().time() + watched.rest_seconds
            watched.rest_seconds = min(2 * watched.rest_seconds, _MOST_REST_SECONDS)


def _lacks_room(roster: Roster) -> bool:
    return any(each.status.phase == "placing" for each in roster.members())
