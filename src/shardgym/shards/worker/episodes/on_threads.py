"""The calls of episodes that block. Each episode has a thread, so one that hangs stops no other.

It keeps that thread, as SQLite, a browser or a renderer must be used where they were made.
"""

import contextlib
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
from shardgym.shards.worker.striking import CallInterrupted, ThreadWork

# Each busy thread delays every message by this much. Python's default is five times as long.
_SWITCH_SECONDS = 0.001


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
            if call.verb == CLOSE and episode.thread is not None and not episode.thread.is_free:
                episode.thread.calls.put(None)  # It ends if it ever comes unstuck.
                episode.thread = None
            try:
                if episode.thread is None:
                    episode.thread = EpisodeThread(self)
            except RuntimeError as error:
                message = f"The worker cannot give the episode a thread: {error}. Lower max_episodes, or add replicas."
                self.finish(call, (Failure("memory", message), None))
            else:
                call.thread = episode.thread
                episode.thread.calls.put(call)
                return


class EpisodeThread:
    """A strike that lands outside the env's code ends the thread, and its call is never finished."""

    __slots__ = ("_thread", "calls", "work")

    def __init__(self, owner: ThreadCalls) -> None:
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(owner,), name="episode", daemon=True)
        self._thread.start()
        self.work = ThreadWork(self._thread)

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
                try:
                    call.began = self.work.began = time.monotonic()
                    result = run(call.invoke, owner.backend)
                    ending = None if inspect.isawaitable(result) else call.conclude(result)
                finally:
                    self.work.began = None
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

    @property
    def is_free(self) -> bool:
        return self.work.began is None and self.is_alive
