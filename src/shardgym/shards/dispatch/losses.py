"""A connection has ended. Only the replica's owner can say whether it was drained, or even lives on."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.runtime.calls import ask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.messages import PATIENCE, Death, Rows

_RECONNECT_SECONDS = 1.0


class Losses:
    """`settle(connection, death)` is called once for each that was noted, with what is known of it by then."""

    def __init__(
        self,
        cluster: Cluster,
        table: ReplicaTable,
        tasks: Tasks,
        health_timeout: float,
        settle: Callable[[Connection, Death], None],
    ) -> None:
        self._cluster = cluster
        self._table = table
        self._tasks = tasks
        self._health_timeout = health_timeout
        self._settle = settle
        self._in_doubt: dict[Connection, Death] = {}

    def note(self, connection: Connection, death: Death) -> None:
        self._in_doubt[connection] = death
        record = self._table.serving(connection.record)
        may_be_drained = record and (record.status.is_draining or death.reachable)
        if may_be_drained and death.started and not death.deliberate and death.culprit is None:
            self._tasks.call_later(PATIENCE * self._health_timeout, self._decide, connection)
        else:
            self._decide(connection)

    def review(self) -> None:
        """After a change in the table."""
        for connection in [each for each in self._in_doubt if not self._table.serving(each.record)]:
            self._decide(connection)

    def _decide(self, connection: Connection) -> None:
        if (death := self._in_doubt.pop(connection, None)) is not None:
            if self._table.was_drained(connection.record):  # These rows came too late, and never began.
                death = replace(death, started=frozenset(), culprit=None)
            self._settle(connection, death)

    async def reach_again(
        self, lost: Connection, row_ids: set[int], is_replaced: Callable[[], bool]
    ) -> ReplicaRecord | None:
        """If the owner still finds the replica well, only our connection failed. It drops the rows, then."""
        while True:
            await asyncio.sleep(_RECONNECT_SECONDS)
            if (record := self._table.serving(lost.record)) is None or is_replaced():
                return None
            try:
                await ask(
                    self._cluster,
                    record.actor,
                    self._health_timeout,
                    "submit",
                    *lost.address,
                    Rows(),
                    row_ids,
                )
            except ClusterError:
                continue
            if self._table.serving(lost.record) is record:
                return record
