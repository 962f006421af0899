"""One shard's queue: it gives each group to the least-loaded replica, and takes back those of one that dies."""

import asyncio
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.outcome import Failure
from shardgym.runtime.calls import ask
from shardgym.runtime.ledger import Ledger, fail, settle
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.control.restart_policy import restart_wait_seconds
from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.crash_blame import Caught, Generation, judge
from shardgym.shards.dispatch.records import Group, QueueSettings, ShardRow
from shardgym.shards.messages import CLOSE_SECONDS, Death, Results, Rows

# A dying replica says which rows had begun once its processes are gone. We wait this long for that.
_LAST_WORDS_SECONDS = CLOSE_SECONDS + 1
_RECONNECT_SECONDS = 1.0


class ShardQueue:
    """Used on the loop only. Each event ends in `_pump`, and if it raises, in `start_over`."""

    def __init__(
        self,
        cluster: Cluster,
        settings: QueueSettings,
        table: ReplicaTable,
        ledger: Ledger,
        excuse: Callable[[str, int], None],
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._shard = settings.shard
        self._table = table
        self._ledger = ledger
        self._excuse = excuse
        self._clock = cluster.loop_thread.loop.time
        self._tasks = Tasks(self.start_over)
        self._open: dict[int, Connection] = {}
        self._connections: set[Connection] = set()
        # Ordered sets, so that a group that is cancelled leaves in one step.
        self._queue: OrderedDict[Group, None] = OrderedDict()
        self._suspects: OrderedDict[Group, None] = OrderedDict()
        self._quarantine: Connection | None = None
        self._settled: list[ShardRow] = []
        self._turn = 0
        self._outage_began = 0.0
        self._alarms: dict[Group, asyncio.TimerHandle] = {}
        self._refusal: Failure | None = None

    def loads(self) -> dict[int, tuple[str, int]]:
        """For each connected replica, our client id there and our rows in flight."""
        return {replica: (each.client, len(each.rows)) for replica, each in self._open.items()}

    def enqueue(self, groups: list[Group]) -> None:
        now = self._clock()
        for group in groups:
            group.queued_at = now
            self._queue[group] = None
        self._set_alarms(groups)
        self._pump()

    def follow(self, record: ReplicaRecord) -> None:
        """Take note of a change in the replica table."""
        status = record.status
        if self._table.all_are(self._shard, "stopped"):
            self.close(Failure("cancelled", "The shards were shut down."))
            return
        connection = self._open.get(status.replica)
        if connection and (status.state != "ready" or connection.record.generation != record.generation):
            self._disconnect(connection)
            death = record.death or Death("The replica was restarted.", reachable=False)
            seconds = _LAST_WORDS_SECONDS if death.reachable and connection.rows else 0
            self._tasks.call_later(seconds, connection.die, death)
        self._connect(record)
        if status.state == "failed" and self._table.all_are(self._shard, "failed", "stopped"):
            self._refusal = Failure("crashed", f"Shard {self._shard!r} has no replica left. {status.detail}")
        self._pump()

    def cancel(self, rows: list[ShardRow]) -> None:
        for row in rows:
            if (group := row.group) is not None:
                self._withdraw(group)
                if group.connection is not None:
                    group.connection.cancel([row.id])
                row.group = None
        self._pump()

    def close(self, failure: Failure) -> None:
        """Fail every row, now and from now on."""
        if self._refusal is not None and self._refusal.kind == "cancelled":
            return
        self._refusal = failure
        self._open.clear()
        self._tasks.cancel()
        for connection in self._connections:
            rows = list(connection.rows.values())
            connection.cancel(list(connection.rows))
            self._fail(rows, failure)
        self._pump()

    def start_over(self, failure: Failure) -> None:
        """After a failure of our own code, nothing here can be trusted. Fail every row, and forget them all."""
        fail([row for row in self._ledger.open_rows() if row.shard == self._shard], failure)
        for group in (*self._queue, *self._suspects):
            self._withdraw(group)
        self._settled, self._quarantine = [], None
        self._open.clear()
        while self._connections:
            connection = self._connections.pop()
            connection.cancel(list(connection.rows))
        for record in self._table.of(self._shard).values():
            self._connect(record)

    def _connect(self, record: ReplicaRecord) -> None:
        if record.status.state != "ready" or record.status.replica in self._open or self._refusal is not None:
            return
        take, lose = self._tasks.guarded(self._take), self._tasks.guarded(self._lose)
        connection = self._open[record.status.replica] = Connection(
            self._cluster, record, self._settings, take, lose
        )
        self._connections.add(connection)
        while self._alarms:
            self._alarms.popitem()[1].cancel()

    def _disconnect(self, connection: Connection) -> None:
        if self._open.get(connection.replica) is connection:
            del self._open[connection.replica]
            self._outage_began = self._clock()
            if not self._open:
                self._set_alarms([*self._suspects, *self._queue])
        if self._quarantine is connection:
            self._quarantine = None

    def _pump(self) -> None:
        """Send what can be sent, and deliver what has settled."""
        if self._refusal is not None:
            self._fail_waiting([*self._suspects, *self._queue], self._refusal)
        elif self._open:
            if self._suspects or self._quarantine is not None:
                self._send_suspects()
            if self._queue:
                self._send_queue()
        settled, self._settled = self._settled, []
        for row in settled:
            row.group = None
        settle(settled)

    def _send(self, connection: Connection, group: Group) -> None:
        connection.last_turn = self._turn = self._turn + 1
        group.attempts += 1
        group.awaited = len(group.rows) if group.attempts <= group.retries else None
        connection.add(group)

    def _send_queue(self) -> None:
        queue = self._queue
        heap = [(len(c.rows), c.last_turn, n, c) for n, c in self._open.items() if c is not self._quarantine]
        heapq.heapify(heap)
        parts = 2 * len(heap)
        while queue and heap:
            _, _, replica, connection = heap[0]
            if connection.has_room(len((group := next(iter(queue))).rows), len(queue) // parts):
                del queue[group]
                self._send(connection, group)
                if len(heap) > 1:
                    heapq.heapreplace(heap, (len(connection.rows), connection.last_turn, replica, connection))
            else:
                heapq.heappop(heap)

    def _send_suspects(self) -> None:
        """Suspects get one replica to themselves, so that the next death shows which of them kills."""
        connection = self._quarantine = self._quarantine or min(
            self._open.values(), key=lambda c: len(c.rows)
        )
        inside = {row.group for row in connection.rows.values() if row.group}
        while self._suspects:
            group = next(iter(self._suspects))
            company = min(each.blame.company_allowed or 0 for each in (*inside, group))
            if len(inside) >= company or not connection.has_room(len(group.rows)):
                return
            inside.add(group)
            del self._suspects[group]
            self._send(connection, group)
        if not any(group.blame.company_allowed for group in inside):
            self._quarantine = None

    def _set_alarms(self, groups: Iterable[Group]) -> None:
        """While no replica is up, each group waits for a bounded time."""
        if not self._open and self._refusal is None:
            start_seconds = self._table.start_seconds(self._shard)
            for group in groups:
                seconds = self._seconds_left(group, start_seconds)
                self._alarms[group] = self._tasks.call_later(seconds, self._ring, group)

    def _seconds_left(self, group: Group, start_seconds: float) -> float:
        timeout = group.rows[0].call.timeout or self._settings.rollout_timeout
        wait = restart_wait_seconds(row_timeout=timeout, start_seconds=start_seconds)
        return max(group.queued_at, self._outage_began) + wait - self._clock()

    def _ring(self, group: Group) -> None:
        if self._seconds_left(group, self._table.start_seconds(self._shard)) > 1e-3:
            self._set_alarms([group])  # A copy of the ShardSet learns only later how long a start takes.
            return
        cause = next((each.death.reason for each in self._table.of(self._shard).values() if each.death), "")
        message = f"No replica of shard {self._shard!r} came back while the row waited. {cause}"
        self._fail_waiting([group], Failure("crashed", message))
        self._pump()

    def _withdraw(self, group: Group) -> None:
        self._queue.pop(group, None)
        self._suspects.pop(group, None)
        if alarm := self._alarms.pop(group, None):
            alarm.cancel()

    def _fail_waiting(self, groups: list[Group], failure: Failure) -> None:
        for group in groups:
            self._withdraw(group)
            for row in group.rows:
                row.failure, row.result, row.seconds = failure, None, 0.0
                row.replica, row.attempts = None, group.attempts
            self._settled += group.rows

    def _take(self, connection: Connection, results: Results) -> None:
        take = connection.rows.pop
        for row_id, failure, payload, seconds in zip(*results, strict=True):
            if (row := take(row_id, None)) is not None:
                row.failure, row.result, row.seconds = failure, payload, seconds
                self._finish(row)
        self._pump()

    def _fail(self, rows: Iterable[ShardRow], failure: Failure) -> None:
        for row in rows:
            row.failure, row.result, row.seconds = failure, None, 0.0
            self._finish(row)

    def _finish(self, row: ShardRow) -> None:
        """The row has its result. Its group may yet be run again."""
        group = row.group
        if group is None or group.awaited is None:
            self._settled.append(row)
            return
        group.awaited -= 1
        if group.awaited:
            return
        crashed = any(each.failure and each.failure.kind == "crashed" for each in group.rows)
        if crashed and not group.blame.is_poison and self._refusal is None:
            self._requeue(group)
        else:
            self._settled += group.rows

    def _requeue(self, group: Group) -> None:
        group.queued_at = self._clock()
        if group.blame.company_allowed:
            self._suspects[group] = None
        else:
            self._queue[group] = None
            self._queue.move_to_end(group, last=False)
        self._set_alarms([group])

    def _lose(self, connection: Connection, death: Death) -> None:
        """Settle the rows of a replica that has died."""
        self._disconnect(connection)
        self._connections.discard(connection)
        rows, connection.rows = connection.rows, {}
        left: dict[Group, list[int]] = {}
        for row_id, row in rows.items():
            if row.group is not None:
                left.setdefault(row.group, []).append(row_id)
        caught = [
            Caught(frozenset(ids), len(g.rows), g.blame, g.awaited is not None) for g, ids in left.items()
        ]
        generation = Generation(connection.record.status.name, connection.record.generation)
        # From the last to the first, as each goes to the front of the queue.
        for group, verdict in reversed(list(zip(left, judge(death, generation, caught), strict=True))):
            group.blame = verdict.blame
            for excused in verdict.excused:
                self._excuse(*excused)
            if verdict.begun:
                self._fail([rows[row_id] for row_id in left[group]], group.blame.failure(death))
            else:
                group.attempts -= 1
                self._requeue(group)
        if self._refusal is None:
            self._tasks.spawn(self._reconnect(connection, set(rows)))
        self._pump()

    async def _reconnect(self, lost: Connection, row_ids: set[int]) -> None:
        """If the owner still finds the replica well, only our connection to it failed."""
        records, silence = self._table.of(self._shard), self._settings.health_timeout
        while True:
            await asyncio.sleep(_RECONNECT_SECONDS)
            record = records[lost.replica]
            same = (record.status.state, record.generation) == ("ready", lost.record.generation)
            if not same or lost.replica in self._open:
                return
            try:
                await ask(self._cluster, record.actor, silence, "submit", lost.client, Rows(), row_ids)
            except ClusterError:
                continue
            if records[lost.replica] is record:
                self._connect(record)
                self._pump()
