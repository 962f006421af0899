"""A pool with no overhead: the most that any pool could give on these cores, at this moment.

Its workers have all the items before the clock starts, take the next one from a counter in shared memory, and
hand in their results after the clock has stopped. They are told which item hangs. That one keeps its core busy for
exactly the limit, and then the same worker goes on: nothing is killed, and no cache goes cold.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_START_SECONDS = 60

_shared: list[Any] = []


def _work(items: Sequence[Any]) -> tuple[float, float, dict[int, Any]]:
    function, hang, limit_seconds, taken, barrier = _shared
    values = {}
    barrier.wait(_START_SECONDS)
    began = time.monotonic()
    while True:
        with taken.get_lock():
            index = taken.value
            taken.value += 1
        if index >= len(items):
            return began, time.monotonic(), values
        if items[index] == hang:
            until = time.monotonic() + limit_seconds
            while time.monotonic() < until:
                pass
        else:
            values[index] = function(items[index])


@contextlib.contextmanager
def ideal_pool(
    function: Callable[[Any], Any], workers: int, hang: Any, limit_seconds: float
) -> Iterator[Callable[[Sequence[Any]], tuple[float, list[Any]]]]:
    """Forks this process. What it yields gives the seconds for a list, and the values: None for each `hang`."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("q")
    shared = [function, hang, limit_seconds, taken, context.Barrier(workers)]

    def measure(items: Sequence[Any]) -> tuple[float, list[Any]]:
        taken.value = 0
        starts, ends, parts = zip(*pool.map(_work, [items] * workers, chunksize=1), strict=True)
        values = {index: value for part in parts for index, value in part.items()}
        return max(ends) - min(starts), [values.get(index) for index in range(len(items))]

    with context.Pool(workers, _shared.extend, [shared]) as pool:
        yield measure
