"""The bytes that one stream may hold: in rows that it has read, and in results that wait for its reader."""

import math
from collections import deque
from collections.abc import Sequence

from shardgym.runtime.ledger import Row

MOST_HELD_BYTES = 256 * 2**20
# A large cluster is given more, or its replicas would share too few rows.
_BYTES_PER_RUNNER = 32 * 2**20


class Aside:
    """The groups of rows that left a queue while their reader was behind. `count` is that of the rows."""

    def __init__(self) -> None:
        self.count = 0
        self._groups: deque[Sequence[Row]] = deque()

    def add(self, rows: Sequence[Row]) -> None:
        self._groups.append(rows)
        self.count += len(rows)

    def take(self) -> Sequence[Row]:
        self.count -= len(rows := self._groups.popleft())
        return rows


class ReadAhead:
    """`runners` counts the replicas or workers. Each can always have a row, however large.

    Large results cost no concurrency while the reader keeps up. Once it is behind, only `most_open` rows may
    lack their outcome. The loop changes `arrived_bytes` and `aside`; all else belongs to the reader's thread.
    """

    def __init__(self, runners: int, most_bytes: float) -> None:
        self.least_rows = runners + 1
        self.most_bytes = most_bytes
        self.room_bytes = most_bytes  # What is left for rows.
        self.most_open = math.inf
        self.aside = Aside()
        self.arrived_bytes = self._taken_bytes = 0
        self._result_bytes = 1.0

    @classmethod
    def for_replicas(cls, count: int) -> "ReadAhead":
        return cls(count, max(MOST_HELD_BYTES, count * _BYTES_PER_RUNNER))

    @property
    def unread_bytes(self) -> int:
        return self.arrived_bytes - self._taken_bytes

    def take(self, results: int, size_bytes: int, freed_bytes: int) -> None:
        self.room_bytes += freed_bytes
        self._taken_bytes += size_bytes
        # Slow to fall, as one small result, such as a failure, says little about the next.
        self._result_bytes = max(size_bytes / results, 0.9 * self._result_bytes, 1.0)

    def narrow(self) -> None:
        """The reader is behind."""
        self.most_open = max(self.most_bytes // 2 // self._result_bytes, 1.0)

    def widen(self) -> None:
        """The reader has nothing to read."""
        self.most_open *= 2
