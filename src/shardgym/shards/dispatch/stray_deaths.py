"""Noticing that replicas die of something other than their rows: every suspect of a death has since run to its end."""

import math
from collections.abc import Callable, Iterable

from shardgym.shards.dispatch.crash_blame import Blame, Generation
from shardgym.shards.dispatch.records import Group

_REMEMBERED_SECONDS = 3600.0
# After so many deaths with no suspect acquitted, it is the rows that kill. More would use up `MOST_DEATHS_IN_A_ROW`.
_MOST_IN_A_ROW = 12
_MOST_OPEN = 1000
_CUT_SHORT = ("crashed", "timeout", "cancelled")


class StrayDeaths:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._suspects: dict[Generation, int] = {}  # For each death, how many are not yet acquitted.
        self._last_at = -math.inf
        self._in_a_row = 0

    @property
    def are_recent(self) -> bool:
        return self._clock() - self._last_at < _REMEMBERED_SECONDS

    def note_death(self, generation: Generation, blames: Iterable[Blame]) -> None:
        if not (count := sum(generation in blame.strikes for blame in blames)):
            return
        self._suspects[generation] = count
        if len(self._suspects) > _MOST_OPEN:
            del self._suspects[next(iter(self._suspects))]
        self._in_a_row += 1
        if self._in_a_row >= _MOST_IN_A_ROW:
            self._last_at = -math.inf

    def note_result(self, suspect: Group) -> None:
        """One of its rows has a result. It is acquitted once all have run to their end."""
        running = suspect.connection.rows if suspect.connection else {}
        if any(row.id in running or (row.failure and row.failure.kind in _CUT_SHORT) for row in suspect.rows):
            return
        self._in_a_row = 0
        for generation in self._suspects.keys() & suspect.blame.strikes:
            self._suspects[generation] -= 1
            if not self._suspects[generation]:
                del self._suspects[generation]
                self._last_at = self._clock()
