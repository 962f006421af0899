"""The rows that a worker has got and not begun: the highest priority first, and else in the order of their numbers."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from shardgym.shards.messages import Rows


@dataclass(slots=True)
class Batch:
    """The positions from `at` to `end` in `rows`, which have one priority. Position 0 has `first_number`."""

    rows: Rows
    first_number: int
    at: int
    end: int


class WaitingRows:
    def __init__(self, last_number: int = 0) -> None:
        self._last_number = last_number
        self._levels: dict[float, deque[Batch]] = {}

    def __bool__(self) -> bool:
        return bool(self._levels)

    def clear(self) -> None:
        self._levels.clear()

    def add(self, rows: Rows) -> None:
        runs = [(priority, len(list(run))) for priority, run in itertools.groupby(rows.priorities)]
        at = 0
        for priority, count in runs or [(0, len(rows.ids))]:
            self._levels.setdefault(priority, deque()).append(
                Batch(rows, self._last_number + 1, at, at + count)
            )
            at += count
        self._last_number += at

    def next_batch(self) -> tuple[Batch, float] | None:
        """The batch whose turn it is, and the lowest number that waits at another priority.

        The caller advances the batch's `at` as it takes rows.
        """
        levels = self._levels
        while levels:
            batches = levels[top := max(levels)]
            if (batch := batches[0]).at < batch.end:
                others = (each[0].first_number + each[0].at for level, each in levels.items() if level != top)
                return batch, min(others, default=math.inf)
            batches.popleft()
            if not batches:
                del levels[top]
        return None
