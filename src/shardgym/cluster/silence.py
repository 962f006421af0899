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
    answer = asyncio.ensure_future(question)
    try:
        for _ in range(BEATS):
            if (await asyncio.wait([answer], timeout=seconds / BEATS))[0]:
                return answer.result()
    finally:
        if not answer.cancel() and not answer.cancelled():
            answer.exception()
    raise silence()
