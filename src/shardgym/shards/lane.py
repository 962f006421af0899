"""One shard's queue: it gives each group to the least-loaded replica, and decides what a crash means."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardgym.cluster.seam import Cluster, ClusterError
from shardgym.outcome import Failure
from shardgym.shards import policy
from shardgym.shards.asking import ask
from shardgym.shards.link import Link
from shardgym.shards.roster import Entry
from shardgym.shards.wire import CLOSE_SECONDS, Death, WireResult
from shardgym.shards.work import Call, Group, Settled

# A dying replica says which rows had begun once its processes are gone. We wait this long for that.
_LAST_WORDS_SECONDS = CLOSE_SECONDS + 1
_RECONNECT_SECONDS = 1.0


@dataclass(frozen=True)
class LaneSettings:
    shard: str
    replicas: int
    rollout_timeout: float
    max_in_flight: int
    health_timeout: float


class Lane:
    """Used on the loop only."""

    def __init__(self, cluster: Cluster, settings: LaneSettings, excuse: Callable[[str, int], None]) -> None:
        self._cluster = cluster
        self._settings = settings
        self._excuse = excuse
        self._loop = asyncio.get_running_loop()
        self._entries: dict[int, Entry] = {}
        self._open: dict[int, Link] = {}
        self._links: set[Link] = set()
        self._queue: deque[Group] = deque()
        self._suspects: deque[Group] = deque()
        self._quarantine: Link | None = None
        self._ready: dict[Call, list[Settled]] = {}
        self._turn = 0
        self._outage_began = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._refusal: Failure | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def loads(self) -> dict[int, tuple[str, int]]:
        """For each connected replica, our client id there and our rows in flight."""
        return {replica: (link.client, len(link.rows)) for replica, link in self._open.items()}

    def enqueue(self, group: Group) -> None:
        """Call `pump` afterwards."""
        group.queued_at = self._loop.time()
        self._queue.append(group)

    def follow(self, entry: Entry) -> None:
        """Take note of a change in the roster."""
        status = entry.status
        self._entries[status.replica] = entry
        link = self._open.get(status.replica)
        if status.state == "stopped":
            self.close(Failure("cancelled", "The shards were shut down."))
        elif link is not None and (status.state != "ready" or link.entry.generation != entry.generation):
            self._disconnect(link)
            death = entry.death or Death("The replica was restarted.", reachable=False)
            self._loop.call_later(
                _LAST_WORDS_SECONDS if death.reachable and link.rows else 0, link.die, death
            )
        if status.state == "ready" and status.replica not in self._open and self._refusal is None:
            self._connect(entry)
        if status.state == "failed":
            failed = sum(known.status.state == "failed" for known in self._entries.values())
            if failed == self._settings.replicas:
                self._refusal = Failure(
                    "crashed", f"Shard {status.shard!r} has no replica left. {status.detail}"
                )
        self.pump()

    def _connect(self, entry: Entry) -> None:
        settings = self._settings
        link = Link(
            self._cluster, entry, settings.max_in_flight, settings.health_timeout, self._take, self._lose
        )
        self._open[entry.status.replica] = link
        self._links.add(link)

    def _disconnect(self, link: Link) -> None:
        if self._open.get(link.entry.status.replica) is link:
            del self._open[link.entry.status.replica]
            self._outage_began = self._loop.time()
        if self._quarantine is link:
            self._quarantine = None

    def cancel(self, call: Call) -> None:
        self._queue = deque(group for group in self._queue if group.call is not call)
        self._suspects = deque(group for group in self._suspects if group.call is not call)
        for link in self._links:
            link.cancel([row_id for row_id, row in link.rows.items() if row[0].call is call])
        self.pump()

    def close(self, failure: Failure) -> None:
        """Fail every row, now and from now on."""
        if self._refusal is not None and self._refusal.kind == "cancelled":
            return
        self._refusal = failure
        self._open.clear()
        for task in self._tasks:
            task.cancel()
        for link in self._links:
            rows = list(link.rows.values())
            link.cancel(list(link.rows))
            for group, index, route in rows:
                self._settle(group, link, index, route, failure, None, 0.0)
        self.pump()

    def pump(self) -> None:
        """Send what can be sent, fail what has waited too long, and deliver what has settled."""
        if self._refusal is not None:
            self._fail_waiting(lambda group: True, self._refusal)
        elif not self._open:
            self._sit_out_outage()
        else:
            if self._suspects or self._quarantine is not None:
                self._send_suspects()
            if self._queue:
                self._send_queue()
        ready, self._ready = self._ready, {}
        for call, settled in ready.items():
            call.deliver(settled)

    def _send(self, link: Link, group: Group) -> None:
        link.last_turn = self._turn = self._turn + 1
        group.attempts += 1
        group.held = [] if group.attempts <= group.call.retries else None
        link.add(group, group.call.timeout or self._settings.rollout_timeout)

    def _send_queue(self) -> None:
        queue = self._queue
        heap = [(len(k.rows), k.last_turn, n, k) for n, k in self._open.items() if k is not self._quarantine]
        heapq.heapify(heap)
        parts = 2 * len(heap)
        while queue and heap:
            _, _, replica, link = heap[0]
            if link.has_room(len(queue[0].rows), len(queue) // parts):
                self._send(link, queue.popleft())
                heapq.heapreplace(heap, (len(link.rows), link.last_turn, replica, link))
            else:
                heapq.heappop(heap)

    def _send_suspects(self) -> None:
        """Suspects get one replica to themselves, so that the next death shows which of them kills."""
        link = self._quarantine = self._quarantine or min(self._open.values(), key=lambda k: len(k.rows))
        inside = {row[0] for row in link.rows.values()}
        while self._suspects:
            company = [self._company_allowed(group) or 0 for group in (*inside, self._suspects[0])]
            if len(inside) >= min(company) or not link.has_room(len(self._suspects[0].rows)):
                return
            inside.add(self._suspects[0])
            self._send(link, self._suspects.popleft())
        if not any(map(self._company_allowed, inside)):
            self._quarantine = None

    @staticmethod
    def _company_allowed(group: Group) -> int | None:
        return policy.company_allowed(strikes=len(group.strikes), cohort=group.cohort, proven=group.proven)

    def _sit_out_outage(self) -> None:
        if not self._queue and not self._suspects:
            return
        statuses = [entry.status for entry in self._entries.values()]
        start_seconds = max((status.start_seconds or 0 for status in statuses), default=0)

        def deadline(group: Group) -> float:
            timeout = group.call.timeout or self._settings.rollout_timeout
            wait = policy.restart_wait_seconds(row_timeout=timeout, start_seconds=start_seconds)
            return max(group.queued_at, self._outage_began) + wait

        now = self._loop.time()
        cause = next((entry.death.reason for entry in self._entries.values() if entry.death), "")
        message = f"No replica of shard {self._settings.shard!r} came back while the row waited. {cause}"
        self._fail_waiting(lambda group: deadline(group) <= now + 1e-3, Failure("crashed", message))
        if self._alarm is not None:
            self._alarm.cancel()
        if deadlines := [deadline(group) for group in (*self._queue, *self._suspects)]:
            self._alarm = self._loop.call_at(min(deadlines), self.pump)

    def _fail_waiting(self, chosen: Callable[[Group], bool], failure: Failure) -> None:
        for queue in (self._suspects, self._queue):
            for _ in range(len(queue)):
                group = queue.popleft()
                if not chosen(group):
                    queue.append(group)
                    continue
                self._ready.setdefault(group.call, []).extend(
                    (index, route, group.shard, None, failure, None, 0.0, group.attempts)
                    for index, route, _ in group.rows
                )

    def _take(self, link: Link, results: list[WireResult]) -> None:
        for row_id, failure, data, seconds in results:
            row = link.rows.pop(row_id, None)
            if row is not None:
                self._settle(row[0], link, row[1], row[2], failure, data, seconds)
        self.pump()

    def _settle(
        self,
        group: Group,
        link: Link,
        index: int,
        route: str,
        failure: Failure | None,
        data: bytes | None,
        seconds: float,
    ) -> None:
        settled = (
            index,
            route,
            group.shard,
            link.entry.status.replica,
            failure,
            data,
            seconds,
            group.attempts,
        )
        held = group.held
        if held is None:
            self._ready.setdefault(group.call, []).append(settled)
            return
        held.append(settled)
        if len(held) < len(group.rows):
            return
        crashed = any(row[4] is not None and row[4].kind == "crashed" for row in held)
        if crashed and not group.poison and self._refusal is None:
            self._requeue([group])
        else:
            self._ready.setdefault(group.call, []).extend(held)

    def _requeue(self, groups: Iterable[Group]) -> None:
        for group in groups:
            group.queued_at = self._loop.time()
            if self._company_allowed(group):
                self._suspects.append(group)
            else:
                self._queue.appendleft(group)

    def _lose(self, link: Link, death: Death) -> None:
        """Settle the rows of a replica that has died."""
        self._disconnect(link)
        self._links.discard(link)
        rows, link.rows = link.rows, {}
        left: dict[Group, list[int]] = {}
        for row_id, row in rows.items():
            left.setdefault(row[0], []).append(row_id)
        started = death.started or frozenset()
        untouched = [g for g, ids in left.items() if len(ids) == len(g.rows) and started.isdisjoint(ids)]
        for group in untouched:  # Nothing of it ran, so sending it elsewhere is no retry.
            group.attempts -= 1
            del left[group]
        self._requeue(reversed(untouched))
        if not death.deliberate:
            known = death.culprit is not None or death.by_row
            self._accuse([g for g, ids in left.items() if not known or death.culprit in ids], link, death)
        for group, ids in reversed(left.items()):
            verdict = (
                f"This row, or its group, has killed {len(group.strikes)} replicas, and is not retried. "
            )
            failure = Failure("crashed", verdict * group.poison + death.reason)
            for row_id in ids:
                self._settle(group, link, *rows[row_id][1:], failure, None, 0.0)
        if self._refusal is None:
            task = asyncio.create_task(self._reconnect(link, list(rows)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self.pump()

    def _accuse(self, suspects: list[Group], link: Link, death: Death) -> None:
        strike = (link.entry.status.name, link.entry.generation)
        for group in suspects:
            group.strikes += (strike,)
            group.cohort, group.proven = len(suspects), death.by_row
            group.poison = policy.is_poison(
                strikes=len(group.strikes), cohort=group.cohort, proven=death.by_row
            )
            if len(group.strikes) > 1:
                last_try = group.poison or group.held is None
                for name, generation in group.strikes if last_try else [strike]:
                    self._excuse(name, generation)

    async def _reconnect(self, lost: Link, row_ids: list[int]) -> None:
        """If the owner still finds the replica well, only our connection to it failed."""
        replica, silence = lost.entry.status.replica, self._settings.health_timeout
        while True:
            await asyncio.sleep(_RECONNECT_SECONDS)
            entry = self._entries[replica]
            if (
                entry.status.state != "ready"
                or entry.generation != lost.entry.generation
                or replica in self._open
            ):
                return
            try:
                await ask(self._cluster, entry.actor, silence, "submit", lost.client, [], set(row_ids))
            except ClusterError:
                continue
            if self._entries[replica] is entry and replica not in self._open:
                self._connect(entry)
                self.pump()
