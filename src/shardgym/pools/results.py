"""The caller's side of an item: pickling it, and turning its result into an `Outcome`."""

import asyncio
import contextlib
import dataclasses
import pickle
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from typing import Any

from shardgym.cluster.loop_thread import SIGNAL_POLL_SECONDS
from shardgym.outcome import Failure, Outcome
from shardgym.pools.journal import Result
from shardgym.pools.queue import Item
from shardgym.pools.supervisor import PoolSupervisor
from shardgym.shipping import dumps

_MOST_PENDING_BYTES = 256 * 2**20
# A slow source is left after this long, so that outcomes that are ready can go out.
_FEED_SECONDS = 0.01


def _failure(what: str, error: BaseException) -> Failure:
    failure = Failure.from_exception(error)
    return dataclasses.replace(failure, message=f"{what}: {failure.message}")


def encode(value: object) -> bytes | Failure:
    try:
        return dumps(value)
    except Exception as error:
        return _failure("The item cannot be pickled", error)


def decode(index: int, result: Result, attempts: int = 1) -> Outcome:
    ok, seconds, payload = result
    try:
        loaded = pickle.loads(payload)
    except (Exception, SystemExit) as error:  # Loading imports modules, and a script may exit as it loads.
        ok, loaded = False, _failure("The result cannot be unpickled", error)
    if ok:
        return Outcome(index, loaded, seconds=seconds, attempts=attempts)
    return Outcome(index, failure=loaded, seconds=seconds, attempts=attempts)


class Single:
    """One submitted item. It holds `owner`, so that the pool is not collected while the item is under way."""

    def __init__(self, supervisor: PoolSupervisor, limit_seconds: float, owner: object) -> None:
        self.limit_seconds = limit_seconds
        self.future: Future[Outcome] = Future()
        self._supervisor = supervisor
        self._owner = owner
        self._wanted: bool | None = None

    def wants_more(self) -> bool:
        if self._wanted is None:
            self._wanted = self.future.set_running_or_notify_cancel()
        return self._wanted

    def deliver(self, items: Sequence[Item], results: Sequence[Result]) -> None:
        if self.wants_more():
            item = items[0]
            self._supervisor.callbacks.hand_over(
                lambda: self.future.set_result(decode(item.index, results[0], item.losses + 1))
            )


class Stream:
    """The items of one map, which are read and pickled on the caller's thread, a window at a time."""

    def __init__(
        self, supervisor: PoolSupervisor, items: Iterable[Any], limit_seconds: float, owner: object
    ) -> None:
        self.limit_seconds = limit_seconds
        self._supervisor = supervisor
        self._owner = owner
        self._source: Iterator[tuple[int, Any]] | None = enumerate(items)
        self._finite = isinstance(items, Sized)
        self._pending = self._pending_bytes = 0
        self._arrived: deque[tuple[Sequence[Item], Sequence[Result]]] = deque()
        self._notify: Callable[[], object] = lambda: None
        self._wanted = True

    def wants_more(self) -> bool:
        return self._wanted

    def deliver(self, items: Sequence[Item], results: Sequence[Result]) -> None:
        self._arrived.append((items, results))
        self._notify()

    def __iter__(self) -> Iterator[Outcome]:
        news = threading.Event()
        self._notify = news.set
        try:
            while self._feed():
                news.clear()
                if not self._arrived:
                    news.wait(SIGNAL_POLL_SECONDS)
                yield from self._collect()
        finally:
            self._wanted = False

    async def __aiter__(self) -> AsyncIterator[Outcome]:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(news.set)

        self._notify = notify
        try:
            while self._feed():
                news.clear()
                await (asyncio.sleep(0) if self._arrived else news.wait())
                for outcome in self._collect():
                    yield outcome
        finally:
            self._wanted = False

    def _feed(self) -> bool:
        """Fill the window, and say whether any outcome is still to come."""
        supervisor = self._supervisor
        window, least = supervisor.queue.pace.window(), 2 * len(supervisor.slots)
        leave_at = time.monotonic() + _FEED_SECONDS
        while self._source is not None and self._pending < window:
            if self._pending_bytes > _MOST_PENDING_BYTES and self._pending >= least:
                break
            # After a shutdown each item of a list reads as cancelled. A generator may never end.
            halted = supervisor.closed and not self._finite
            if halted and self._pending:
                break
            if (entry := next(self._source, None)) is None:
                self._source = None
                break
            if halted:
                supervisor.check_open()
            self._pending += 1
            if isinstance(payload := encode(entry[1]), bytes):
                self._pending_bytes += len(payload)
                supervisor.queue.put(Item(self, entry[0], payload))
            else:
                self.deliver([Item(self, entry[0], b"")], [(False, 0.0, pickle.dumps(payload))])
            if self._arrived and time.monotonic() > leave_at:
                break
        return self._pending > 0

    def _collect(self) -> Iterator[Outcome]:
        for _ in range(len(self._arrived)):
            items, results = self._arrived.popleft()
            self._pending -= len(items)
            for item, result in zip(items, results, strict=True):
                self._pending_bytes -= len(item.payload)
                yield decode(item.index, result, item.losses + 1)
