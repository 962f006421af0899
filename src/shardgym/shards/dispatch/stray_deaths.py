"""Noticing that replicas die of something other than their rows: every suspect of a death has since passed."""

import math
from collections.abc import Callable, Iterable

from shardgym.shards.dispatch.crash_blame import Blame, Generation

_REMEMBERED_SECONDS = 3600.0
_MOST_OPEN = 1000


class StrayDeaths:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._suspects: dict[Generation, int] = {}  # For each death, how many have yet to pass.
        self._last_at = -math.inf

    @property
    def are_recent(self) -> bool:
        return self._clock() - self._last_at < _REMEMBERED_SECONDS

    def note_death(self, generation: Generation, blames: Iterable[Blame]) -> None:
        if count := sum(generation in blame.strikes for blame in blames):
            self._suspects[generation] = count
        if len(self._suspects) > _MOST_OPEN:
            del self._suspects[next(iter(self._suspects))]

    def acquit(self, blame: Blame) -> None:
        """Its group has run to the end."""
        for generation in self._suspects.keys() & blame.strikes:
            self._suspects[generation] -= 1
            if not self._suspects[generation]:
                del self._suspects[generation]
                self._last_at = self._clock()
