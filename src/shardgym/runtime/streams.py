"""The caller's side of one stream of outcomes, from shards or from a pool.

Reading, pickling and unpickling happen on the caller's thread, so that a slow source or a large result never
holds up supervision.
"""

import abc
import asyncio
import contextlib
import functools
import math
import operator
import pickle
import queue
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator, Sequence, Sized
from dataclasses import replace
from threading import get_ident
from typing import Any, Protocol

from shardgym.cluster.loop_thread import LoopThread, post
from shardgym.cluster.reply import SIGNAL_POLL_SECONDS
from shardgym.errors import ClosedError
from shardgym.outcome import Failure, Outcome, id_of, reward_mask
from shardgym.runtime.async_source import AsyncSource
from shardgym.runtime.ledger import Call, Ledger, Row, fail
from shardgym.runtime.read_ahead import ReadAhead
from shardgym.runtime.readers import AsyncReader, Reader, Wait
from shardgym.shipping import failure_of, from_signal_handler, total_bytes

_END = object()
_PAYLOAD, _RESULT = operator.attrgetter("payload"), operator.attrgetter("result")
# While outcomes wait, the source is left after this long.
_FEED_SECONDS = 0.01
# Replacing the rows that were just given out may take longer, or a quick engine would run dry.
_TOP_UP_SECONDS = 0.05
_CALLED_OFF = Failure("cancelled", "Its stream was closed from another thread or task.")
_LET_OTHERS_RUN = Wait(functools.partial(asyncio.sleep, 0))


class Engine(Protocol):
    """What a stream needs of the shards or the pool behind it."""

    loop_thread: LoopThread
    ledger: Ledger
    closed: bool

    def cancel(self, call: Call) -> None:
        """Drop the call's open rows. Safe from any thread, and does not block."""


class Stream(Call):
    """Use one of the two generators, once. `holder` is kept alive meanwhile, as it lets go when collected.

    It yields one item for each value that it reads: its outcome, unless `gather` makes something else of them.
    """

    #: The words for what has been shut down, and for a result that does not load.
    CLOSED: str
    UNLOADABLE: str
    #: Whether results are looked at here for a reward that is none. A replica has done that already.
    MASKS = False
    #: A group of this many rows that has been begun is read to its end.
    group_size = 1
    rows_per_value = 1

    def __init__(
        self, engine: Engine, source: Any, timeout: float | None, holder: object, ahead: ReadAhead
    ) -> None:
        super().__init__(timeout)
        self.reading_thread: int | None = None
        self._engine = engine
        self._source = source
        self._has_end = isinstance(source, Sized)
        self._is_list = self._has_end and not isinstance(source, AsyncIterable)
        self._holder = holder
        self._ahead = ahead
        self._settled: queue.SimpleQueue[list[Row]] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self._delivered = self._taken = 0  # Rows.
        self._window = 0.0
        self._read = 0
        self._yielded = 0
        self._top_up_to = 0
        self._round_began = 0.0
        self._reading = True
        self._error: Exception | None = None

    @abc.abstractmethod
    def window(self) -> int:
        """Another value is read while fewer than this have been read and not yet yielded."""

    @abc.abstractmethod
    def send(self, index: int, value: Any) -> int:
        """Make a `Row`, and give it to the engine or else `fail` it. Returns the bytes that are now held for it."""

    @abc.abstractmethod
    def queue_again(self, rows: Sequence[Row]) -> None:
        """Give the engine rows that were set aside. On the loop."""

    @abc.abstractmethod
    def count(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        """Take note of outcomes that are about to be yielded."""

    def gather(self, outcomes: list[Outcome]) -> list[Any]:
        """The items that these outcomes complete."""
        return outcomes

    def freed_bytes(self, rows: list[Row], items: list[Any]) -> int:
        """How much of what `send` has returned is let go with these rows and items."""
        return sum(map(len, map(_PAYLOAD, rows)))

    def flush(self) -> None:
        """The source has ended: send what is held back."""

    def refuse(self, failure: Failure = _CALLED_OFF) -> None:
        """Give this failure to each open row, and to the rest of a list. Safe from any thread."""
        if not self.cancelled:
            self.refusal, self.cancelled = failure, True
            if not self._is_list:
                self._reading = False
            self.fail_open_rows(failure)
            self._wake()

    def fail_open_rows(self, refusal: Failure) -> None:
        self._engine.loop_thread.post(lambda: fail(list(self.open_rows.values()), refusal))

    def outcomes(self) -> Reader[Any]:
        return Reader(self._items(), self)

    def async_outcomes(self) -> AsyncReader[Any]:
        return AsyncReader(self._async_items(), self)

    def _items(self) -> Generator[Any, None, None]:
        self.reading_thread = get_ident()
        self._engine.loop_thread.check_may_wait()
        try:
            self.enter()
            # The loop stands apart: in Python 3.13, Ctrl-C at the jump back of a `while` can miss its `finally`.
            yield from self._rounds(iter(self._source))
        finally:
            self.leave()
        if self._error is not None:
            raise self._error

    def _rounds(self, source: Iterator[Any]) -> Iterator[Any]:
        loop_thread = self._engine.loop_thread
        while self._reading or self._yielded < self._read:
            self._begin_round()
            self._feed(source)
            if self._yielded < self._read:
                for item in self._decode(self._wait()):
                    yield item
                    self.reading_thread = get_ident()
                    if LoopThread.current_pid != loop_thread.pid:
                        loop_thread.check_process()

    async def _async_items(self) -> AsyncGenerator[Any, None]:
        loop_thread = self._engine.loop_thread
        loop_thread.check_process()
        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        # An async source may itself wait for outcomes, so it is read beside them.
        beside: AsyncSource | None = None
        if isinstance(self._source, AsyncIterable):
            beside, self._source = AsyncSource(self._source, _END, lambda _: news.set()), ()
        source = iter(self._source)

        def ring() -> None:
            news.set()
            if beside is not None and not self._reading and not beside.is_ready():
                beside.leave()

        self._wake = functools.partial(post, loop, ring)
        try:
            self.enter()
            while self._reading or self._yielded < self._read or (beside is not None and beside.is_ready()):
                news.clear()
                self._begin_round()
                if beside is None:
                    self._feed(source)
                else:
                    if beside.is_ready():
                        self._feed_one(beside.take)
                    if beside.read is None and self._wants_row():
                        beside.begin_read()
                if not self._settled.empty():
                    for item in self._decode(self._settled.get()):
                        yield item
                        loop_thread.check_process()
                    yield _LET_OTHERS_RUN
                elif self._reading or self._yielded < self._read:
                    if self._yielded < self._read:
                        self._sweep()
                        self._demand_news()
                    yield Wait(news.wait)
        finally:
            self.leave()
            if beside is not None:
                beside.leave()
        if self._error is not None:
            raise self._error

    def deliver(self, rows: list[Row]) -> None:
        count = len(rows)  # Apart, as another thread could cut in at a call.
        self._delivered += count
        if size := _result_bytes(rows):  # Only the loop brings results.
            self._ahead.arrived_bytes += size
            # A pool that drains as it shuts down must not wait for a reader.
            if self._ahead.unread_bytes > self._ahead.most_bytes and not self._engine.closed:
                self.is_behind = True
        self._settled.put(rows)
        self._wake()

    def set_aside(self, rows: Sequence[Row]) -> None:
        self._ahead.aside.add(rows)

    def catch_up(self, most_open: float = math.inf, is_awaited: bool = False) -> None:
        """A reader that waits gets one group in any case, as the other open rows may wait for its source."""
        self.is_behind = False
        aside = self._ahead.aside
        while aside.count and (is_awaited or len(self.open_rows) - aside.count < most_open):
            if (rows := aside.take())[0].index in self.open_rows:
                self.queue_again(rows)
                is_awaited = False

    def _demand_news(self) -> None:
        if self._delivered == (seen := self._taken):
            self._engine.loop_thread.demand_time(lambda: self._delivered > seen or self.cancelled)

    def _sweep(self) -> None:
        """Rows may have been opened after the refusal."""
        if self.refusal is not None and self.open_rows:
            self.fail_open_rows(self.refusal)

    def _wait(self) -> list[Row]:
        self._sweep()
        self._demand_news()
        while True:
            self._engine.loop_thread.check_may_wait()
            with contextlib.suppress(queue.Empty):
                return self._settled.get(timeout=SIGNAL_POLL_SECONDS)

    def enter(self) -> None:
        self._engine.ledger.add(self)

    def leave(self) -> None:
        self.cancelled = True
        self._engine.ledger.discard(self)
        if self.open_rows or self.refusal is not None:
            self._engine.cancel(self)

    def _begin_round(self) -> None:
        ahead, has_nothing = self._ahead, self._settled.empty()
        if self.is_behind:
            ahead.narrow()
        elif has_nothing:
            ahead.widen()
        if (self.is_behind or ahead.aside.count) and (
            has_nothing or ahead.unread_bytes <= ahead.most_bytes / 2
        ):
            self._engine.loop_thread.post(self.catch_up, ahead.most_open, has_nothing)
        self._window = min(self.window(), ahead.most_open / self.rows_per_value)
        self._round_began = time.monotonic()

    def _wants_row(self) -> bool:
        read = self._read
        if (
            (pending := read - self._yielded) < self._window
            and (self._ahead.room_bytes > 0 or pending < self._ahead.least_rows * self.group_size)
            and (
                self._settled.empty()
                or time.monotonic() - self._round_began
                < (_TOP_UP_SECONDS if read < self._top_up_to else _FEED_SECONDS)
            )
        ):
            return self._reading
        return self._reading and read % self.group_size != 0

    def _feed(self, source: Iterator[Any]) -> None:
        take = functools.partial(next, source, _END)
        while self._wants_row():
            self._feed_one(take)

    def _feed_one(self, take: Callable[[], Any]) -> None:
        try:
            value = take()
        except Exception as error:
            if from_signal_handler(error):
                raise
            self._stop_reading(error)
            return
        if value is _END:
            self._stop_reading(None)
        # After a shutdown each row of a list reads as cancelled. A generator may never end.
        elif self._engine.closed and not self._has_end:
            self._stop_reading(
                ClosedError(f"{self.CLOSED} after {self._read} rows, with more still to come.")
            )
        else:
            self._ahead.room_bytes -= self.send(self._read, value)
            self._read += 1

    def _stop_reading(self, error: Exception | None) -> None:
        """The rows already read get their outcomes first; only then is the source's error raised."""
        self._reading = False
        self._error = error
        self.flush()

    def _decode(self, rows: list[Row]) -> list[Any]:
        outcomes = [outcome_of(row, self.UNLOADABLE, self.MASKS) for row in rows]
        self._taken += len(rows)
        self.count(rows, outcomes)
        items = self.gather(outcomes)
        self._ahead.take(len(rows), _result_bytes(rows), self.freed_bytes(rows, items))
        self._yielded += len(items)
        self._top_up_to = self._read + len(items)
        return items


def _result_bytes(rows: list[Row]) -> int:
    return total_bytes(map(_RESULT, rows))


def outcome_of(row: Row, unloadable: str, masks: bool = False) -> Outcome:
    """A settled row's outcome. `unloadable` are the words for a result that cannot be unpickled."""
    failure, value, key = row.failure, None, row.call.key + row.index
    try:
        if failure is None or row.result is not None:
            value = pickle.loads(row.result)  # type: ignore[arg-type]
            if masks:
                failure = reward_mask(value)
    except BaseException as error:
        own = failure_of(error, unloadable)
        failure = failure or own
    if failure is not None:
        failure = replace(failure, shard=row.shard, replica=row.replica, result=value, id=id_of(key))
        value = None
    return Outcome(
        row.index,
        value,
        failure,
        row.shard,
        row.replica,
        row.route,
        row.seconds,
        row.attempts,
        row.queued_seconds,
        key,
    )
