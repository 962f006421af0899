"""The calls of episodes that run on the worker's main thread: async ones, and those that take turns."""

import asyncio
import contextlib
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from shardgym.backends.base import Backend
from shardgym.backends.blocking import outside_loop
from shardgym.cluster.loop_thread import post
from shardgym.process import stacks
from shardgym.process.stacks import Stack
from shardgym.shards.messages import STUCK_SECONDS
from shardgym.shards.worker.episodes.calls import Call, Ending
from shardgym.shards.worker.failures import row_failure
from shardgym.shards.worker.locating import whereabouts
from shardgym.shards.worker.row_loop import RowLoop
from shardgym.shards.worker.shared_state import EXECUTING, HELD_UNTIL, INTERRUPT, INTERRUPT_SIGNAL
from shardgym.shards.worker.striking import GRACE_SECONDS, ThreadWork

NEVER_BEGAN: Ending = (None, None)


class LoopCalls:
    """Made on the main thread, and used from any. `finish(call, ending)` is called for each call."""

    def __init__(self, backend: Backend, shared: memoryview, finish: Callable[[Call, Ending], None]) -> None:
        self._backend = backend
        self._shared = shared
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._main = threading.get_ident()
        self._tasks: dict[int, asyncio.Task[None] | None] = {}
        self._struck = (0, 0.0)
        if isinstance(self._loop, RowLoop):
            self._loop.running_calls = self._tasks

    def run(self, calls: list[Call]) -> None:
        post(self._loop, self._begin, calls)

    def _begin(self, calls: list[Call]) -> None:
        for call in calls:
            if self._backend.episodes_block:
                self._loop.call_soon(self._block, call, context=call.episode.context.copy())
            else:
                self._await(call, None)

    def _block(self, call: Call) -> None:
        if call.dropped:
            self._finish(call, NEVER_BEGAN)
            return
        call.began = self._loop.time()
        try:
            with outside_loop():
                try:
                    self._shared[EXECUTING] = call.number
                    result = call.episode.context.run(call.invoke, self._backend)
                    ending = None if inspect.isawaitable(result) else call.conclude(result)
                finally:
                    self._shared[EXECUTING] = 0
        except BaseException as error:
            ending = row_failure(error)
        if ending is None:
            self._await(call, result)
        else:
            self._finish(call, ending)

    def take_over(self, call: Call, awaitable: Awaitable[Any]) -> None:
        """For what a call on a thread has returned. All of an env's async code thus runs on one loop."""
        post(self._loop, self._await, call, awaitable)

    def _await(self, call: Call, begun: Awaitable[Any] | None) -> None:
        def done(task: asyncio.Task[None]) -> None:
            del self._tasks[call.number]
            if task.cancelled() or task.exception() is not None:  # It was dropped.
                self._finish(call, NEVER_BEGAN)

        # A thread may enter the episode's own context before this task has left it.
        context = call.episode.context if begun is None else call.episode.context.copy()
        context.run(call.show)
        self._tasks[call.number] = None  # The loop looks for it as the task is made.
        task = context.copy().run(self._loop.create_task, self._perform(call, begun), context=context)
        self._tasks[call.number] = task
        task.add_done_callback(done)

    async def _perform(self, call: Call, result: Any) -> None:
        """It reports its own end: a callback would wait for all other calls that are ready."""
        ending = NEVER_BEGAN
        try:
            if result is None and not call.dropped:
                call.began = self._loop.time()
                result = call.invoke(self._backend)
            if call.began is not None:
                ending = call.conclude(await result if inspect.isawaitable(result) else result)
        except BaseException as error:
            ending = row_failure(error)
        if call.dropped and isinstance(self._loop, RowLoop):
            await _end_threads(self._loop.threads_of(call.number))
        self._finish(call, ending)

    def locate(self, call: Call) -> tuple[str, Stack]:
        """What any call is waiting for, also one on a thread."""
        if call.began is None:
            return "It never began: the worker was busy.", ()
        if (thread := call.thread) is not None:
            return whereabouts(call.tag, threads=[thread.work])
        running = stacks.of_thread(self._main) if self._shared[EXECUTING] == call.number else ()
        threads = self._loop.threads_of(call.number) if isinstance(self._loop, RowLoop) else ()
        return whereabouts(call.tag, running, self._tasks.get(call.number), threads)

    def cancel(self, call: Call) -> None:
        post(self._loop, self._cancel, call.number)

    def _cancel(self, number: int) -> None:
        if (task := self._tasks.get(number)) is not None:
            task.cancel()

    def dislodge(self, call: Call) -> None:
        """Interrupt a dropped call that holds the thread. Have the actor kill the worker if that is in vain."""
        if self._struck[0] != call.number:
            self._struck = call.number, self._loop.time()
        elif self._loop.time() - self._struck[1] > STUCK_SECONDS:
            self._shared[HELD_UNTIL] = 1
        self._shared[INTERRUPT] = call.number
        with contextlib.suppress(ProcessLookupError):
            signal.pthread_kill(self._main, INTERRUPT_SIGNAL)


async def _end_threads(works: list[ThreadWork]) -> None:
    while any(work.began is not None for work in works):
        await asyncio.sleep(GRACE_SECONDS)
        for work in works:
            work.strike()
