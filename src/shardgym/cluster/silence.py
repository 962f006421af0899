"""The one rule for timing silence: our own stall is not the other side's."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from shardgym.cluster.protocol import ClusterError

T = TypeVar("T")

# The silence that is allowed is timed in this many parts.
BEATS = 4


async def answer_within(seconds: float, question: Awaitable[T], silence: Callable[[], ClusterError]) -> T:
    """The answer. Raises `silence()` if none comes.

    A trainer may hold the GIL, or be stopped, for longer than `seconds`. That counts as one part.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / BEATS, beat, left - 1)
        else:
            deadline.reschedule(loop.time())

    timer = loop.call_later(seconds / BEATS, beat, BEATS - 1)
    try:
        async with asyncio.timeout(None) as deadline:
            return await question
    except TimeoutError:
        if deadline.expired():
            raise silence() from None
        raise
    finally:
        timer.cancel()
