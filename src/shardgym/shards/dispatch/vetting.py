"""Telling a replica that fails every row from a batch of bad rows, by a trial against its peers.

Failures alone prove nothing: bad rows come in runs and patterns, and a replica that fails fast attracts them.
So once a replica looks sick, a coin decides which groups go to it and which to a peer. Bad rows then fail on
both alike, and only the replica itself can make the difference.
"""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardgym.outcome import NOT_SUPPORTED, Failure
from shardgym.shards.dispatch.connection import Connection
from shardgym.shards.dispatch.records import Group, ShardRow

_SUSPICIOUS_STREAK = 4
# The chance at which a well replica would show such a difference: about 12 of 12 against none of 12.
_DOUBT = 1e-6
_MOST_ON_TRIAL = 16
_MOST_SAMPLES = 512
#: While its peers are full, a suspect gets one group this often. Any that passes clears it.
TRICKLE_SECONDS = 0.25
_OWN_FAILURES = ("error", "timeout", "masked", "memory")


def doubt(suspect_failed: int, peers_failed: int, peers_passed: int) -> float:
    """Fisher's exact test, where all of the suspect's groups have failed."""
    failed = suspect_failed + peers_failed
    return math.comb(failed, suspect_failed) / math.comb(failed + peers_passed, suspect_failed)


class Verdict(NamedTuple):
    suspect: Connection
    reason: str


@dataclass
class _Trial:
    """`samples` are in the order of sending: whether the group went to the suspect, and whether it failed."""

    suspect: Connection
    route: str
    samples: dict[Group, tuple[bool, bool | None]] = field(default_factory=dict)
    trickled_at: float = -math.inf
    last: Failure | None = None

    def verdict(self) -> Verdict | None:
        """Only up to the first that has not ended: failures come back sooner than successes."""
        counts: Counter[tuple[bool, bool | None]] = Counter()
        for sample in self.samples.values():
            if sample[1] is None:
                break
            counts[sample] += 1
        ours, failed, passed = counts[True, True], counts[False, True], counts[False, False]
        if doubt(ours, failed, passed) > _DOUBT:
            return None
        reason = (
            f"All {ours} rows for {self.route} that it was given by lot failed, while its peers served {passed} of "
            f"{failed + passed}. The last: {self.last}"
        )
        return Verdict(self.suspect, reason)


class Vetting:
    """For one shard. A group counts by its first row."""

    def __init__(self) -> None:
        self.trial: _Trial | None = None
        self.streaks: Counter[tuple[Connection, str]] = Counter()
        self._coin = random.Random(0)

    def observe(
        self, connection: Connection, row: ShardRow, usable: Collection[Connection]
    ) -> Verdict | None:
        """Take a row that has ended, which may be the proof that a replica is sick."""
        key, failure, trial = (connection, row.route), row.failure, self.trial
        failed = failure is not None and failure.kind in _OWN_FAILURES and failure.type_name != NOT_SUPPORTED
        leads = row.group is not None and row.group.rows[0] is row
        if failure is None:
            self.streaks.pop(key, None)
        elif failed and leads and connection in usable:
            self.streaks[key] += 1
        if trial is None:
            if self.streaks[key] >= _SUSPICIOUS_STREAK and self._peers(row.route, usable):
                self.trial = _Trial(connection, row.route)
            return None
        if (trial.suspect, trial.route) not in self.streaks or len(trial.samples) > _MOST_SAMPLES:
            self.trial = None
        elif leads and row.group in trial.samples:
            if failure is None or failed:
                trial.samples[row.group] = connection is trial.suspect, failed
                trial.last = failure if connection is trial.suspect else trial.last
            else:
                self.withdraw(row.group)
            return trial.verdict()
        return None

    def withdraw(self, group: Group) -> None:
        if self.trial is not None:
            self.trial.samples.pop(group, None)

    def forget(self, connection: Connection) -> None:
        self.streaks = Counter(
            {key: count for key, count in self.streaks.items() if key[0] is not connection}
        )
        if self.trial is not None and self.trial.suspect is connection:
            self.trial = None

    def _peers(self, route: str, usable: Collection[Connection]) -> list[Connection]:
        return [each for each in usable if self.streaks[each, route] < _SUSPICIOUS_STREAK]

    def choose(self, group: Group, usable: Sequence[Connection], now: float) -> Connection | None:
        """During a trial: where the group goes, if anywhere yet. `usable` has the least loaded first."""
        trial, size = self.trial, len(group.rows)
        if trial is not None and not (trial.suspect in usable and self._peers(trial.route, usable)):
            trial = self.trial = None  # They all fail, so it is the rows.
        roomy = [each for each in usable if each.has_room(size)]
        if trial is None or group.rows[0].route != trial.route:
            return next(iter(roomy), None)
        peer = next(iter(self._peers(trial.route, roomy)), None)
        if peer is None:
            if not roomy or now - trial.trickled_at < TRICKLE_SECONDS:
                return None
            trial.trickled_at = now
            return roomy[0]
        if trial.suspect not in roomy or list(trial.samples.values()).count((True, None)) >= _MOST_ON_TRIAL:
            return peer
        to_suspect = self._coin.random() < 0.5
        trial.samples[group] = to_suspect, None
        return trial.suspect if to_suspect else peer
