"""One shard's queue: it gives each group to the least-loaded replica, and takes back those of one that dies."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable

from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.runtime.calls import MOST_TRANSFER_SECONDS
from shardgym.runtime.ledger import Ledger, fail, settle
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.crash_blame import Caught, Generation, judge
from shardgym.shards.dispatch.losses import Losses
from shardgym.shards.dispatch.records import Group, QueueSettings, ShardRow
from shardgym.shards.dispatch.spreading import spread
from shardgym.shards.dispatch.stranding import Stranding
from shardgym.shards.dispatch.stray_deaths import StrayDeaths
from shardgym.shards.dispatch.vetting import TRICKLE_SECONDS, Vetting
from shardgym.shards.dispatch.waiting_groups import WaitingGroups
from shardgym.shards.messages import CUT_OFF, DRAINING, Death, News

# A wait below this is an error of rounding.
_LEAST_WAIT_SECONDS = 1e-6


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
        self._usable: list[Connection] = []  # The open ones with no hold, that are not cut off.
        self._connections: set[Connection] = set()
        self._losses = Losses(cluster, table, self._tasks, settings.health_timeout, self._settle_lost)
        self._queue = WaitingGroups()
        self._suspects: OrderedDict[Group, None] = OrderedDict()
        self._quarantine: Connection | None = None
        self._strays = StrayDeaths(self._clock)
        self._settled: list[ShardRow] = []
        self._turn = 0
        self._pumped_at = 0.0
        self._stranding = Stranding(settings, table, self._tasks, self._give_up)
        self._vetting = Vetting()
        self._trickle: asyncio.TimerHandle | None = None
        self._refusal: Failure | None = None

    def loads(self) -> dict[int, tuple[str, int]]:
        """For each connected replica, our client id there and our rows in flight."""
        return {replica: (each.client, len(each.rows)) for replica, each in self._open.items()}

    def depth(self) -> int:
        """The rows that have not been sent to a replica."""
        return sum(len(group.rows) for group in itertools.chain(self._suspects, self._queue.groups()))

    def longest_wait(self) -> float:
        """The seconds for which the oldest of those rows has waited."""
        now = self._clock()
        waiting = itertools.chain(self._suspects, self._queue.groups())
        return now - min((group.since for group in waiting), default=now)

    def enqueue(self, groups: list[Group]) -> None:
        now = self._clock()
        for group in groups:
            group.queued_at = now
            self._queue[group.priority][group] = None
        self._stranding.add(groups)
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
            # A dying replica sends its last results, and then says which rows had begun.
            seconds = MOST_TRANSFER_SECONDS if death.reachable and connection.rows else 0
            self._tasks.call_later(seconds, connection.die, death)
        self._losses.review()
        if (
            self._refusal is not None
            and self._refusal.kind == "crashed"
            and status.state in ("starting", "ready")
        ):
            self._refusal = None  # The shard has been given a replica again.
        self._connect(record)
        is_shunned = status.phase in (CUT_OFF, DRAINING)
        if (connection := self._open.get(status.replica)) and connection.cut_off != is_shunned:
            connection.cut_off = is_shunned
            self._survey()
            for group in reversed(connection.give_back_unsent()):
                self._take_back(group)
        if (status.state == "failed" or record.removed) and self._table.all_are(
            self._shard, "failed", "stopped"
        ):
            last = next(iter(self._table.of(self._shard).values())).status if record.removed else status
            self._refusal = Failure("crashed", f"Shard {self._shard!r} has no replica left. {last.detail}")
        self._pump()

    def cancel(self, rows: list[ShardRow], failure: Failure) -> None:
        """Forget the rows, and give each that has no result this failure. The caller settles them."""
        now = self._clock()
        for row in rows:
            if (group := row.group) is None:
                continue
            row.group = None
            if group.connection is None:
                self._withdraw(group)
                row.replica, row.attempts, row.queued_seconds = None, group.attempts, now - group.since
            elif row.id in group.connection.rows:
                self._vetting.withdraw(group)
                group.connection.cancel([row.id])
            else:  # Its result was held back, in case of a retry.
                continue
            row.failure, row.result, row.seconds = failure, None, 0.0
        self._pump()

    def close(self, failure: Failure) -> None:
        """Fail every row, now and from now on."""
        if self._refusal is not None and self._refusal.kind == "cancelled":
            return
        self._refusal = failure
        self._open.clear()
        self._tasks.cancel()
        for connection in self._connections:
            connection.wanted = False
            rows = list(connection.rows.values())
            connection.cancel(list(connection.rows))
            self._fail(rows, failure)
        self._pump()

    def start_over(self, failure: Failure) -> None:
        """After a failure of our own code, nothing here can be trusted. Fail every row, and forget them all."""
        fail([row for row in self._ledger.open_rows() if row.shard == self._shard], failure)
        for group in (*self._queue.groups(), *self._suspects):
            self._withdraw(group)
        self._settled, self._quarantine, self._vetting = [], None, Vetting()
        self._open.clear()
        self._survey()
        while self._connections:
            connection = self._connections.pop()
            connection.wanted = False
            connection.cancel(list(connection.rows))
        for record in self._table.of(self._shard).values():
            self._connect(record)

    def _connect(self, record: ReplicaRecord) -> None:
        if record.status.state != "ready" or record.status.replica in self._open or self._refusal is not None:
            return
        take, lose = self._tasks.guarded(self._take), self._tasks.guarded(self._lose)
        connection = self._open[record.status.replica] = Connection(
            self._cluster, record, self._settings, take, lose, self._is_room_wanted
        )
        self._connections.add(connection)
        self._survey()

    def _is_room_wanted(self) -> bool:
        waiting = itertools.chain(self._suspects, self._queue.groups())
        return any(group.blame.company_allowed or not group.rows[0].call.is_behind for group in waiting)

    def _disconnect(self, connection: Connection) -> None:
        if self._open.get(connection.replica) is connection:
            del self._open[connection.replica]
            self._vetting.forget(connection)
            self._survey()

    def _survey(self) -> None:
        """After a change in which replicas take rows."""
        self._usable = [each for each in self._open.values() if each.hold is None and not each.cut_off]
        if self._quarantine not in self._usable:
            self._quarantine = None
        failures = [each.hold and each.hold.failure for each in self._open.values()]
        if all(failures):
            self._stranding.begin(
                itertools.chain(self._suspects, self._queue.groups()), next(iter(failures), None)
            )
        else:
            self._stranding.end()

    def _pump(self) -> None:
        """Send what can be sent, and deliver what has settled."""
        if self._refusal is not None:
            self._fail_waiting([*self._suspects, *self._queue.groups()], self._refusal)
        elif self._usable:
            self._pumped_at = self._clock()
            if self._suspects or self._quarantine is not None:
                self._send_suspects()
            if self._vetting.trial is not None:
                self._send_by_lot()
            if self._queue.top() and self._vetting.trial is None:
                spread(
                    self._queue, [each for each in self._usable if each is not self._quarantine], self._send
                )
        settled, self._settled = self._settled, []
        for row in settled:
            row.group = None
        settle(settled)

    def _send(self, connection: Connection, group: Group) -> None:
        # Rows are read before any result's size is known, so only here can a slow reader hold them back.
        if (call := group.rows[0].call).is_behind and not group.blame.company_allowed:
            self._withdraw(group)
            call.set_aside(group.rows)
            return
        connection.last_turn = self._turn = self._turn + 1
        group.waited = self._pumped_at - group.since
        group.attempts += 1
        group.awaited = len(group.rows) if group.attempts <= group.retries else None
        connection.add(group)

    def _send_by_lot(self) -> None:
        usable = [each for each in self._usable if each is not self._quarantine]
        while (level := self._queue.top()) and self._vetting.trial is not None:
            usable.sort(key=lambda each: (len(each.rows), each.last_turn))
            group = next(iter(level))
            if (connection := self._vetting.choose(group, usable, self._clock())) is None:
                if self._trickle is not None:
                    self._trickle.cancel()
                if any(each.has_room(1) for each in usable):
                    self._trickle = self._tasks.call_later(TRICKLE_SECONDS, self._pump)
                return
            del level[group]
            self._send(connection, group)

    def _send_suspects(self) -> None:
        """Suspects get one replica to themselves, so that the next death shows which of them kills."""
        connection = self._quarantine = self._quarantine or min(self._usable, key=lambda c: len(c.rows))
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

    def _give_up(self, group: Group, failure: Failure) -> None:
        self._fail_waiting([group], failure)
        self._pump()

    def _withdraw(self, group: Group) -> None:
        self._queue.discard(group)
        self._suspects.pop(group, None)
        self._stranding.discard(group)
        self._vetting.withdraw(group)

    def _fail_waiting(self, groups: list[Group], failure: Failure) -> None:
        for group in groups:
            self._withdraw(group)
            for row in group.rows:
                row.failure, row.result, row.seconds = failure, None, 0.0
                row.replica, row.attempts = None, group.attempts
                row.queued_seconds = self._clock() - group.since
            self._settled += group.rows

    def _take(self, connection: Connection, news: News) -> None:
        if news.traffic:
            self._table.note_traffic(connection.record, news.traffic)
        if news.rival:
            self._queue.ranked = True
        if news.hold != connection.hold:
            connection.hold = news.hold
            self._survey()
        take, vetting = connection.rows.pop, self._vetting
        watchful = vetting.streaks or vetting.trial or any(news.results.failures)
        for row_id, failure, payload, seconds, wait in zip(*news.results, news.waits, strict=True):
            if (row := take(row_id, None)) is not None:
                row.failure, row.result, row.seconds = failure, payload, seconds
                if wait > _LEAST_WAIT_SECONDS:
                    row.queued_seconds += wait
                if watchful and (verdict := vetting.observe(connection, row, self._usable)):
                    verdict.suspect.condemn(verdict.reason)
                    self._disconnect(verdict.suspect)
                self._finish(row)
        returned = (row.group for row_id in reversed(news.returned) if (row := take(row_id, None)))
        for group in filter(None, dict.fromkeys(returned)):
            self._take_back(group)
        self._pump()

    def _fail(self, rows: Iterable[ShardRow], failure: Failure) -> None:
        for row in rows:
            row.failure, row.result, row.seconds = failure, None, 0.0
            self._finish(row)

    def _finish(self, row: ShardRow) -> None:
        """The row has its result. Its group may yet be run again."""
        group = row.group
        if group is not None and group.blame.strikes:
            self._strays.note_result(group)
        if group is None or group.awaited is None:
            self._settled.append(row)
            return
        group.awaited -= 1
        if group.awaited:
            return
        crashed = any(each.failure and each.failure.kind == "crashed" for each in group.rows)
        if crashed and not group.blame.is_poison and self._refusal is None:
            group.since = self._clock() - group.waited
            self._requeue(group)
        else:
            self._settled += group.rows

    def _take_back(self, group: Group) -> None:
        """It was sent, and has not begun."""
        group.attempts -= 1
        self._requeue(group)

    def _requeue(self, group: Group) -> None:
        group.queued_at, group.connection = self._clock(), None
        if group.blame.company_allowed:
            self._suspects[group] = None
        else:
            self._queue[group.priority][group] = None
            self._queue[group.priority].move_to_end(group, last=False)
        self._vetting.withdraw(group)
        self._stranding.add([group])

    def _lose(self, connection: Connection, death: Death) -> None:
        self._disconnect(connection)
        self._losses.note(connection, death)

    def _settle_lost(self, connection: Connection, death: Death) -> None:
        """Settle the rows of a replica that has died."""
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
        verdicts = judge(death, generation, caught, self._strays.are_recent)
        self._strays.note_death(generation, (verdict.blame for verdict in verdicts))
        # From the last to the first, as each goes to the front of the queue.
        for group, verdict in reversed(list(zip(left, verdicts, strict=True))):
            group.blame = verdict.blame
            for excused in verdict.excused:
                self._excuse(*excused)
            if verdict.begun:
                self._fail([rows[row_id] for row_id in left[group]], group.blame.failure(death))
            else:
                self._take_back(group)
        if self._refusal is None:
            self._tasks.spawn(self._reconnect(connection, set(rows)))
        self._pump()

    async def _reconnect(self, lost: Connection, row_ids: set[int]) -> None:
        if record := await self._losses.reach_again(lost, row_ids, lambda: lost.replica in self._open):
            self._connect(record)
            self._pump()
