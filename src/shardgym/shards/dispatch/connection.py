"""The traffic between one dispatcher and one generation of one replica.

One call at a time waits for results, and takes along the rows that are ready to go. Rows that come meanwhile,
or are large, go by a second call. Whatever gathers while a call is under way makes up the next, so batches
grow with the load, and a lone row never waits for company.
"""

import asyncio
import uuid
from collections.abc import Callable

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.runtime.calls import BEATS, ask
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.dispatch.records import Group
from shardgym.shards.messages import Death, WireResult, WireRow, death_of_actor

# A replica that runs rows in turn is given about this much work ahead. The rest stays free to go elsewhere.
_LEAD_SECONDS = 0.02
# While there is plenty for all, it gets this much, so that the call for each batch costs little.
_LONG_LEAD_SECONDS = 0.3
# Rows slower than this gain nothing from a second row that waits behind them.
_SLOW_ROW_SECONDS = 0.25
# More than this could take so long to send that it would look like the replica's silence.
_MOST_CARRIED_BYTES = 100_000


class Connection:
    def __init__(
        self,
        cluster: Cluster,
        record: ReplicaRecord,
        most_rows: int,
        silence_seconds: float,
        on_results: Callable[["Connection", list[WireResult]], None],
        on_death: Callable[["Connection", Death], None],
    ) -> None:
        self.record = record
        self.client = uuid.uuid4().hex
        # By row id: the row's group, index and route.
        self.rows: dict[int, tuple[Group, int, str]] = {}
        self.last_turn = 0
        self._limit = self._long_limit = 1 if record.serial else most_rows
        self._cluster = cluster
        self._most_rows = most_rows
        self._silence_seconds = silence_seconds
        self._on_results = on_results
        self._on_death = on_death
        self._next_id = 0
        self._unsent: list[WireRow] = []
        self._cancelled: set[int] = set()
        self._row_seconds = 0.0
        self._sender: asyncio.Task[None] | None = None
        self._collector: asyncio.Task[None] | None = None
        self._closed = False

    def has_room(self, count: int, share: int = 0) -> bool:
        """`share` rows can be spared from the queue. A group above the limit goes whole, to an idle replica."""
        load = len(self.rows)
        wanted = load < self._limit or (load < self._long_limit and load < share)
        return not load or (wanted and load + count <= self._most_rows)

    def add(self, group: Group, timeout: float) -> None:
        key = (self.client, self._next_id) if len(group.rows) > 1 else None
        for index, route, data in group.rows:
            row_id = self._next_id = self._next_id + 1
            self.rows[row_id] = (group, index, route)
            self._unsent.append((row_id, key, route, timeout, data))
        if self._collector is None:
            self._collector = asyncio.create_task(self._collect())
        if self._sender is None:
            self._sender = asyncio.create_task(self._send())

    def cancel(self, row_ids: list[int]) -> None:
        for row_id in row_ids:
            del self.rows[row_id]
        self._unsent = [row for row in self._unsent if row[0] in self.rows]
        self._call_off(row_ids)

    def _call_off(self, row_ids: list[int]) -> None:
        self._cancelled.update(row_ids)
        if row_ids and self._sender is None:
            self._sender = asyncio.create_task(self._send())

    def die(self, death: Death) -> None:
        """Stop all traffic, and have the rows that are left settled. Only the first call counts."""
        if self._closed:
            return
        self._closed = True
        for task in (self._sender, self._collector):
            if task is not None and task is not asyncio.current_task():
                task.cancel()
        if death.started is None:  # The replica cannot tell us, so whatever was sent may have begun.
            started = frozenset(self.rows.keys() - {row[0] for row in self._unsent})
            death = Death(death.reason, reachable=death.reachable, started=started)
        self._on_death(self, death)

    async def _send(self) -> None:
        try:
            while self._unsent or self._cancelled:
                batch, self._unsent, self._cancelled = (self._unsent, self._cancelled), [], set()
                # No deadline of its own: a large batch takes long, and the collector notices silence.
                await self._cluster.call(self.record.actor, "submit", self.client, *batch)
        except ClusterError as error:
            self.die(death_of_actor(error, self.record.status.node_id))
        finally:
            self._sender = None

    async def _collect(self) -> None:
        silence = self._silence_seconds
        try:
            while self.rows and not self._closed:
                carried: list[WireRow] = []
                if sum(len(row[4]) for row in self._unsent) <= _MOST_CARRIED_BYTES:
                    carried, self._unsent = self._unsent, []
                results, death = await ask(
                    self._cluster,
                    self.record.actor,
                    silence,
                    "collect",
                    self.client,
                    silence / BEATS,
                    carried,
                )
                # Their cancellation may have overtaken them.
                self._call_off([row[0] for row in carried if row[0] not in self.rows])
                if results:
                    self._adapt(results)
                    self._on_results(self, results)
                if death is not None:
                    self.die(death)
                    await ask(self._cluster, self.record.actor, silence, "leave", self.client)
        except ClusterError as error:
            self.die(death_of_actor(error, self.record.status.node_id))
        finally:
            self._collector = None

    def _adapt(self, results: list[WireResult]) -> None:
        if self.record.serial:
            mean = sum(result[3] for result in results) / len(results)
            self._row_seconds = (self._row_seconds + mean) / 2 if self._row_seconds else mean
            self._limit = min(self._rows_for(_LEAD_SECONDS), 4 * self._limit)
            self._long_limit = min(self._rows_for(_LONG_LEAD_SECONDS), 4 * self._long_limit)

    def _rows_for(self, seconds: float) -> int:
        if self._row_seconds > _SLOW_ROW_SECONDS:
            return 1
        return min(2 + int(seconds / max(self._row_seconds, 1e-6)), self._most_rows)
