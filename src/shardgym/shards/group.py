"""The outcomes of one prompt's repeats."""

from dataclasses import dataclass, field
from typing import Any

from shardgym.outcome import Outcome, reward_of


@dataclass(frozen=True, eq=False)
class Group:
    """`row` is the caller's own object, and `index` its position. `outcomes` has one for each repeat, in order."""

    index: int
    row: Any = field(repr=False)
    outcomes: list[Outcome]

    @property
    def rewards(self) -> list[float | None]:
        """For each repeat its result's `reward`, or the result if that is a number. None if it failed or has none."""
        return [reward_of(outcome.value) if outcome.ok else None for outcome in self.outcomes]

    def __repr__(self) -> str:
        return f"Group(index={self.index}, rewards={self.rewards})"
