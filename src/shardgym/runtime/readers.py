"""The generators that callers get. Unlike Python's own, one survives a cancelled wait, and any thread may close it."""

import asyncio
import functools
import itertools
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from threading import get_ident
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from shardgym.cluster.loop_thread import post

T = TypeVar("T")
_WeakTask = Callable[[], asyncio.Task[Any] | None]


class Source(Protocol):
    """`reading_thread` is the last that asked for an item."""

    reading_thread: int | None

    def refuse(self) -> None:
        """Cancel the rows, and let the reader have their outcomes. Safe from any thread."""


class Reader(itertools.chain[T], Generator[T, None, None]):
    """It is a `chain` for that one's `__next__`, which costs next to nothing, and where Ctrl-C cannot strike."""

    def __new__(cls, items: Generator[T, None, None], source: Source) -> Self:
        return super().__new__(cls, items)

    def __init__(self, items: Generator[T, None, None], source: Source) -> None:
        self._items: Any = items
        self._source = source

    def send(self, value: None) -> T:
        return next(self)

    def throw(self, *error: Any) -> T:  # type: ignore[override]
        return self._items.throw(*error)  # type: ignore[no-any-return]

    def close(self) -> None:
        """Cancel the rest. If another thread is the reader, it gets those rows as `cancelled`."""
        if self._source.reading_thread not in (None, get_ident()) or self._items.gi_running:
            self._source.refuse()
        else:
            self._items.close()


class Wait(NamedTuple):
    """What the generator behind an `AsyncReader` yields where it would await: a cancellation inside would end it."""

    until: Callable[[], Awaitable[object]]


class AsyncReader(AsyncGenerator[T, None]):
    """A wait for its next item may be cancelled, and be taken up again."""

    def __init__(self, items: AsyncGenerator[T | Wait, None], source: Source) -> None:
        self._items = items
        self._source = source
        self._waiting = 0
        # Weakly, as a task's frames hold this reader. The first runs its `async for`, and the second asked last.
        self._looping_task: _WeakTask = _no_task
        self._asking_task: _WeakTask = _no_task

    def __aiter__(self) -> "AsyncReader[T]":
        if (task := _current_task()) is not None and task is not self._looping_task():
            self._looping_task = self._asking_task = weakref.ref(task)
            task.add_done_callback(watch := functools.partial(AsyncReader._task_ended, weakref.ref(self)))
            weakref.finalize(self, _stop_watching, self._looping_task, watch)
        return self

    @staticmethod
    def _task_ended(weak: "weakref.ref[AsyncReader[Any]]", task: asyncio.Task[Any]) -> None:
        """A cancellation in the body of an `async for` does not pass through the reader."""
        if (reader := weak()) is not None and task is reader._asking_task():
            _if_cancelled(task, reader._source.refuse)

    async def __anext__(self) -> T:
        self._source.reading_thread = get_ident()
        self._asking_task = _weak_current_task()
        try:
            while isinstance(item := await anext(self._items), Wait):
                self._waiting += 1
                try:
                    await item.until()
                finally:
                    self._waiting -= 1
        except asyncio.CancelledError:
            # A timeout takes its cancellation back on the way up. One that stands ends the `async for` for good.
            if (task := _current_task()) is not None and task is self._looping_task():
                task.get_loop().call_soon(_if_cancelled, task, self._source.refuse)
            del self  # The traceback must not keep a stream that its owner has dropped.
            raise
        return item

    async def asend(self, value: None) -> T:
        return await anext(self)

    async def athrow(self, *error: Any) -> T:  # type: ignore[override]
        return await self._items.athrow(*error)  # type: ignore[return-value]

    async def aclose(self) -> None:
        """Cancel the rest. If another task or thread is reading, it gets those rows as `cancelled`."""
        task = self._asking_task()
        is_anothers = task is not None and task is not _current_task() and not task.done()
        if self._waiting or is_anothers or self._source.reading_thread not in (None, get_ident()):
            self._source.refuse()
        else:
            await self._items.aclose()

    def close(self) -> None:
        """For code that cannot await. The reader gets the rest as `cancelled`."""
        self._source.refuse()


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _no_task() -> None:
    return None


def _weak_current_task() -> _WeakTask:
    task = _current_task()
    return _no_task if task is None else weakref.ref(task)


def _stop_watching(weak: _WeakTask, watch: Callable[[asyncio.Task[Any]], None]) -> None:
    """A trainer's one task may loop over millions of streams."""
    if (task := weak()) is not None:
        post(task.get_loop(), task.remove_done_callback, watch)


def _if_cancelled(task: asyncio.Task[Any], then: Callable[[], None]) -> None:
    if task.cancelling() or task.cancelled():
        then()
