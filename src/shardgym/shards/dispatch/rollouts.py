"""The caller's side of one `run_rollouts`. Reading, routing and pickling happen on the caller's thread, so
that a slow iterable or a large result never holds up supervision."""

import asyncio
import contextlib
import pickle
import queue
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any

from shardgym.backends.routing import NoRouteError, Router
from shardgym.cluster.loop_thread import SIGNAL_POLL_SECONDS
from shardgym.config.fields import Section
from shardgym.errors import ClosedError, ConfigProblem, ShardConfigError
from shardgym.outcome import Failure, Outcome
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.shards.dispatch.records import Call, Group, Row, Settled
from shardgym.shipping import dumps

_END = object()
# A list is in memory anyway. Reading far ahead in it keeps one shard's backlog from idling the others.
_LIST_WINDOW = 65_536


@dataclass(frozen=True)
class Options:
    timeout: float | None
    route: str | None
    group_size: int
    retries: int

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        problems: list[ConfigProblem] = []
        read = Section(given, "", problems)
        options = cls(
            read.number("timeout", None),
            read.text("route", None),
            read.integer("group_size", 1),
            read.integer("retries", 0, least=0),
        )
        if problems:
            raise ShardConfigError(problems)
        return options


class Stream:
    """Use one of the two generators, once."""

    def __init__(
        self, dispatcher: Dispatcher, router: Router, options: Options, rows: Any, holder: object
    ) -> None:
        self._holder = holder  # A borrowed ShardSet lets go when it is collected.
        self._dispatcher = dispatcher
        self._router = router
        self._options = options
        self._rows = rows
        far = isinstance(rows, list | tuple) and dispatcher.shard_count > 1
        self._window = max(dispatcher.window, options.group_size, _LIST_WINDOW if far else 0)
        self._settled: queue.SimpleQueue[list[Settled]] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self._call = Call(options.timeout, options.retries, self._deliver)
        self._forming: dict[str, list[Row]] = {}
        self._read = 0
        self._yielded = 0
        self._topped_up_at = 0
        self._deliveries = 0
        self._reading = True
        self._error: Exception | None = None

    def outcomes(self) -> Generator[Outcome, None, None]:
        rows = iter(self._rows)
        try:
            while self._reading or self._yielded < self._read:
                while self._wants_rows():
                    try:
                        self._add(next(rows, _END))
                    except Exception as error:
                        self._stop_reading(error)
                if self._yielded < self._read:
                    yield from self._decode(self._wait())
        finally:
            self._leave()
        if self._error is not None:
            raise self._error

    async def async_outcomes(self) -> AsyncGenerator[Outcome, None]:
        loop = asyncio.get_running_loop()
        news = asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(news.set)
        rows: Any = aiter(self._rows) if isinstance(self._rows, AsyncIterable) else iter(self._rows)
        # An async source may itself wait for outcomes, so it is read beside them.
        reading: asyncio.Future[Any] | None = None
        try:
            while self._reading or self._yielded < self._read:
                news.clear()
                while self._wants_rows() and (reading is None or reading.done()):
                    try:
                        if not isinstance(self._rows, AsyncIterable):
                            self._add(next(rows, _END))
                        elif reading is None:
                            reading = asyncio.ensure_future(anext(rows, _END))
                            reading.add_done_callback(lambda _: news.set())
                        else:
                            done, reading = reading, None
                            self._add(done.result())
                    except Exception as error:
                        self._stop_reading(error)
                if not self._settled.empty():
                    for outcome in self._decode(self._settled.get()):
                        yield outcome
                    await asyncio.sleep(0)
                elif self._reading or self._yielded < self._read:
                    if self._yielded < self._read:
                        self._demand_news()
                    await news.wait()
        finally:
            if reading is not None:
                reading.cancel()
            self._leave()
        if self._error is not None:
            raise self._error

    def _deliver(self, settled: list[Settled]) -> None:
        self._settled.put(settled)
        self._deliveries += 1
        with contextlib.suppress(RuntimeError):  # The caller's loop is closed.
            self._wake()

    def _demand_news(self) -> None:
        seen = self._deliveries
        if self._settled.empty():
            self._dispatcher.loop_thread.demand_time(lambda: self._deliveries > seen or self._call.cancelled)

    def _wait(self) -> list[Settled]:
        self._demand_news()
        while True:
            with contextlib.suppress(queue.Empty):
                return self._settled.get(timeout=SIGNAL_POLL_SECONDS)

    def _leave(self) -> None:
        if self._yielded < self._read:
            self._dispatcher.cancel(self._call)
        self._call.cancelled = True

    def _wants_rows(self) -> bool:
        """A group that has been begun is always finished. While outcomes wait, only those just given are replaced."""
        if not self._reading:
            return False
        if self._read % self._options.group_size:
            return True
        pending = self._read - self._yielded
        return pending < self._window and (self._settled.empty() or self._read < self._topped_up_at)

    def _add(self, row: Any) -> None:
        if row is _END:
            self._stop_reading(None)
            return
        if self._dispatcher.closed and not isinstance(self._rows, Sized):
            raise ClosedError(f"The shards were shut down after {self._read} rows, with more still to come.")
        index = self._read
        self._read += 1
        shard = route = None
        try:
            shard, route = self._router.find(row, self._options.route)
            self._forming.setdefault(shard, []).append((index, route, dumps(row)))
        except Exception as error:
            failure = (
                Failure("unroutable", str(error))
                if isinstance(error, NoRouteError)
                else _unpicklable("row", error)
            )
            self._settled.put([(index, route, shard, None, failure, None, 0.0, 0)])
        if not self._read % self._options.group_size:
            self._send_group()

    def _send_group(self) -> None:
        for shard, rows in self._forming.items():
            if rows:
                self._dispatcher.submit(Group(self._call, shard, rows))
        self._forming.clear()

    def _stop_reading(self, error: Exception | None) -> None:
        """The rows already read get their outcomes first; only then is the source's error raised."""
        self._reading = False
        self._error = error
        self._send_group()

    def _decode(self, batch: list[Settled]) -> list[Outcome]:
        outcomes = []
        for index, route, shard, replica, failure, data, seconds, attempts in batch:
            value = None
            if data is not None:
                try:
                    value = pickle.loads(data)
                except Exception as error:
                    failure = failure or _unpicklable("result", error)
            if failure is not None:
                failure, value = replace(failure, shard=shard, replica=replica, result=value), None
            outcomes.append(Outcome(index, value, failure, shard, replica, route, seconds, attempts))
        self._yielded += len(outcomes)
        self._topped_up_at = self._read + len(outcomes)
        self._dispatcher.metrics.count(outcomes)
        self._dispatcher.note_activity()
        return outcomes


def _unpicklable(what: str, error: Exception) -> Failure:
    failure = Failure.from_exception(error)
    return replace(failure, message=f"The {what} cannot cross between processes: {failure.message}")


def check_rows(rows: object, *, allow_async: bool = False) -> None:
    """Raises `ShardConfigError` for what is plainly not a collection of rows."""
    iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
    if isinstance(rows, str | bytes | dict) or not (
        iterable or (allow_async and isinstance(rows, AsyncIterable))
    ):
        raise ShardConfigError(
            f"rows must be an iterable of rows, not one {type(rows).__name__}. Put a row in a list."
        )
