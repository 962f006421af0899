"""The one masking rule: a failed sample gets no advantage, and does not move its peers' mean."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardgym.config import arguments
from shardgym.config.fields import did_you_mean, is_number, shown
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.outcome import FAILURE_KINDS, NOT_SUPPORTED, Failure, Outcome, reward_mask, reward_of

logger = logging.getLogger(__name__)

_GIVE_UP_SECONDS = 600.0
_GIVE_UP_FAILURES = 256


@dataclass(frozen=True)
class Score:
    """A sample with no `reward` is masked. One with a reward and a `failure` was scored by `on_failure`."""

    reward: float | None
    failure: Failure | None = None


class MaskingRule:
    """Turns outcomes into scores. `on_failure` has the reward for each kind of failure that is not to be masked.

    The first failure of each sort is logged, as a trainer's metrics hold only counts. Raises `ShardConfigError`.
    """

    def __init__(self, on_failure: Mapping[str, float] | None = None) -> None:
        if on_failure is not None and not isinstance(on_failure, Mapping):
            raise ShardConfigError(
                f"on_failure must be a mapping such as {{'timeout': 0.0}}, not {shown(on_failure)}."
            )
        self._rewards = {kind: _checked(kind, reward) for kind, reward in (on_failure or {}).items()}
        self._logged: set[tuple[str, str | None]] = set()

    def score(self, outcome: Outcome) -> Score:
        return self.of_result(outcome.value) if outcome.failure is None else self.of_failure(outcome.failure)

    def of_result(self, result: object) -> Score:
        """A result is a number, or has one as its `reward`. Any other is a failure."""
        if (reward := reward_of(result)) is not None:
            return Score(reward)
        message = f"Got {result!r:.200} for a reward. Give a number, or a dict with one as its `reward`."
        failure = reward_mask(result if isinstance(result, Mapping) else {"reward": result})
        return self.of_failure(failure or Failure("error", message, "InvalidReward"))

    def of_failure(self, failure: Failure, *, has_answered: bool = True) -> Score:
        """`on_failure` is for what an answer may have caused: not what came before it, or an env cannot do at all."""
        is_scored = has_answered and failure.type_name != NOT_SUPPORTED
        reward = self._rewards.get(failure.kind) if is_scored else None
        if (sort := (failure.kind, failure.type_name)) not in self._logged:
            self._logged.add(sort)
            fate = "is masked" if reward is None else f"gets the reward {reward}"
            logger.warning("A sample %s, and further ones like it are only counted: %r", fate, str(failure))
        return Score(reward, failure)


def _checked(kind: str, reward: float) -> float:
    if kind not in FAILURE_KINDS:
        raise ShardConfigError(
            f"on_failure: {shown(kind)} is none of the kinds {', '.join(FAILURE_KINDS)}."
            + did_you_mean(kind, FAILURE_KINDS)
        )
    if not is_number(reward):
        raise ShardConfigError(
            f"on_failure.{kind} must be a finite number, not {shown(reward)}. Leave it out to mask that kind."
        )
    return float(reward)


class FailureStreak:
    """Masking must not hide that a run has stopped learning. Raises `ShardConfigError`."""

    def __init__(self, give_up_after: float | None = None, counted: str = "samples") -> None:
        self._counted = counted
        seconds = _GIVE_UP_SECONDS if give_up_after is None else give_up_after
        self._give_up_seconds = arguments.positive("give_up_after", seconds)
        self._count = 0
        self._since = 0.0

    def note(self, failure: Failure | None) -> None:
        """For each that is counted. Raises `ShardGymError` once nothing but failures have come for too long."""
        now = time.monotonic()
        if not self._count:
            self._since = now
        self._count = 0 if failure is None else self._count + 1
        if self._count >= _GIVE_UP_FAILURES and now - self._since >= self._give_up_seconds:
            raise ShardGymError(
                f"All of the last {self._count} {self._counted} have failed, over {now - self._since:.0f} s. "
                f"Remove the cause, or raise give_up_after. The last one: {failure}"
            )


def with_peers_mean(rewards: Sequence[float | None]) -> list[float]:
    """One group's rewards, for a trainer that counts masked samples in the mean. With no good peer they are 0."""
    good = [reward for reward in rewards if reward is not None]
    mean = math.fsum(good) / len(good) if good else 0.0
    return [mean if reward is None else reward for reward in rewards]


def failure_counts(failures: Iterable[Failure | None]) -> dict[str, float]:
    """`failures` and `failures/<kind>`. Every key is always there, as trainers join metrics key by key."""
    counts = Counter(failure.kind for failure in failures if failure is not None)
    by_kind = {f"failures/{kind}": float(counts[kind]) for kind in FAILURE_KINDS}
    return {"failures": float(counts.total()), **by_kind}
