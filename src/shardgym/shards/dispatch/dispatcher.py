"""The door between callers' threads and the queues on the loop."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardgym.cluster.loop_thread import Wakeup
from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.outcome import Failure, Outcome
from shardgym.runtime.ledger import Call, Ledger, Row, settle
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.dispatch.metrics import Metrics
from shardgym.shards.dispatch.records import Group, QueueSettings, ShardRow
from shardgym.shards.dispatch.shard_queue import ShardQueue
from shardgym.status.notices import Load
from shardgym.status.posting import Reporter

_REPORT_SECONDS = 2.0
# Rows read ahead of what the replicas can hold, so that a freed slot is filled at once.
_MOST_READ_AHEAD = 256
_LEFT = Failure("cancelled", "Its caller no longer wanted it.")


class Dispatcher:
    """`submit`, `cancel` and `count` are for any thread; the rest runs on the loop."""

    def __init__(
        self,
        cluster: Cluster,
        settings: Sequence[QueueSettings],
        table: ReplicaTable,
        excuse: Callable[[str, int], None],
        is_owner: bool,
    ) -> None:
        self.loop_thread = cluster.loop_thread
        self.ledger = Ledger()
        self.table = table
        self.reporter = Reporter(cluster, settings[0].job_id, self.ledger.is_empty)
        self.metrics = Metrics((each.shard for each in settings), table, self.reporter)
        self.closed = False
        self.clock = self.loop_thread.loop.time
        self.shard_count = len(settings)
        self.cluster = cluster
        self._settings = settings
        self._is_owner = is_owner
        self._queues = {
            each.shard: ShardQueue(cluster, each, table, self.ledger, excuse) for each in settings
        }
        self._tasks = Tasks(self._start_over)
        self._inbox: deque[Group] = deque()
        self._wake = Wakeup(self.loop_thread, self._tasks.guarded(self._drain))
        self._reporting = Tasks(lambda failure: None)  # It carries no rows.
        self._report_due = False
        self.loop_thread.post(self._tasks.call, self._attach)

    @property
    def window(self) -> int:
        """How many rows one caller may have under way."""
        capacity = sum(len(self.table.of(each.shard)) * each.max_in_flight for each in self._settings)
        return capacity + min(capacity, _MOST_READ_AHEAD)

    def _attach(self) -> None:
        self.reporter.load_sources.append(self._loads)
        self.reporter.start()
        self.table.listeners.append(self._tasks.guarded(self._follow))
        for record in self.table.records.values():
            self._follow(record)

    def _follow(self, record: ReplicaRecord) -> None:
        if record.status.state == "stopped" and all(
            self.table.all_are(shard, "stopped") for shard in self._queues
        ):
            self.closed = True
            self.reporter.close(with_last_report=False)
        self._queues[record.status.shard].follow(record)
        self._plan_report()

    def submit(self, group: Group) -> None:
        self._inbox.append(group)
        self._wake()

    def _drain(self) -> None:
        by_shard: defaultdict[str, list[Group]] = defaultdict(list)
        for _ in range(len(self._inbox)):
            group = self._inbox.popleft()
            if not (first := group.rows[0]).call.cancelled:
                by_shard[first.shard].append(group)
        for shard, groups in by_shard.items():
            self._queues[shard].enqueue(groups)
        self.metrics.catch_up()
        self._plan_report()

    def cancel(self, call: Call) -> None:
        """End the work on the call's open rows, and count them. They are delivered if it has a `refusal`."""
        self.loop_thread.post(self._tasks.call, self._cancel, call)

    def _cancel(self, call: Call) -> None:
        by_shard: defaultdict[str, list[ShardRow]] = defaultdict(list)
        failure = call.refusal or _LEFT
        # One with no route is being failed by its caller's thread.
        rows = [row for row in list(call.open_rows.values()) if isinstance(row, ShardRow)]
        for row in rows:
            if getattr(row, "group", None):
                by_shard[row.shard].append(row)
            else:
                row.failure = failure
        if call.refusal is None:
            call.open_rows.clear()
        for shard, theirs in by_shard.items():
            self._queues[shard].cancel(theirs, failure)
        if call.refusal is None:
            self.count(rows)
        else:
            self.count([row for row in rows if row.failure is failure])
            settle(rows)

    def count(self, outcomes: Sequence[Outcome] | Sequence[Row]) -> None:
        self.metrics.count(outcomes)
        self.reporter.counted()
        if not self._report_due:
            self.loop_thread.post(self._plan_report)

    def _start_over(self, failure: Failure) -> None:
        for queue in self._queues.values():
            queue.start_over(failure)

    def close(self, reason: str) -> None:
        self.closed = True
        for queue in self._queues.values():
            queue.close(Failure("cancelled", reason))
        self.reporter.close(with_last_report=True)

    def statuses(self) -> list[ReplicaStatus]:
        loads = {shard: queue.loads() for shard, queue in self._queues.items()}
        statuses = []
        for name, record in self.table.records.items():
            status = record.status
            client, own = loads[status.shard].get(status.replica, ("", 0))
            others = sum(count for other, count in self.table.loads.get(name, {}).items() if other != client)
            statuses.append(replace(status, in_flight=own + others if status.state == "ready" else 0))
        return statuses

    def depths(self) -> dict[str, int]:
        return {shard: queue.depth() for shard, queue in self._queues.items()}

    def backlog(self, shard: str) -> tuple[int, float]:
        """The rows that have not been sent, and the seconds for which the oldest has waited."""
        return self._queues[shard].depth(), self._queues[shard].longest_wait()

    def _loads(self) -> dict[str, Load]:
        return {
            shard: Load(
                sent={str(replica): rows for replica, (_, rows) in queue.loads().items() if rows},
                queued=queue.depth(),
                longest_wait=queue.longest_wait(),
            )
            for shard, queue in self._queues.items()
        }

    def _plan_report(self) -> None:
        """Have Ray's metrics brought up to date soon."""
        if not self._report_due:
            self._report_due = True
            self._reporting.spawn(self.report(_REPORT_SECONDS))

    async def report(self, delay_seconds: float = 0) -> None:
        await asyncio.sleep(delay_seconds)
        self._report_due = False
        statuses = self.statuses() if self._is_owner else []
        depths = self.depths()
        if any(status.in_flight for status in statuses) or any(depths.values()):
            self._plan_report()
        with contextlib.suppress(ClusterError):
            await self.cluster.record(self.metrics.since_last_report(statuses, depths))
