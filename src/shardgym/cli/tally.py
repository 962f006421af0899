"""Rewards and failures of a set of rows, for the tables that the commands print."""

import numbers
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

COLUMNS = ("Rows", "Mean reward", "Failures")
_NOT_FINITE = ("nan", "inf", "-inf")  # As an output file has them.


@dataclass
class Tally:
    """The mean is over rows that have a reward. A failure is never one of them."""

    rows: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0
    not_finite: int = 0
    failures: Counter[str] = field(default_factory=Counter)

    def add_value(self, value: Any) -> None:
        self.rows += 1
        reward: Any = value.get("reward") if isinstance(value, Mapping) else value
        is_number = issubclass(type(reward), numbers.Real)
        if is_number and abs(reward) <= sys.float_info.max:
            self.rewarded += 1
            self.reward_sum += float(reward)
        elif is_number or (isinstance(reward, str) and reward in _NOT_FINITE):
            self.not_finite += 1

    def add_failure(self, kind: str) -> None:
        self.rows += 1
        self.failures[kind] += 1

    def add_tally(self, other: "Tally") -> None:
        self.rows += other.rows
        self.rewarded += other.rewarded
        self.reward_sum += other.reward_sum
        self.not_finite += other.not_finite
        self.failures.update(other.failures)

    def cells(self) -> list[str]:
        mean = f"{self.reward_sum / self.rewarded:.3f}" if self.rewarded else "-"
        return [
            str(self.rows),
            f"{mean} (and {self.not_finite} not finite)" if self.not_finite else mean,
            ", ".join(f"{n} {kind}" for kind, n in sorted(self.failures.items(), key=_commonest)) or "0",
        ]


def _commonest(entry: tuple[str, int]) -> tuple[int, str]:
    return -entry[1], entry[0]
