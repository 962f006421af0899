"""The decisions after a crash, as pure functions."""

from dataclasses import dataclass

MAX_BACKOFF_SECONDS = 30.0
# Deaths that are blamed on rows cost no restart, unless this many come with no row served in between.
# That leaves room for 64 samples of one deadly prompt, each tried twice.
MOST_DEATHS_IN_A_ROW = 130


@dataclass(frozen=True)
class RestartIn:
    seconds: float


@dataclass(frozen=True)
class GiveUp:
    why: str


def after_death(*, charged: int, limit: int, fruitless: int, excused: bool) -> RestartIn | GiveUp:
    """`charged` deaths count against `limit`. `fruitless` lives have ended in a row without doing any good."""
    if charged > limit:
        return GiveUp(f"it has used up max_restarts ({limit})")
    if excused and fruitless > MOST_DEATHS_IN_A_ROW:
        return GiveUp(f"rows have killed it {fruitless} times, with none served in between")
    if excused or fruitless <= 1:
        return RestartIn(0.0)
    return RestartIn(min(2.0 ** min(fruitless - 2, 10), MAX_BACKOFF_SECONDS))


def restart_wait_seconds(*, row_timeout: float, start_seconds: float) -> float:
    """How long a row waits while its shard has no replica: its timeout, but long enough for one restart."""
    return max(row_timeout, 2 * start_seconds + 10)
