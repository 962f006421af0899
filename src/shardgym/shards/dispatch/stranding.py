"""Bounding the wait of queued groups while no replica of their shard takes rows."""

import asyncio
from collections.abc import Callable, Iterable

from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaTable
from shardgym.shards.control.restart_policy import restart_wait_seconds
from shardgym.shards.dispatch.records import Group, QueueSettings


class Stranding:
    """`give_up(group, failure)` is called for one that has waited long enough."""

    def __init__(
        self,
        settings: QueueSettings,
        table: ReplicaTable,
        tasks: Tasks,
        give_up: Callable[[Group, Failure], None],
    ) -> None:
        self._settings = settings
        self._table = table
        self._tasks = tasks
        self._give_up = give_up
        self._began: float | None = 0.0
        self._failure: Failure | None = None
        self._alarms: dict[Group, asyncio.TimerHandle] = {}

    def begin(self, waiting: Iterable[Group], failure: Failure | None) -> None:
        """`failure` is that of the replicas' hold, or None if no replica is up."""
        self._failure = failure
        if self._began is None:
            self._began = asyncio.get_running_loop().time()
            self.add(waiting)

    def end(self) -> None:
        self._began = None
        while self._alarms:
            self._alarms.popitem()[1].cancel()

    def add(self, groups: Iterable[Group]) -> None:
        if self._began is not None:
            start_seconds = self._table.start_seconds(self._settings.shard)
            for group in groups:
                self._alarms[group] = self._tasks.call_later(
                    self._seconds_left(group, start_seconds), self._ring, group
                )

    def discard(self, group: Group) -> None:
        if alarm := self._alarms.pop(group, None):
            alarm.cancel()

    def _seconds_left(self, group: Group, start_seconds: float) -> float:
        wait = group.rows[0].call.timeout or self._settings.rollout_timeout
        if self._failure is None:
            wait = restart_wait_seconds(row_timeout=wait, start_seconds=start_seconds)
        return max(group.queued_at, self._began or 0) + wait - asyncio.get_running_loop().time()

    def _ring(self, group: Group) -> None:
        shard = self._settings.shard
        if self._seconds_left(group, self._table.start_seconds(shard)) > 1e-3:
            self.add([group])  # A copy of the ShardSet learns only later how long a start takes.
            return
        cause = next((each.death.reason for each in self._table.of(shard).values() if each.death), "")
        message = f"No replica of shard {shard!r} came back while the row waited. {cause}"
        self._give_up(group, self._failure or Failure("crashed", message))
