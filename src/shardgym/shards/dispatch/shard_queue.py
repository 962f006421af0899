"""One shard's queue: it gives each group to the least-loaded replica, and decides what a crash means."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.outcome import Failure
from shardgym.runtime.calls import ask
from shardgym.shards.control import restart_policy
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.records import Call, Group, Settled
from shardgym.shards.messages import CLOSE_SECONDS, Death, WireResult

# A dying replica says which rows had begun once its processes are gone. We wait this long for that.
_LAST_WORDS_SECONDS = CLOSE_SECONDS + 1
_RECONNECT_SECONDS = 1.0


@dataclass(frozen=True)
class QueueSettings:
    shard: str
    replicas: int
    rollout_timeout: float
    max_in_flight: int
    health_timeout: float


class ShardQueue:
    """Used on the loop only."""

    def __init__(self, cluster: Cluster, settings: QueueSettings, excuse: Callable[[str, int], None]) -> None:
        self._cluster = cluster
        self._settings = settings
        self._excuse = excuse
        self._loop = asyncio.get_running_loop()
        self._records: dict[int, ReplicaRecord] = {}
        self._open: dict[int, Connection] = {}
        self._connections: set[Connection] = set()
        self._queue: deque[Group] = deque()
        self._suspects: deque[Group] = deque()
        self._quarantine: Connection | None = None
        self._ready: dict[Call, list[Settled]] = {}
        self._turn = 0
        self._outage_began = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._refusal: Failure | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def loads(self) -> dict[int, tuple[str, int]]:
        """For each connected replica, our client id there and our rows in flight."""
        return {
            replica: (connection.client, len(connection.rows)) for replica, connection in self._open.items()
        }

    def enqueue(self, group: Group) -> None:
        """Call `pump` afterwards."""
        group.queued_at = self._loop.time()
        self._queue.append(group)

    def follow(self, record: ReplicaRecord) -> None:
        """Take note of a change in the table."""
        status = record.status
        self._records[status.replica] = record
        connection = self._open.get(status.replica)
        if status.state == "stopped":
            self.close(Failure("cancelled", "The shards were shut down."))
        elif connection is not None and (
            status.state != "ready" or connection.record.generation != record.generation
        ):
            self._disconnect(connection)
            death = record.death or Death("The replica was restarted.", reachable=False)
            self._loop.call_later(
                _LAST_WORDS_SECONDS if death.reachable and connection.rows else 0, connection.die, death
            )
        if status.state == "ready" and status.replica not in self._open and self._refusal is None:
            self._connect(record)
        if status.state == "failed":
            failed = sum(known.status.state == "failed" for known in self._records.values())
            if failed == self._settings.replicas:
                self._refusal = Failure(
                    "crashed", f"Shard {status.shard!r} has no replica left. {status.detail}"
                )
        self.pump()

    def _connect(self, record: ReplicaRecord) -> None:
        settings = self._settings
        connection = Connection(
            self._cluster, record, settings.max_in_flight, settings.health_timeout, self._take, self._lose
        )
        self._open[record.status.replica] = connection
        self._connections.add(connection)

    def _disconnect(self, connection: Connection) -> None:
        if self._open.get(connection.record.status.replica) is connection:
            del self._open[connection.record.status.replica]
            self._outage_began = self._loop.time()
        if self._quarantine is connection:
            self._quarantine = None

    def cancel(self, call: Call) -> None:
        self._queue = deque(group for group in self._queue if group.call is not call)
        self._suspects = deque(group for group in self._suspects if group.call is not call)
        for connection in self._connections:
            connection.cancel([row_id for row_id, row in connection.rows.items() if row[0].call is call])
        self.pump()

    def close(self, failure: Failure) -> None:
        """Fail every row, now and from now on."""
        if self._refusal is not None and self._refusal.kind == "cancelled":
            return
        self._refusal = failure
        self._open.clear()
        for task in self._tasks:
            task.cancel()
        for connection in self._connections:
            rows = list(connection.rows.values())
            connection.cancel(list(connection.rows))
            for group, index, route in rows:
                self._settle(group, connection, index, route, failure, None, 0.0)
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

    def _send(self, connection: Connection, group: Group) -> None:
        connection.last_turn = self._turn = self._turn + 1
        group.attempts += 1
        group.held = [] if group.attempts <= group.call.retries else None
        connection.add(group, group.call.timeout or self._settings.rollout_timeout)

    def _send_queue(self) -> None:
        queue = self._queue
        heap = [(len(k.rows), k.last_turn, n, k) for n, k in self._open.items() if k is not self._quarantine]
        heapq.heapify(heap)
        parts = 2 * len(heap)
        while queue and heap:
            _, _, replica, connection = heap[0]
            if connection.has_room(len(queue[0].rows), len(queue) // parts):
                self._send(connection, queue.popleft())
                heapq.heapreplace(heap, (len(connection.rows), connection.last_turn, replica, connection))
            else:
                heapq.heappop(heap)

    def _send_suspects(self) -> None:
        """Suspects get one replica to themselves, so that the next death shows which of them kills."""
        connection = self._quarantine = self._quarantine or min(
            self._open.values(), key=lambda k: len(k.rows)
        )
        inside = {row[0] for row in connection.rows.values()}
        while self._suspects:
            company = [self._company_allowed(group) or 0 for group in (*inside, self._suspects[0])]
            if len(inside) >= min(company) or not connection.has_room(len(self._suspects[0].rows)):
                return
            inside.add(self._suspects[0])
            self._send(connection, self._suspects.popleft())
        if not any(map(self._company_allowed, inside)):
            self._quarantine = None

    @staticmethod
    def _company_allowed(group: Group) -> int | None:
        return restart_policy.company_allowed(
            strikes=len(group.strikes), cohort=group.cohort, proven=group.proven
        )

    def _sit_out_outage(self) -> None:
        if not self._queue and not self._suspects:
            return
        statuses = [record.status for record in self._records.values()]
        start_seconds = max((status.start_seconds or 0 for status in statuses), default=0)

        def deadline(group: Group) -> float:
            timeout = group.call.timeout or self._settings.rollout_timeout
            wait = restart_policy.restart_wait_seconds(row_timeout=timeout, start_seconds=start_seconds)
            return max(group.queued_at, self._outage_began) + wait

        now = self._loop.time()
        cause = next((record.death.reason for record in self._records.values() if record.death), "")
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

    def _take(self, connection: Connection, results: list[WireResult]) -> None:
        for row_id, failure, data, seconds in results:
            row = connection.rows.pop(row_id, None)
            if row is not None:
                self._settle(row[0], connection, row[1], row[2], failure, data, seconds)
        self.pump()

    def _settle(
        self,
        group: Group,
        connection: Connection,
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
            connection.record.status.replica,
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

    def _lose(self, connection: Connection, death: Death) -> None:
        """Settle the rows of a replica that has died."""
        self._disconnect(connection)
        self._connections.discard(connection)
        rows, connection.rows = connection.rows, {}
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
            self._accuse(
                [g for g, ids in left.items() if not known or death.culprit in ids], connection, death
            )
        for group, ids in reversed(left.items()):
            verdict = (
                f"This row, or its group, has killed {len(group.strikes)} replicas, and is not retried. "
            )
            failure = Failure("crashed", verdict * group.poison + death.reason)
            for row_id in ids:
                self._settle(group, connection, *rows[row_id][1:], failure, None, 0.0)
        if self._refusal is None:
            task = asyncio.create_task(self._reconnect(connection, list(rows)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self.pump()

    def _accuse(self, suspects: list[Group], connection: Connection, death: Death) -> None:
        strike = (connection.record.status.name, connection.record.generation)
        for group in suspects:
            group.strikes += (strike,)
            group.cohort, group.proven = len(suspects), death.by_row
            group.poison = restart_policy.is_poison(
                strikes=len(group.strikes), cohort=group.cohort, proven=death.by_row
            )
            if len(group.strikes) > 1:
                last_try = group.poison or group.held is None
                for name, generation in group.strikes if last_try else [strike]:
                    self._excuse(name, generation)

    async def _reconnect(self, lost: Connection, row_ids: list[int]) -> None:
        """If the owner still finds the replica well, only our connection to it failed."""
        replica, silence = lost.record.status.replica, self._settings.health_timeout
        while True:
            await asyncio.sleep(_RECONNECT_SECONDS)
            record = self._records[replica]
            if (
                record.status.state != "ready"
                or record.generation != lost.record.generation
                or replica in self._open
            ):
                return
            try:
                await ask(self._cluster, record.actor, silence, "submit", lost.client, [], set(row_ids))
            except ClusterError:
                continue
            if self._records[replica] is record and replica not in self._open:
                self._connect(record)
                self.pump()
