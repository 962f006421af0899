"""An event loop on a thread of its own, and the ways in which callers' threads reach it.

Ctrl-C can strike a caller between any two of its steps. So a caller takes no lock that is written in Python,
which it could leave locked for the loop, and sets no flag that only its own next step would make good.
"""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, TypeVar

from shardgym.cluster.reply import Reply
from shardgym.errors import ClosedError, WouldHangError

T = TypeVar("T")

_CLEANUP_SECONDS = 30.0


def post(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """Call a function on a loop, soon, unless that is closed. Safe from any thread, and from a finalizer."""
    try:
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        if not loop.is_closed():  # Then a signal handler has raised it.
            raise


class LoopThread:
    _lock = threading.Lock()
    _shared: ClassVar[dict[int, "LoopThread"]] = {}
    #: This process's id, for those who ask too often for a system call.
    current_pid = os.getpid()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="shardgym-loop", daemon=True)
        self._thread.start()

    @classmethod
    def shared(cls) -> "LoopThread":
        """The one loop of this process that runs in real time."""
        with cls._lock:
            if os.getpid() not in cls._shared:
                cls._shared[os.getpid()] = cls(asyncio.SelectorEventLoop())
            return cls._shared[os.getpid()]

    def _serve(self) -> None:
        while not self.loop.is_closed():
            # asyncio lets these two through, as from a log handler. Every waiter would hang without the loop.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                self.loop.close()

    def wall_time(self) -> float:
        """Unlike the loop's own time, this can be compared between hosts."""
        return time.time()

    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def check_process(self) -> None:
        """Raises `ClosedError` in a fork, which has no copy of the thread."""
        if self.current_pid != self.pid:
            raise ClosedError(
                "This belongs to the process that made it, and does not work in a forked process. "
                "Make a pool after the fork, or pass a ShardSet to a Ray actor or task."
            )

    def check_may_wait(self) -> None:
        """Raises `ClosedError` or `WouldHangError` where a wait for the loop could never end."""
        self.check_process()
        if self.is_current():
            raise WouldHangError(
                "This call waits for shardgym's own thread, and was made on it, as from on_progress or a "
                "log handler. Only status() and metrics() work there: hand the rest to another thread."
            )

    def post(self, function: Callable[..., object], *args: Any) -> None:
        post(self.loop, function, *args)

    def demand_time(self, until: Callable[[], bool]) -> None:
        """Say that a caller waits until a condition holds for good. Virtual time passes only then."""

    def demand_time_in_a_lull(self, until: Callable[[], bool]) -> None:
        """As `demand_time`, for a wait that other callers' next steps may end. They get a real moment first."""

    def call(self, function: Callable[[], T]) -> T:
        """The result of a function that must run on the loop. Safe on the loop, too."""

        async def call() -> T:
            return function()

        self.check_process()
        return function() if self.is_current() else self.run(call())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until the coroutine ends. On Ctrl-C, cancel it and let it clean up first."""
        try:
            self.check_may_wait()
        except BaseException:
            coroutine.close()
            raise
        done: Reply[Any] = Reply(self.check_may_wait)
        tasks: list[asyncio.Task[T]] = []

        def begin() -> None:
            tasks.append(self.loop.create_task(coroutine))
            tasks[0].add_done_callback(done.set_result)

        def cancel() -> None:
            if tasks:
                tasks[0].cancel()
            else:
                coroutine.close()
                done.cancel()

        try:
            self.loop.call_soon_threadsafe(begin)
            self.demand_time(done.done)
            done.wait()
        except BaseException:
            self.post(cancel)
            self.demand_time(done.done)
            done.wait(_CLEANUP_SECONDS)
            raise
        return tasks[0].result()


os.register_at_fork(after_in_child=lambda: setattr(LoopThread, "current_pid", os.getpid()))


class Wakeup:
    """Call this from any thread to have `callback` run on the loop. Calls that come before it runs are one."""

    def __init__(self, loop_thread: LoopThread, callback: Callable[[], object]) -> None:
        self._post = loop_thread.post
        self._callback = callback
        self._runs = 0
        self._asked_after = -1

    def __call__(self) -> None:
        # Noted after the post, so that an interrupt costs a second post and never the only one.
        if (runs := self._runs) != self._asked_after:
            self._post(self._run)
            self._asked_after = runs

    def _run(self) -> None:
        self._runs += 1
        self._callback()
