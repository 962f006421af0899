"""A future that Ctrl-C cannot leave locked, also inside `concurrent.futures.wait` or `as_completed`.

The standard future takes its locks in Python code. One that an interrupted caller still held would stop the
thread that resolves the future, and all that this thread serves.
"""

import _thread
import contextlib
import math
import queue
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, TypeVar

T = TypeVar("T")

# Only the main thread runs signal handlers. If another thread got the signal, this wakes it to do so.
SIGNAL_POLL_SECONDS = 0.2


class Reply(Future[T]):
    """`check_may_wait` raises where a wait for it could never end."""

    def __init__(self, check_may_wait: Callable[[], None]) -> None:
        self._latch = _Latch(check_may_wait)
        super().__init__()
        self._condition = self._latch  # type: ignore[assignment]
        self._waiters = _Waiters(self)

    @property
    def _state(self) -> str:
        latch = self._latch
        if latch.seen and not latch._is_owned():  # type: ignore[attr-defined]
            return latch.seen.get(_thread.get_ident(), latch.state)
        return latch.state

    @_state.setter
    def _state(self, state: str) -> None:
        self._latch.state = state

    def note_wait(self, is_over: Callable[[], bool]) -> None:
        """Someone begins to wait for it, until it is done or `is_over`."""

    def wait(self, seconds: float | None = None) -> None:
        """Until it is done, or the time is up."""
        if seconds != 0:
            self.note_wait(bool)
        # A thread that is interrupted here may fail to pass the news on, so each looks for itself too.
        if self._latch.flag.wait(seconds, self.done):
            self._latch.flag.set()  # For the next thread that waits.

    def result(self, timeout: float | None = None) -> T:
        self.wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        return super().exception(0)


class _Flag:
    """Stands in for a `threading.Event`. Each `set` ends one `wait`."""

    def __init__(self, check_may_wait: Callable[[], None]) -> None:
        self.check_may_wait = check_may_wait
        self.clear()

    def clear(self) -> None:
        self._news: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def set(self) -> None:
        self._news.put(True)

    def wait(self, seconds: float | None, is_over: Callable[[], bool] = bool) -> bool:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            self.check_may_wait()
            with contextlib.suppress(queue.Empty):
                return self._news.get(timeout=min(left, SIGNAL_POLL_SECONDS))
        return False


class _Latch(_thread.RLock):  # type: ignore[misc]
    """Stands in for a future's `Condition`. Only `with` locks it, which is one step of C code.

    `wait` and `as_completed` call `acquire`, so that the state stands still while they add a waiter. Here
    it stands still for their thread alone, and `_Waiters` makes up for what has happened meanwhile.
    """

    def __init__(self, check_may_wait: Callable[[], None]) -> None:
        self.flag = _Flag(check_may_wait)
        self.state = PENDING
        self.seen: dict[int, str] = {}

    def acquire(self) -> None:  # type: ignore[override]
        self.seen[_thread.get_ident()] = self.state

    def release(self) -> None:
        self.seen.pop(_thread.get_ident(), None)

    def notify_all(self) -> None:
        self.flag.set()

    def wait(self, timeout: float | None) -> None:
        """`Reply` has done the waiting."""


class _Waiters(list[Any]):
    def __init__(self, reply: Reply[Any]) -> None:
        self._reply = weakref.ref(reply)

    def append(self, waiter: Any) -> None:
        reply = self._reply()
        assert reply is not None
        seen, latch = reply._state, reply._latch
        with latch:
            super().append(waiter)
            if seen in (FINISHED, CANCELLED_AND_NOTIFIED):
                return
            if not isinstance(waiter.event, _Flag):
                waiter.event = _Flag(latch.flag.check_may_wait)
            if latch.state == FINISHED:
                waiter.add_result(reply)
            elif latch.state == CANCELLED_AND_NOTIFIED:
                waiter.add_cancelled(reply)
        reply.note_wait(lambda: waiter not in self)
