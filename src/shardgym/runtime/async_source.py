"""Reading a caller's async iterable, so that the end of a stream does not end the caller's generator.

Cancelling a read would finish that generator for good. So the read is left to the generator's next stream.
"""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterable, Callable
from types import AsyncGeneratorType
from typing import Any

from shardgym.cluster.loop_thread import post

# Each use is one step of a dict, which needs no lock.
_left_reads: weakref.WeakKeyDictionary[Any, asyncio.Future[Any]] = weakref.WeakKeyDictionary()
# The references to a generator that only its read holds: that one, and the argument of `getrefcount`.
_OWN_REFERENCES = 2


class AsyncSource:
    """`read` is the one that is under way, or that has not been taken. It gives `end` after the last value."""

    def __init__(self, source: AsyncIterable[Any], end: object, on_read: Callable[[Any], None]) -> None:
        self.read: asyncio.Future[Any] | None = None
        self._values: Any = aiter(source)
        self._end = end
        self._on_read = on_read
        _cancel_orphans()

    def begin_read(self) -> None:
        read = _left_reads.pop(self._values, None) if isinstance(self._values, AsyncGeneratorType) else None
        # One that is under way on another loop may never end. A new read then says that the generator is busy.
        if (
            read is None
            or read.cancelled()
            or not (read.done() or read.get_loop() is asyncio.get_running_loop())
        ):
            read = asyncio.ensure_future(anext(self._values, self._end))
        read.add_done_callback(self._on_read)
        self.read = read

    def is_ready(self) -> bool:
        return self.read is not None and self.read.done()

    def take(self) -> Any:
        """What the finished read gave, or raised."""
        read: Any = self.read
        self.read = None
        return read.result()

    def leave(self) -> None:
        read, self.read = self.read, None
        if read is not None:
            read.remove_done_callback(self._on_read)
            if isinstance(self._values, AsyncGeneratorType):
                _left_reads[self._values] = read
            else:
                read.cancel()
        self._values = None
        _cancel_orphans()


def _cancel_orphans() -> None:
    """No stream can follow on a generator that its caller has dropped, and its read could empty a shared queue.

    A weak reference cannot tell this, as the read itself keeps the generator.
    """
    for generator in _left_reads.keyrefs():
        if sys.getrefcount(generator()) <= _OWN_REFERENCES and (read := _left_reads.get(generator())):
            post(read.get_loop(), read.cancel)
