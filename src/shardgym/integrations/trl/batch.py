"""What TRL passes to a reward function, and what goes back to its metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardgym.errors import OutcomeError, ShardConfigError
from shardgym.integrations.masking import FailureStreak, Score, failure_counts
from shardgym.integrations.prompts import Message
from shardgym.integrations.trl.samples import without_row

# The column in which a rollout function hands on each sample's `Played`.
PLAYED = "shardgym_played"
_NO_COLUMNS = frozenset({"prompts", "completions", "completion_ids", "environments", PLAYED})
_MOST_WASTED_BATCHES = 5


@dataclass(frozen=True)
class Played:
    """The score that a sample got as it was generated, in a rollout or an episode on `gym`.

    A rollout of several turns has them as `messages`. TRL would give scorers all their tokens as the model's text.
    """

    gym: Any = field(repr=False)
    score: Score
    messages: list[Message] | None = None


class Batch:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.completions: Sequence[Any] = arguments["completions"]
        self.size = len(self.completions)
        self.environments: Sequence[Any] = arguments.get("environments") or [None] * self.size
        self.arguments = dict(arguments)
        if played := arguments.get(PLAYED):
            pairs = zip(played, self.completions, strict=True)
            self.completions = self.arguments["completions"] = [each.messages or own for each, own in pairs]
        if (prompts := arguments.get("prompts")) is not None:
            self.arguments["prompts"] = list(map(without_row, prompts))

    def sample(self, index: int) -> dict[str, Any]:
        """Its `prompt`, and the data set's columns."""
        columns = {
            name: values[index]
            for name, values in self.arguments.items()
            if name not in _NO_COLUMNS and isinstance(values, list) and len(values) == self.size
        }
        prompts = self.arguments.get("prompts")
        return columns if prompts is None else {"prompt": prompts[index], **columns}

    def require_no_functions_but(self, ours: int) -> None:
        """TRL sums None as 0 beside any other source's reward, which would penalize a sample for our failure."""
        trainer = getattr(self.arguments.get("log_metric"), "__self__", None)
        # TRL adds one of its own, which calls the environments.
        count = sum(
            not getattr(function, "__qualname__", "").endswith(".__init__.<locals>.get_reward")
            for function in getattr(trainer, "reward_funcs", ())
        )
        if count > ours:
            raise ShardConfigError(
                f"Of the trainer's {count} reward functions, {count - ours} would still score a failed sample, so it "
                "would not be masked. Pass all through one call: reward_funcs(gym, format_reward), or "
                "rollouts(gym, format_reward)."
            )


class FailureLog:
    """Passes failures to TRL's metrics, and ends a run that learns nothing."""

    def __init__(self, give_up_after: float | None) -> None:
        self._streak = FailureStreak(give_up_after)
        self._wasted_batches: int | None = 0  # None once a sample has been scored.

    def note(self, batch: Batch, scores: Sequence[Score | None]) -> None:
        """Raises `ShardGymError`. It logs shares, as TRL takes the mean over processes and steps."""
        if (log_metric := batch.arguments.get("log_metric")) is None or not scores:
            return
        for name, count in failure_counts(score.failure for score in scores if score).items():
            log_metric(f"shardgym/{name}", count / batch.size)
        failures = [score.failure if score else None for score in scores]
        for failure in failures if all(failures) else [None]:
            self._streak.note(failure)
        masked = [score for score in scores if score and score.reward is None]
        if self._wasted_batches is None or len(masked) < len(scores):
            self._wasted_batches = None
            return
        self._wasted_batches += 1
        if self._wasted_batches >= _MOST_WASTED_BATCHES:
            raise OutcomeError(
                f"Every sample of the first {self._wasted_batches} batches failed, so nothing is learnt. "
                f"The last: {masked[-1].failure}"
            )
