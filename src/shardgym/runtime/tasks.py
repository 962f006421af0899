"""Our own tasks and callbacks. asyncio only logs one that raises, and its rows would wait for ever."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from shardgym.outcome import Failure

logger = logging.getLogger(__name__)

_AGAIN_SECONDS = 1.0


class Tasks:
    """The tasks and callbacks of one owner. If one raises, `on_failure` has to fail that owner's rows."""

    def __init__(self, on_failure: Callable[[Failure], None]) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._reap)
        return task

    def keep_running(self, serve: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `serve()` until `cancel`, and again a moment after each failure."""

        async def keep_running() -> None:
            while True:
                attempt = self.spawn(serve())
                await asyncio.wait([attempt])
                await asyncio.sleep(_AGAIN_SECONDS)

        self.spawn(keep_running())

    def call(self, callback: Callable[..., object], *args: Any) -> None:
        try:
            callback(*args)
        except BaseException as error:
            self._fail(error)

    def guarded(self, callback: Callable[..., object]) -> Callable[..., None]:
        return functools.partial(self.call, callback)

    def call_later(self, seconds: float, callback: Callable[..., object], *args: Any) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self.call, callback, *args)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def stop(self) -> None:
        """Cancel each task, and wait for its end."""
        # In a loop, as `wait_for` in Python 3.11 can swallow a cancellation.
        while running := [task for task in self._running if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        # One that nobody has cancelled may have awaited something that was.
        if not (task.cancelled() and task.cancelling()):
            self.call(task.result)

    def _fail(self, error: BaseException) -> None:
        failure = Failure.from_exception(error)
        words = f"A task of shardgym itself has failed with {failure.type_name}: {failure.message}"
        try:
            self._on_failure(replace(failure, kind="error", message=words))
        finally:
            logger.error("A task of shardgym itself has failed. Please report this.", exc_info=error)
