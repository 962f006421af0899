"""The worker's event loop. It knows which row a task or a thread works for."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardgym.backends.row_tags import TAG, RowTag
from shardgym.shards.worker.shared_state import EXECUTING
from shardgym.shards.worker.striking import ThreadWork

# Set in a row's task, and so inherited by the tasks that the row starts.
ROW: contextvars.ContextVar[int] = contextvars.ContextVar("row", default=0)
# They are started only as needed.
_MOST_THREADS = 65_536


class RowLoop(asyncio.SelectorEventLoop):
    """Shows in the shared state when a task that a row has started runs. One that outlives its row is nobody's."""

    def __init__(self, shared: memoryview) -> None:
        self.running_rows: Container[int] = ()
        self.running_calls: Container[int] = ()  # Of episodes.
        self._shared = shared
        self._thread_calls: dict[ThreadWork, int] = {}
        super().__init__()
        # The default has a few threads for each core, and rows would use up their deadlines waiting for one.
        self.set_default_executor(ThreadPoolExecutor(_MOST_THREADS, "asyncio"))

    def threads_of(self, number: int) -> list[ThreadWork]:
        """What the row gave to threads, and is under way. Cancelling the row does not end it."""
        return [work for work, row in self._thread_calls.copy().items() if row == number]

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        number = 0 if context is None else context.get(ROW, 0)
        if number in self.running_rows or number in self.running_calls:
            return super().call_soon(self._show, number, callback, args, context=context)
        return super().call_soon(callback, *args, context=context)

    def _show(self, number: int, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            self._shared[EXECUTING] = (
                number if number in self.running_rows or number in self.running_calls else 0
            )
            callback(*args)
        finally:
            self._shared[EXECUTING] = 0

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        if ROW.get() and (executor is None or isinstance(executor, ThreadPoolExecutor)):
            return super().run_in_executor(executor, self._call_in_thread, ROW.get(), TAG.get(), func, args)
        return super().run_in_executor(executor, func, *args)

    def _call_in_thread(
        self, number: int, tag: RowTag | None, function: Callable[..., object], args: tuple[Any, ...]
    ) -> object:
        token = TAG.set(tag)
        self._thread_calls[work := ThreadWork(threading.current_thread())] = number
        try:
            work.began = time.monotonic()
            return function(*args)
        finally:
            work.began = None
            del self._thread_calls[work]
            TAG.reset(token)
