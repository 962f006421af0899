"""One holder's episodes on one shard: where each is opened, and what becomes of its calls. It runs on the loop."""

import asyncio
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable

from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaTable
from shardgym.shards.dispatch.records import QueueSettings
from shardgym.shards.episodes.connection import Connection
from shardgym.shards.episodes.records import Ask, Held
from shardgym.shards.episodes.replicas import Replicas
from shardgym.shards.episodes.wire import BEAT_SECONDS, CLOSE, FULL, LIVES, OPEN, SILENT_SECONDS, Answer

logger = logging.getLogger(__name__)

_CLOSED = Failure("cancelled", "The episode was closed.")
_INTERRUPTED = Failure("crashed", "The episode has ended, as the wait for one of its calls was cancelled.")


def _frozen(connection: Connection) -> Failure:
    return Failure(
        "crashed",
        f"The call is past its timeout, and its worker on {connection.record.status.host} has been silent for "
        f"{connection.silent_beats * BEAT_SECONDS:g} s. An env holds the GIL, or that host is cut off.",
    )


class ShardEpisodes:
    """`wake(ask)` is told of each ask that is done. `after_turn` has to follow all that is done here."""

    def __init__(
        self,
        cluster: Cluster,
        settings: QueueSettings,
        table: ReplicaTable,
        wake: Callable[[Ask], None],
        after_turn: Callable[[], None],
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._shard = settings.shard
        self._table = table
        self._wake = wake
        self._after_turn = after_turn
        self._loop_thread = cluster.loop_thread
        self._clock = asyncio.get_running_loop().time
        self._tasks = Tasks(self._start_over)
        self._queue: OrderedDict[Held, None] = OrderedDict()  # Those that wait for room, in order.
        self._unflushed: set[Connection] = set()
        self._beating = False
        self._replicas = Replicas(
            cluster, settings, table, self._tasks, self._turn(self._take), self._turn(self._lose)
        )
        table.listeners.append(self._turn(self._replicas.follow))

    def _turn(self, function: Callable[..., None]) -> Callable[..., None]:
        def turn(*args: object) -> None:
            self._tasks.call(function, *args)
            self._after_turn()

        return turn

    def metrics(self) -> dict[str, float]:
        held = sum(len(connection.episodes) for connection in self._replicas.all())
        counts = {"open": held, "waiting": len(self._queue), "calls": 0, "failures": 0, **self.counts}
        return {f"{self._shard}/episodes/{name}": count for name, count in counts.items()}

    def backlog(self) -> tuple[int, float]:
        """The episodes that wait for room, and the seconds for which the first has waited."""
        return len(self._queue), next((self._clock() - held.queued_at for held in self._queue), 0.0)

    def ask(self, ask: Ask) -> None:
        self._tasks.call(self._ask, ask)

    def _ask(self, ask: Ask) -> None:
        held = ask.held
        ask.waited = self._clock()
        if ask.verb == CLOSE:
            self._close(held, ask)
            return
        held.asks.append(ask)
        if held.row is not None and not held.busy and held.end is None:
            held.busy, held.queued_at = True, ask.waited
            self._queue[held] = None
        self._advance(held)

    def _advance(self, held: Held) -> None:
        while held.asks and not held.busy:
            ask = held.asks[0]
            if ask.verb == OPEN:
                self._settle(held.asks.pop(0), None)
            elif held.end is not None:
                cause, held.cause = held.cause, None
                self._settle(held.asks.pop(0), cause or held.end)
            else:
                self._send(held, ask.verb, ask.payload)

    def _send(self, held: Held, verb: str, payload: object) -> None:
        assert held.connection is not None
        held.busy, held.sent_at = True, self._clock()
        held.connection.send(held, verb, payload)
        self._unflushed.add(held.connection)

    def _settle(
        self, ask: Ask, failure: Failure | None, payload: bytes | None = None, seconds: float = 0
    ) -> None:
        ask.failure, ask.payload, ask.seconds = failure, payload, seconds
        ask.waited = max(self._clock() - ask.waited - seconds, 0.0)
        if ask.verb not in (OPEN, CLOSE):
            self.counts["calls"] += 1
            if failure is not None:
                self.counts.update(("failures", f"failures/{failure.kind}"))
        self._wake(ask)

    def _close(self, held: Held, ask: Ask) -> None:
        """Only a caller who was interrupted can make a call after this."""
        if held.end is None:
            held.end, held.closers = _INTERRUPTED, []
            while held.asks:
                self._settle(held.asks.pop(0), _CLOSED)
            if held.connection is None:
                self._end(held, _CLOSED)
            else:
                self._send(held, CLOSE, None)
            if held.closers is not None:
                held.closers.append(ask)
                return
        self._settle(ask, None)

    def _end(self, held: Held, failure: Failure, told: bool = False) -> None:
        """One call gets this failure, and those after it a `crashed` that quotes it."""
        self._queue.pop(held, None)
        if (connection := held.connection) is not None:
            del connection.episodes[held.id]
            connection.waiting.pop(held, None)
        if held.end is None:
            lasting = failure.kind in ("crashed", "cancelled")
            held.cause = None if told else failure
            held.end = (
                failure if lasting else Failure("crashed", f"The episode has ended. The cause: {failure}")
            )
        closers, held.closers = held.closers or (), None
        held.connection, held.busy, held.row = None, False, None
        for closer in closers:
            self._settle(closer, None)
        self._advance(held)

    def _take(self, connection: Connection, answers: list[Answer]) -> None:
        for id, state, failure, payload, seconds in answers:
            if (held := connection.episodes.get(id)) is None:
                continue
            if held.closers is not None:
                if state != LIVES:
                    if failure is not None:
                        logger.warning(
                            "%s: at the end of an episode: %s", connection.record.status.name, failure
                        )
                    self._end(held, _CLOSED)
            elif state == FULL:
                self._take_back(connection, held)
            elif state == LIVES:
                del connection.waiting[held]
                if held.row is None:
                    self._settle(held.asks.pop(0), failure, payload, seconds)
                held.busy, held.row = False, None
                self._advance(held)
            else:
                assert failure is not None
                answered = held.busy and held.row is None
                if answered:
                    self._settle(held.asks.pop(0), failure, payload, seconds)
                self._end(held, failure, answered)

    def _take_back(self, connection: Connection, held: Held) -> None:
        del connection.episodes[held.id], connection.waiting[held]
        held.connection = held.replica = None
        self._queue[held] = None
        self._queue.move_to_end(held, last=False)

    def _lose(self, connection: Connection, failure: Failure) -> None:
        was_drained = self._table.was_drained(connection.record)
        for held in list(connection.episodes.values()):
            if was_drained and held.row is not None and held.end is None:  # It came too late to be opened.
                self._take_back(connection, held)
            else:
                self._end(held, failure)

    def end_turn(self) -> None:
        if self._queue:
            self._tasks.call(self._place)
        while self._unflushed:
            (connection := self._unflushed.pop()).flush()
            self._loop_thread.demand_time(connection.is_idle)
            self._keep_beating()

    def _place(self) -> None:
        self._keep_beating()
        while self._queue and (connection := self._replicas.least_loaded()) is not None:
            held = self._queue.popitem(last=False)[0]
            held.connection, held.replica = connection, connection.record.status.replica
            connection.episodes[held.id] = held
            self._send(held, OPEN, (held.row, held.route, held.timeout))
        if self._queue and (failure := self._replicas.hopeless()) is not None:
            self.fail_all(failure)
        elif self._queue and self._replicas.are_full():
            first = next(iter(self._queue))
            self._loop_thread.demand_time_in_a_lull(lambda: first not in self._queue)
        elif self._queue:
            self._loop_thread.demand_time(lambda: not self._queue or self._replicas.are_full())

    def _keep_beating(self) -> None:
        if not self._beating:
            self._beating = True
            self._tasks.call_later(BEAT_SECONDS, self._turn(self._beat))

    def _beat(self) -> None:
        self._beating = False
        now = self._clock()
        for connection in self._replicas.all():
            connection.beat()
            if connection.silent_beats * BEAT_SECONDS > SILENT_SECONDS:
                for held in list(connection.waiting):
                    if now - held.sent_at > held.timeout + SILENT_SECONDS or held.closers is not None:
                        connection.send(held, CLOSE, None)  # In case it thaws.
                        self._unflushed.add(connection)
                        self._end(held, _frozen(connection))
            if connection.waiting:
                self._keep_beating()
        for held in list(self._queue):
            waited = now - held.queued_at
            if waited >= held.timeout and (failure := self._replicas.overdue(held.timeout, waited)):
                self._end(held, failure)

    def fail_all(self, failure: Failure) -> None:
        for held in list(self._queue):
            self._end(held, failure)

    def close(self, failure: Failure) -> None:
        self._replicas.close(failure)
        self.fail_all(failure)

    def _start_over(self, failure: Failure) -> None:
        self._replicas.drop_all(failure)
        self.fail_all(failure)
