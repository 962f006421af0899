"""Noticing, with no peer to compare with, that a route fails rows which it used to serve."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardgym.shards.messages import PATIENCE, Rows

# The first rows of each batch are fingerprinted, and this many that passed are remembered.
_SAMPLED_ROWS = 8
_MOST_REMEMBERED = 4096
# Proof: rows that passed before have failed in this many batches, in a streak of at least this many rows.
_KNOWN_BATCHES = 3
_LEAST_ROWS = 8
# Without proof, a streak has to be longer than any batch of bad rows.
_LONG_ROWS = 256
_LONG_BATCHES = 8
_LONG_SECONDS = 600.0


def fingerprints(rows: Rows) -> Sequence[int]:
    return [len(each) << 32 | zlib.crc32(each) for each in rows.payloads[:_SAMPLED_ROWS]]


@dataclass
class _Streak:
    began: float
    rows: int = 0
    errors: int = 0
    batches: set[int] = field(default_factory=set)
    known_batches: set[int] = field(default_factory=set)


class FailureStreaks:
    """For one generation, so a restart that does not help is not repeated: nothing has passed since."""

    def __init__(self, health_timeout: float) -> None:
        self.open: dict[str, _Streak] = {}
        self._health_timeout = health_timeout
        self._passed: dict[int, None] = {}
        self._served_routes: set[str] = set()

    def note_success(self, route: str, fingerprint: int | None) -> None:
        self.open.pop(route, None)
        self._served_routes.add(route)
        if fingerprint is not None:
            self._passed[fingerprint] = None
            if len(self._passed) > _MOST_REMEMBERED:
                del self._passed[next(iter(self._passed))]

    def note_failure(self, route: str, fingerprint: int | None, batch: int, timeout: bool, now: float) -> int:
        """For a failure that no model caused. Returns the streak's rows if it calls for a restart, else 0."""
        if route not in self._served_routes:
            return 0
        streak = self.open.setdefault(route, _Streak(now))
        streak.rows += 1
        streak.errors += not timeout
        if len(streak.batches) < _LONG_BATCHES:
            streak.batches.add(batch)
        if fingerprint in self._passed and len(streak.known_batches) < _KNOWN_BATCHES:
            streak.known_batches.add(batch)
        seconds = now - streak.began
        # Timeouts alone may come from a verifier that is only behind.
        least_seconds = self._health_timeout * (1 if streak.errors >= _LEAST_ROWS else PATIENCE)
        proven = (
            len(streak.known_batches) >= _KNOWN_BATCHES
            and streak.rows >= _LEAST_ROWS
            and seconds >= least_seconds
        )
        long = (
            streak.errors >= _LONG_ROWS and len(streak.batches) >= _LONG_BATCHES and seconds >= _LONG_SECONDS
        )
        return streak.rows if proven or long else 0
