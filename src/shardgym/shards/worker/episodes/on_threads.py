"""The calls of episodes that block. Each episode has a thread, so one that hangs stops no other.

It keeps that thread, as SQLite, a browser or a renderer must be used where they were made.
"""

import contextlib
import ctypes
import inspect
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from shardgym.backends.base import Backend
from shardgym.outcome import Failure
from shardgym.shards.episodes.wire import CLOSE
from shardgym.shards.worker.episodes.calls import Call, Ending
from shardgym.shards.worker.episodes.on_loop import NEVER_BEGAN, LoopCalls
from shardgym.shards.worker.failures import row_failure

# Each busy thread delays every message by this much. Python's default is five times as long.
_SWITCH_SECONDS = 0.001


class CallInterrupted(BaseException):
    """Raised inside a call's blocking code when the call has timed out or its episode was closed."""


class ThreadCalls:
    """Threads are woken in a chain, each by the one before. All at once, they would fight for the GIL."""

    def __init__(self, backend: Backend, on_loop: LoopCalls, finish: Callable[[Call, Ending], None]) -> None:
        self.backend = backend
        self.on_loop = on_loop
        self.finish = finish
        self._ready: deque[Call] = deque()
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))

    def run(self, calls: list[Call]) -> None:
        self._ready.extend(calls)
        self.wake_next()

    def wake_next(self) -> None:
        while self._ready:
            try:
                call = self._ready.popleft()
            except IndexError:  # Another chain has taken it.
                return
            episode = call.episode
            try:
                if episode.thread is None or episode.thread.struck:
                    episode.thread = EpisodeThread(self)
            except RuntimeError as error:
                message = f"The worker cannot give the episode a thread: {error}. Lower max_episodes, or add replicas."
                self.finish(call, (Failure("memory", message), None))
            else:
                call.thread = episode.thread
                episode.thread.calls.put(call)
                return


class EpisodeThread:
    """Once it is `struck` it takes no further call: the exception may still be on its way."""

    __slots__ = ("_clock_id", "_struck_at_cpu", "_thread", "calls", "struck")

    def __init__(self, owner: ThreadCalls) -> None:
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self.struck = False
        self._struck_at_cpu = -1.0
        self._thread = threading.Thread(target=self._serve, args=(owner,), name="episode", daemon=True)
        self._thread.start()
        self._clock_id = time.pthread_getcpuclockid(self._thread.ident or 0)

    def _serve(self, owner: ThreadCalls) -> None:
        with contextlib.suppress(CallInterrupted):
            while (call := self.calls.get()) is not None and self._perform(owner, call):
                pass

    def _perform(self, owner: ThreadCalls, call: Call) -> bool:
        owner.wake_next()  # First, as the call may never return.
        ending: Ending | None = NEVER_BEGAN
        if not call.dropped:
            run = call.episode.context.run
            try:
                call.began = time.monotonic()
                result = run(call.invoke, owner.backend)
                ending = None if inspect.isawaitable(result) else call.conclude(result)
            except BaseException as error:
                ending = row_failure(error)
        if ending is None:
            call.thread = None
            owner.on_loop.take_over(call, result)
        else:
            owner.finish(call, ending)
        return call.verb != CLOSE

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def cpu_seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock_id)
        except OSError:  # It has ended.
            return 0.0

    def strike(self) -> None:
        """Raise in the thread, as soon as it runs Python code. If it has run since the last time, it caught that."""
        if not self.struck:
            self.struck = True
            self.calls.put(None)
        if (cpu := self.cpu_seconds()) != self._struck_at_cpu and self.is_alive:
            self._struck_at_cpu = cpu
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(CallInterrupted))
