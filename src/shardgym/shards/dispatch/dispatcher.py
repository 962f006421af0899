"""The door between callers' threads and the queues on the loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.outcome import Failure
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.dispatch.metrics import Metrics
from shardgym.shards.dispatch.records import Call, Group
from shardgym.shards.dispatch.shard_queue import QueueSettings, ShardQueue

_REPORT_SECONDS = 2.0
# Rows read ahead of what the replicas can hold, so that a freed slot is filled at once.
_MOST_READ_AHEAD = 256


class Dispatcher:
    """`submit`, `cancel` and `note_activity` are for any thread; the rest runs on the loop."""

    def __init__(self, cluster: Cluster, settings: Sequence[QueueSettings], table: ReplicaTable) -> None:
        self.loop_thread = cluster.loop_thread
        self.metrics = Metrics(queue.shard for queue in settings)
        self.closed = False
        capacity = sum(queue.replicas * queue.max_in_flight for queue in settings)
        self.window = capacity + min(capacity, _MOST_READ_AHEAD)
        self.shard_count = len(settings)
        self._cluster = cluster
        self._settings = settings
        self._queues: dict[str, ShardQueue] = {}
        self.table = table
        self._is_owner = False
        self._inbox: deque[Group] = deque()
        self._drain_due = False
        self._report_due = False
        self._reporter: asyncio.Task[None] | None = None

    def attach(self, excuse: Callable[[str, int], None], is_owner: bool) -> None:
        """Must run on the loop before anything that is submitted does."""
        self._is_owner = is_owner
        self._queues = {queue.shard: ShardQueue(self._cluster, queue, excuse) for queue in self._settings}
        self.table.listeners.append(self._follow)
        for record in self.table.records.values():
            self._follow(record)

    def _follow(self, record: ReplicaRecord) -> None:
        self.closed = self.closed or record.status.state == "stopped"
        self._queues[record.status.shard].follow(record)
        self.note_activity()

    def submit(self, group: Group) -> None:
        self._inbox.append(group)
        if not self._drain_due:
            self._drain_due = True
            self.loop_thread.post(self._drain)

    def _drain(self) -> None:
        self._drain_due = False
        shards = set()
        for _ in range(len(self._inbox)):
            group = self._inbox.popleft()
            if not group.call.cancelled:
                self._queues[group.shard].enqueue(group)
                shards.add(group.shard)
        for shard in shards:
            self._queues[shard].pump()
        self.note_activity()

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        self.loop_thread.post(self._cancel, call)

    def _cancel(self, call: Call) -> None:
        for queue in self._queues.values():
            queue.cancel(call)

    def close(self, reason: str) -> None:
        self.closed = True
        for queue in self._queues.values():
            queue.close(Failure("cancelled", reason))

    def statuses(self) -> list[ReplicaStatus]:
        loads = {shard: queue.loads() for shard, queue in self._queues.items()}
        statuses = []
        for name, record in self.table.records.items():
            status = record.status
            client, own = loads[status.shard].get(status.replica, ("", 0))
            others = sum(count for other, count in self.table.loads.get(name, {}).items() if other != client)
            statuses.append(replace(status, in_flight=own + others if status.state == "ready" else 0))
        return statuses

    def note_activity(self) -> None:
        """Have Ray's metrics brought up to date soon."""
        if not self._report_due:
            self._report_due = True
            self.loop_thread.post(self._plan_report)

    def _plan_report(self) -> None:
        self._reporter = asyncio.create_task(self.report(_REPORT_SECONDS))

    async def report(self, delay_seconds: float = 0) -> None:
        await asyncio.sleep(delay_seconds)
        self._report_due = False
        statuses = self.statuses() if self._is_owner else []
        if any(status.in_flight for status in statuses):
            self.note_activity()
        with contextlib.suppress(ClusterError):
            await self._cluster.record(self.metrics.since_last_report(statuses))
