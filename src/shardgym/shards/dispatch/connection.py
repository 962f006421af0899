"""The traffic between one dispatcher and one generation of one replica.

One call at a time waits for results, and takes along the rows that are ready to go. Rows that come meanwhile,
or are large, go by a second call. Whatever gathers while a call is under way makes up the next, so batches
grow with the load, and a lone row never waits for company.
"""

import asyncio
import itertools
import math
import uuid
from collections.abc import Callable, Collection, Iterable

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.cluster.silence import BEATS
from shardgym.outcome import Failure
from shardgym.runtime.calls import MOST_BATCH_BYTES, ask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.dispatch.records import Group, QueueSettings, ShardRow
from shardgym.shards.messages import Death, Hold, News, Results, Rows, death_of_actor
from shardgym.shipping import out_of_band, total_bytes

# A replica that runs rows in turn is given about this much work ahead. The rest stays free to go elsewhere.
_LEAD_SECONDS = 0.02
# While there is plenty for all, it gets this much, so that the call for each batch costs little.
_LONG_LEAD_SECONDS = 0.3
# Rows slower than this gain nothing from a second row that waits behind them.
_SLOW_ROW_SECONDS = 0.25
# Larger rows go by a call of their own, so that results do not wait for them.
_MOST_CARRIED_BYTES = 100_000
# While results are left in the replica, we look this often whether their reader has caught up.
_BEHIND_SECONDS = 0.1


class Connection:
    def __init__(
        self,
        cluster: Cluster,
        record: ReplicaRecord,
        settings: QueueSettings,
        on_news: Callable[["Connection", News], None],
        on_death: Callable[["Connection", Death], None],
        is_room_wanted: Callable[[], bool],
    ) -> None:
        self.record = record
        self.client = uuid.uuid4().hex
        self.address = (record.generation, self.client)
        self.replica = record.status.replica
        self.rows: dict[int, ShardRow] = {}  # By id.
        self.last_turn = 0
        self.hold: Hold | None = None
        self.cut_off = False
        self.rival: float | None = None
        self.wanted = True  # If not, nobody waits for its hold to end.
        self._limit = self._long_limit = 1 if record.serial else settings.max_in_flight
        self._cluster = cluster
        self._settings = settings
        self._most_rows = settings.max_in_flight
        self._on_news = on_news
        self._on_death = on_death
        self._is_room_wanted = is_room_wanted
        self._tasks = Tasks(self._break)
        self._last_id = 0
        self._unsent: dict[int, ShardRow] = {}
        self._cancelled: set[int] = set()
        self._row_seconds = 0.0
        self._received_bytes = 0
        self._lowest = math.inf  # No row here has a lower priority.
        self._sender: asyncio.Task[None] | None = None
        self._collector: asyncio.Task[None] | None = None
        self._closed = False

    def has_room(self, count: int, share: int = 0) -> bool:
        """`share` rows can be spared from the queue. A group above the limit goes whole, to an idle replica."""
        load = len(self.rows)
        wanted = load < self._limit or (load < self._long_limit and load < share)
        return not load or (wanted and load + count <= self._most_rows)

    def rows_ahead(self, priority: float) -> int | None:
        """How many of our rows here come before one of this priority. None unless it would overtake some."""
        others_wait = self.rival is not None and self.rival < priority
        ours_wait = self.rival is not None or (self.record.serial and len(self.rows) > 1)
        if self._lowest >= priority or not ours_wait:
            return len(self.rows) if others_wait else None
        priorities = [row.call.priority for row in self.rows.values()]
        self._lowest = min(priorities, default=math.inf)
        return (
            sum([each >= priority for each in priorities]) if others_wait or self._lowest < priority else None
        )

    def has_room_ahead(self, count: int, ahead: int) -> bool:
        """For rows that overtake. Twice the limit leaves one waiting for each slot that comes free."""
        return not ahead or (ahead < 2 * self._limit and ahead + count <= 2 * self._most_rows)

    def add(self, group: Group) -> None:
        group.connection = self
        if group.priority < self._lowest or not self.rows:
            self._lowest = group.priority
        for row in group.rows:
            row.id = row_id = self._last_id = self._last_id + 1
            row.replica, row.attempts, row.queued_seconds = self.replica, group.attempts, group.waited
            self.rows[row_id] = self._unsent[row_id] = row
        if self._collector is None:
            self._collector = self._tasks.spawn(self._collect())
        elif self._sender is None:
            self._sender = self._tasks.spawn(self._send())

    def cancel(self, row_ids: Iterable[int]) -> None:
        """Forget these rows, and have the replica drop those that it has."""
        held = [row_id for row_id in row_ids if self.rows.pop(row_id, None) is not None]
        self._call_off([row_id for row_id in held if self._unsent.pop(row_id, None) is None])

    def _call_off(self, row_ids: list[int]) -> None:
        self._cancelled.update(row_ids)
        if row_ids and self._sender is None:
            self._sender = self._tasks.spawn(self._send())

    def die(self, death: Death) -> None:
        """Stop all traffic, and have the rows that are left settled. Only the first call counts."""
        if self._closed:
            return
        self._closed = True
        for task in (self._sender, self._collector):
            if task is not None and task is not asyncio.current_task():
                task.cancel()
        if death.started is None:  # The replica cannot tell us, so whatever was sent may have begun.
            started = frozenset(self.rows.keys() - self._unsent.keys())
            death = Death(death.reason, reachable=death.reachable, started=started, by_host=death.by_host)
        self._on_death(self, death)

    def condemn(self, reason: str) -> None:
        """Have this generation ended. Its death comes back as any other does."""

        async def tell() -> None:
            try:
                silence = self._settings.health_timeout
                await ask(
                    self._cluster, self.record.actor, silence, "condemn", self.record.generation, reason
                )
            except ClusterError as error:
                self.die(death_of_actor(error, self.record.status.place))

        self._tasks.spawn(tell())

    def _break(self, failure: Failure) -> None:
        """Rows that were not sent fail too: a fault that comes with each try would send them round for ever."""
        self.die(Death(failure.message, deliberate=True, started=frozenset(self.rows)))

    def give_back_unsent(self) -> list[Group]:
        """The groups of which no row has been sent."""
        groups = [group for group in dict.fromkeys(row.group for row in self._unsent.values()) if group]
        for row_id in self._unsent:
            del self.rows[row_id]
        self._unsent = {}
        return groups

    def _unsent_bytes(self) -> int:
        return sum([len(row.payload) for row in self._unsent.values()])

    def _take_batch(self) -> Rows:
        """Whole groups, up to the most that one call carries. Repeats of a row share its bytes."""
        rows: list[ShardRow] = []
        size = 0
        for _, run in itertools.groupby(self._unsent.values(), lambda row: row.group):
            group = list(run)
            size += sum({id(row.payload): len(row.payload) for row in group}.values())
            if rows and size > MOST_BATCH_BYTES:
                break
            rows += group
        for row in rows:
            del self._unsent[row.id]
        batch = self._batch_of(rows)
        return batch._replace(payloads=out_of_band(batch.payloads))

    def _take_unsent(self) -> Rows:
        rows, self._unsent = self._unsent.values(), {}
        return self._batch_of(rows)

    def _batch_of(self, rows: Collection[ShardRow]) -> Rows:
        priorities = [row.call.priority for row in rows]
        return Rows(
            ids=[row.id for row in rows],
            groups=[
                (self.client, g.rows[0].id, len(g.rows)) if (g := row.group) and len(g.rows) > 1 else None
                for row in rows
            ],
            routes=[row.route for row in rows],
            timeouts=[row.call.timeout or self._settings.rollout_timeout for row in rows],
            payloads=[row.payload for row in rows],
            priorities=priorities if any(priorities) else (),
            keys=[row.call.key + row.index for row in rows],
        )

    async def _send(self) -> None:
        try:
            while self._unsent or self._cancelled:
                cancelled, self._cancelled = self._cancelled, set()
                rows = (
                    self._take_unsent() if self._unsent_bytes() <= _MOST_CARRIED_BYTES else self._take_batch()
                )
                silence = self._settings.health_timeout
                await ask(self._cluster, self.record.actor, silence, "submit", *self.address, rows, cancelled)
        except ClusterError as error:
            self.die(death_of_actor(error, self.record.status.place))
        finally:
            self._sender = None

    async def _collect(self) -> None:
        silence = self._settings.health_timeout
        try:
            while (self.rows or (self.hold and self.wanted)) and not self._closed:
                small = self._unsent_bytes() <= _MOST_CARRIED_BYTES
                carried = self._take_unsent() if small else Rows()
                if not small and self._sender is None:
                    self._sender = self._tasks.spawn(self._send())
                unwanted = self._unwanted()
                wait = min(silence / BEATS, _BEHIND_SECONDS) if unwanted else silence / BEATS
                question = ("collect", *self.address, wait, self.hold, unwanted, carried)
                news: News = await ask(self._cluster, self.record.actor, silence, *question)
                # Their cancellation may have overtaken them.
                self._call_off([row_id for row_id in carried.ids if row_id not in self.rows])
                if news.results.ids:
                    self._adapt(news.results)
                self.rival = news.rival
                self._on_news(self, news)
                if news.death is not None:
                    self.die(news.death)
                    await ask(self._cluster, self.record.actor, silence, "leave", *self.address)
        except ClusterError as error:
            self.die(death_of_actor(error, self.record.status.place))
        finally:
            self._collector = None

    def _unwanted(self) -> Collection[int]:
        """The rows whose results are to stay in the replica for now, as their reader is behind."""
        if self._received_bytes < MOST_BATCH_BYTES:  # Quick rows cannot afford a look for each call.
            return ()
        unwanted = {row_id for row_id, row in self.rows.items() if row.call.is_behind}
        self._received_bytes *= bool(unwanted)
        # They count as our load here, and the reader may itself be waiting for those other rows.
        return () if unwanted and self._is_room_wanted() else unwanted

    def _adapt(self, results: Results) -> None:
        self._received_bytes += total_bytes(results.payloads)
        if self.record.serial:
            mean = sum(results.seconds) / len(results.seconds)
            self._row_seconds = (self._row_seconds + mean) / 2 if self._row_seconds else mean
            self._limit = min(self._rows_for(_LEAD_SECONDS), 4 * self._limit)
            self._long_limit = min(self._rows_for(_LONG_LEAD_SECONDS), 4 * self._long_limit)

    def _rows_for(self, seconds: float) -> int:
        if self._row_seconds > _SLOW_ROW_SECONDS:
            return 1
        return min(2 + int(seconds / max(self._row_seconds, 1e-6)), self._most_rows)
