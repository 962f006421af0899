"""An event loop for what TRL's blocking calls wait for."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process: a scorer's client is tied to its first loop, and a notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shardgym-trl", daemon=True).start()
    return loop


@contextlib.contextmanager
def running(awaitables: Iterable[Awaitable[Any]]) -> Iterator[Future[list[Any]]]:
    """Run them side by side, with a future of their results. Leaving the block cancels what is left."""
    future = asyncio.run_coroutine_threadsafe(_gather(list(awaitables)), _loop(os.getpid()))
    try:
        yield future
    finally:
        future.cancel()


async def _gather(awaitables: list[Awaitable[Any]]) -> list[Any]:
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
