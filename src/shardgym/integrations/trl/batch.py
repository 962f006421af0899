"""What TRL passes to a reward function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardgym.integrations.masking import Score, failure_counts
from shardgym.integrations.trl.samples import without_row
from shardgym.outcome import Failure

# The column in which a rollout function hands on each sample's `Played`.
PLAYED = "shardgym_played"
_NO_COLUMNS = frozenset({"prompts", "completions", "completion_ids", "environments", PLAYED})


@dataclass(frozen=True)
class Played:
    """The score that a sample got as it was generated, in a rollout or an episode on `gym`."""

    gym: Any = field(repr=False)
    score: Score


class Batch:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.completions: Sequence[Any] = arguments["completions"]
        self.size = len(self.completions)
        self.environments: Sequence[Any] = arguments.get("environments") or [None] * self.size
        self.arguments = dict(arguments)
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

    @property
    def trainer(self) -> Any:
        """None if the caller is no trainer."""
        return getattr(self.arguments.get("log_metric"), "__self__", None)

    def log_failures(self, failures: Sequence[Failure | None]) -> None:
        """As shares of the batch, since TRL takes the mean over processes and steps."""
        if (log_metric := self.arguments.get("log_metric")) is not None and self.size:
            for name, count in failure_counts(failures).items():
                log_metric(f"shardgym/{name}", count / self.size)
