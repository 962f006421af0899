"""Calling users' synchronous code from the worker's event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def outside_loop() -> Iterator[None]:
    """Hide the running loop, so that the code inside may call `asyncio.run`. Not for use inside a task."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


async def call_blocking(function: Callable[[], Any]) -> Any:
    """Call a function on this thread, as if no loop ran there."""
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def call() -> None:
        ended: tuple[Any, BaseException | None]
        try:
            with outside_loop():
                ended = function(), None
        except BaseException as error:
            ended = None, error
        if not done.done():
            done.set_result(ended)

    loop.call_soon(call)
    value, error = await done
    if error is not None:
        raise error
    return value
