"""The outcomes of one prompt's repeats."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.outcome import Outcome


@dataclass(frozen=True, eq=False)
class Group:
    """`row` is the caller's own object, and `index` its position. `outcomes` has one for each repeat, in order."""

    index: int
    row: Any = field(repr=False)
    outcomes: list[Outcome]

    @property
    def rewards(self) -> list[float | None]:
        """For each repeat its result's `reward`, or the result if that is a number. None if it failed or has none."""
        return [_reward(outcome.value) if outcome.ok else None for outcome in self.outcomes]

    def __repr__(self) -> str:
        return f"Group(index={self.index}, rewards={self.rewards})"


def _reward(result: Any) -> float | None:
    reward = result.get("reward") if isinstance(result, Mapping) else getattr(result, "reward", result)
    try:
        # `isfinite` refuses text, which `float` would read.
        return float(reward) if getattr(reward, "ndim", 0) == 0 and math.isfinite(reward) else None  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
