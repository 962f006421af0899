"""The door between callers' threads and the lanes on the loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardgym.cluster.seam import Cluster, ClusterError
from shardgym.outcome import Failure
from shardgym.shards.lane import Lane, LaneSettings
from shardgym.shards.metrics import Metrics
from shardgym.shards.roster import Entry, ReplicaStatus, Roster
from shardgym.shards.work import Call, Group

_REPORT_SECONDS = 2.0
# Rows read ahead of what the replicas can hold, so that a freed slot is filled at once.
_MOST_READ_AHEAD = 256


class Dispatcher:
    """`submit`, `cancel` and `note_activity` are for any thread; the rest runs on the loop."""

    def __init__(self, cluster: Cluster, settings: Sequence[LaneSettings], roster: Roster) -> None:
        self.portal = cluster.portal
        self.metrics = Metrics(lane.shard for lane in settings)
        self.closed = False
        capacity = sum(lane.replicas * lane.max_in_flight for lane in settings)
        self.window = capacity + min(capacity, _MOST_READ_AHEAD)
        self.shard_count = len(settings)
        self._cluster = cluster
        self._settings = settings
        self._lanes: dict[str, Lane] = {}
        self.roster = roster
        self._is_owner = False
        self._inbox: deque[Group] = deque()
        self._drain_due = False
        self._report_due = False
        self._reporter: asyncio.Task[None] | None = None

    def attach(self, excuse: Callable[[str, int], None], is_owner: bool) -> None:
        """Must run on the loop before anything that is submitted does."""
        self._is_owner = is_owner
        self._lanes = {lane.shard: Lane(self._cluster, lane, excuse) for lane in self._settings}
        self.roster.listeners.append(self._follow)
        for entry in self.roster.entries.values():
            self._follow(entry)

    def _follow(self, entry: Entry) -> None:
        self.closed = self.closed or entry.status.state == "stopped"
        self._lanes[entry.status.shard].follow(entry)
        self.note_activity()

    def submit(self, group: Group) -> None:
        self._inbox.append(group)
        if not self._drain_due:
            self._drain_due = True
            self.portal.post(self._drain)

    def _drain(self) -> None:
        self._drain_due = False
        shards = set()
        for _ in range(len(self._inbox)):
            group = self._inbox.popleft()
            if not group.call.cancelled:
                self._lanes[group.shard].enqueue(group)
                shards.add(group.shard)
        for shard in shards:
            self._lanes[shard].pump()
        self.note_activity()

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        self.portal.post(self._cancel, call)

    def _cancel(self, call: Call) -> None:
        for lane in self._lanes.values():
            lane.cancel(call)

    def close(self, reason: str) -> None:
        self.closed = True
        for lane in self._lanes.values():
            lane.close(Failure("cancelled", reason))

    def statuses(self) -> list[ReplicaStatus]:
        loads = {shard: lane.loads() for shard, lane in self._lanes.items()}
        statuses = []
        for name, entry in self.roster.entries.items():
            status = entry.status
            client, own = loads[status.shard].get(status.replica, ("", 0))
            others = sum(count for other, count in self.roster.loads.get(name, {}).items() if other != client)
            statuses.append(replace(status, in_flight=own + others if status.state == "ready" else 0))
        return statuses

    def note_activity(self) -> None:
        """Have Ray's metrics brought up to date soon."""
        if not self._report_due:
            self._report_due = True
            self.portal.post(self._plan_report)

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
