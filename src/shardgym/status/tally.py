"""What a holder has counted of one shard or pool, in a form that adds up over holders and travels as JSON."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

RATE_SECONDS = 30
# A row counts half as much for the recent figures once it is this much older.
_HALF_LIFE_SECONDS = 30.0
# Latencies are counted in bins, each this many times the one before.
_BIN_RATIO = 1.04
_LEAST_SHARE = 1e-6


class Failures(TypedDict):
    """Those of one kind. The rest is of the latest."""

    count: int
    message: str
    id: str | None
    replica: int | None
    at: float


# How many rows it stands for, its seconds, its queued seconds, and its reward.
Sample = tuple[int, float, float, float | None]


@dataclass
class Tally:
    """Times are wall times. The `recent_` sums are as of `at`, and fade as newer rows come."""

    began: float = 0.0
    at: float = 0.0
    rows: int = 0
    failures: dict[str, Failures] = field(default_factory=dict)
    rows_by_second: dict[str, float] = field(default_factory=dict)
    rewards: float = 0.0
    reward_sum: float = 0.0
    is_sampled: bool = False
    recent_latencies: dict[str, float] = field(default_factory=dict)
    recent_rows: float = 0.0
    recent_queued_sum: float = 0.0
    recent_rewards: float = 0.0
    recent_reward_sum: float = 0.0

    @classmethod
    def of(cls, began: float, at: float, rows: int, samples: Iterable[Sample]) -> "Tally":
        """The rows that ended between two times."""
        began = min(max(began, at - RATE_SECONDS), at - 0.001)
        tally = cls(began, at, rows)
        for second in range(math.floor(began), math.ceil(at)):
            overlap = min(second + 1, at) - max(second, began)
            tally.rows_by_second[str(second)] = rows * overlap / (at - began)
        bins = tally.recent_latencies
        for weight, seconds, queued_seconds, reward in samples:
            tally.recent_rows += weight
            tally.recent_queued_sum += weight * queued_seconds
            if seconds > 0:  # A row that never began has no latency.
                name = str(round(math.log(seconds, _BIN_RATIO)))
                bins[name] = bins.get(name, 0) + weight
            if reward is not None:
                tally.rewards += weight
                tally.reward_sum += weight * reward
                tally.is_sampled |= weight > 1
        tally.recent_rewards, tally.recent_reward_sum = tally.rewards, tally.reward_sum
        return tally

    def add_reward(self, reward: float, at: float, count: int) -> None:
        """With a `count` of -1, it takes back one that was added at that time."""
        recent = count * 0.5 ** (max(self.at - at, 0) / _HALF_LIFE_SECONDS)
        self.rewards += count
        self.reward_sum += count * reward
        self.recent_rewards += recent
        self.recent_reward_sum += recent * reward

    def add(self, other: "Tally") -> None:
        if not other.at:
            return
        at = max(self.at, other.at)
        ours, theirs = (0.5 ** ((at - each.at) / _HALF_LIFE_SECONDS) for each in (self, other))
        self.began, self.at = min(self.began, other.began) if self.at else other.began, at
        self.rows += other.rows
        self.rewards += other.rewards
        self.reward_sum += other.reward_sum
        self.is_sampled |= other.is_sampled
        for kind, failures in other.failures.items():
            known = self.failures.get(kind, failures)
            self.failures[kind] = (failures if failures["at"] >= known["at"] else known).copy()
            self.failures[kind]["count"] = failures["count"] + (0 if known is failures else known["count"])
        seconds = _summed(self.rows_by_second, 1, other.rows_by_second, 1)
        self.rows_by_second = {
            name: rows for name, rows in seconds.items() if int(name) >= at - RATE_SECONDS - 1
        }
        self.recent_rows = ours * self.recent_rows + theirs * other.recent_rows
        self.recent_queued_sum = ours * self.recent_queued_sum + theirs * other.recent_queued_sum
        self.recent_rewards = ours * self.recent_rewards + theirs * other.recent_rewards
        self.recent_reward_sum = ours * self.recent_reward_sum + theirs * other.recent_reward_sum
        bins = _summed(self.recent_latencies, ours, other.recent_latencies, theirs)
        least = _LEAST_SHARE * sum(bins.values())
        self.recent_latencies = {name: weight for name, weight in bins.items() if weight > least}

    def rate(self, known_until: float) -> float:
        """Rows a second. Holders have reported all that ended before `known_until`, and some what came after."""
        until = max(self.at, known_until)
        since = math.ceil(until) - RATE_SECONDS
        rows = sum(rows for second, rows in self.rows_by_second.items() if int(second) >= since)
        return rows / max(until - max(since, self.began), 1.0)

    def latency(self, share: float) -> float | None:
        """The time within which this share of the recent rows ran."""
        left = share * sum(self.recent_latencies.values())
        for power in sorted(map(int, self.recent_latencies)):
            if (left := left - self.recent_latencies[str(power)]) <= 0:
                return float(_BIN_RATIO**power)
        return None


def _summed(a: dict[str, float], a_factor: float, b: dict[str, float], b_factor: float) -> dict[str, float]:
    return {name: a.get(name, 0) * a_factor + b.get(name, 0) * b_factor for name in a | b}
