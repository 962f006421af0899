"""Counting outcomes where they are delivered, at next to no cost for each."""

import os
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardgym.outcome import Failure, reward_of
from shardgym.redaction import find_secrets, redact
from shardgym.status.fingerprints import Fingerprint, mask
from shardgym.status.tally import Failures, Sample, Tally

# Between two reports, this many rows are each looked at. Of any more, ever fewer are.
_EXACT_ROWS = 1000
_THINNING = 128
_MOST_MESSAGE_CHARACTERS = 500
_MOST_SEARCHED_CHARACTERS = 2000


@dataclass(slots=True)
class Reward:
    """An episode's. `at` is when it was taken into a tally."""

    value: float
    at: float = 0.0


class Meter:
    """`count` and `count_reward` are for any thread, and take no lock. `take` is the loop's.

    Unless it is `scored`, an outcome's value is not read as a reward.
    """

    def __init__(self, scored: bool = True, prints: Sequence[Fingerprint] = (), salt: str = "") -> None:
        self._scored, self._prints, self._salt = scored, prints, salt
        self._rows = self._taken = 0
        self._due = self._gap = 1  # The number of the next row to sample, and how many rows that stands for.
        self._samples: deque[Sample] = deque()
        self._rewards: deque[tuple[Reward, Reward | None]] = deque()
        self._failures: dict[str, int] = {}
        self._taken_failures: dict[str, int] = {}
        self._latest: dict[str, tuple[Any, ...]] = {}
        self._dice = random.Random(0)  # Users seed the shared one, and expect it to be left alone.

    def count(self, outcomes: Sequence[Any], failures: Sequence[Failure]) -> None:
        """`outcomes` are `Outcome`s, or `Row`s that no caller will read. `failures` are those among them."""
        count = len(outcomes)
        for failure in failures:
            self._failures[failure.kind] = self._failures.get(failure.kind, 0) + 1
            # Not the failure itself, which would keep its result alive.
            self._latest[failure.kind] = failure.type_name, failure.message, failure.id, failure.replica
        rows = self._rows = self._rows + count  # Last, as `take` looks for failures only if this has risen.
        while count and (due := self._due) <= rows:
            self._sample(outcomes[max(due - rows, 1 - count) - 1])
            if (since := due - self._taken) < _EXACT_ROWS:
                self._gap = 1
            else:  # At random, as rewards often repeat with the size of a group.
                self._gap = 1 + int(self._dice.random() * since / _THINNING * 2)
            self._due = due + self._gap

    def _sample(self, outcome: Any) -> None:
        reward = None
        if self._scored and outcome.failure is None:
            try:  # noqa: SIM105 (`suppress` would double the cost)
                reward = reward_of(outcome.value)
            except Exception:  # A row has no value, and that of an outcome is the user's own object.
                pass
        self._samples.append((self._gap, outcome.seconds, outcome.queued_seconds, reward))

    def count_reward(self, value: float, in_place_of: Reward | None = None) -> Reward:
        self._rewards.append((reward := Reward(value), in_place_of))
        return reward

    def take(self, began: float, now: float) -> Tally:
        """What was counted since the last call, at `began`."""
        rows = self._rows
        if rows == self._taken and not self._samples and not self._rewards:
            return Tally()
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        tally = Tally.of(began, now, rows - self._taken, samples)
        for _ in range(len(self._rewards)):
            reward, replaced = self._rewards.popleft()
            reward.at = now
            tally.add_reward(reward.value, now, 1)
            if replaced is not None:
                tally.add_reward(replaced.value, replaced.at, -1)
        self._taken, self._due, self._gap = rows, rows + 1, 1
        for kind, (type_name, message, id, replica) in self._latest.copy().items():
            total = self._failures[kind]
            if count := total - self._taken_failures.get(kind, 0):
                self._taken_failures[kind] = total
                whole = message if type_name in (None, message) else f"{type_name}: {message}"
                text = brief(whole, self._prints, self._salt)
                tally.failures[kind] = Failures(count=count, message=text, id=id, replica=replica, at=now)
        return tally


def brief(text: str, prints: Sequence[Fingerprint] = (), salt: str = "") -> str:
    """Its start, without the secrets of this process or those of `prints`. Half a secret would not be found.

    The environment is searched each time, as a key may be renewed while the job runs.
    """
    text = redact(text, find_secrets(dict(os.environ)))
    longest = max((length for length, _, _ in prints), default=0)
    start = mask(text[: _MOST_SEARCHED_CHARACTERS + longest], prints, salt)
    if len(text) > _MOST_SEARCHED_CHARACTERS + longest:  # The search may have ended within a secret.
        start = start[: max(len(start) - longest, 0)]
    elif len(start) <= _MOST_MESSAGE_CHARACTERS:
        return start
    return start[:_MOST_MESSAGE_CHARACTERS] + "..."
