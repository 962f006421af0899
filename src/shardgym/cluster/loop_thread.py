"""An event loop on a thread of its own, which synchronous callers hand coroutines to."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

_CLEANUP_SECONDS = 30.0
# Only the main thread runs signal handlers. If another thread got the signal, this wakes it to do so.
SIGNAL_POLL_SECONDS = 0.2


class LoopThread:
    _lock = threading.Lock()
    _shared: ClassVar[dict[int, "LoopThread"]] = {}

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._thread = threading.Thread(target=self._serve, name="shardgym-loop", daemon=True)
        self._thread.start()

    @classmethod
    def shared(cls) -> "LoopThread":
        """The one loop_thread of this process that runs in real time."""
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

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function on the loop, soon. Safe from any thread, and from a finalizer."""
        with contextlib.suppress(RuntimeError):  # The loop is closed, so there is nothing left to tell.
            self.loop.call_soon_threadsafe(function, *args)

    def demand_time(self, until: Callable[[], bool]) -> None:
        """Say that a caller waits until a condition holds. Virtual time passes only then."""

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until the coroutine ends. On Ctrl-C, cancel it and let it clean up first."""
        done: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
        tasks: list[asyncio.Task[T]] = []

        def begin() -> None:
            tasks.append(self.loop.create_task(coroutine))
            tasks[0].add_done_callback(done.set_result)

        def cancel() -> None:
            for task in tasks:
                task.cancel()

        with self._cancelling(cancel, done):
            self.loop.call_soon_threadsafe(begin)
            self.demand_time(done.done)
            while not concurrent.futures.wait([done], SIGNAL_POLL_SECONDS).done:
                pass
        return done.result().result()

    @contextlib.contextmanager
    def _cancelling(self, cancel: Callable[[], None], done: concurrent.futures.Future[Any]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.post(cancel)
            concurrent.futures.wait([done], _CLEANUP_SECONDS)
            raise
