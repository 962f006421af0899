"""The decisions after a crash, as pure functions."""

from dataclasses import dataclass

MAX_BACKOFF_SECONDS = 30.0
# Deaths that are blamed on rows cost no restart, unless this many come with no row served in between.
# That leaves room for 64 samples of one deadly prompt, each tried twice.
MOST_DEATHS_IN_A_ROW = 130
# Suspects are retried in this many parts, to find the one that kills.
_PARTS = 8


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


def is_poison(*, strikes: int, cohort: int, proven: bool) -> bool:
    """Whether a group has shown that it kills replicas.

    It has been suspected in `strikes` deaths, the last with `cohort` groups in all. `proven` says that its
    own code caused that one.
    """
    return strikes >= (2 if proven else 3) and cohort == 1


def company_allowed(*, strikes: int, cohort: int, proven: bool) -> int | None:
    """How many suspects may share a replica, with no other rows, at a group's next try. None: no limit.

    One death is most likely none of the rows' doing, and should not slow them down.
    """
    if strikes == 0 or (strikes == 1 and not proven):
        return None
    return max(1, cohort // _PARTS)


def restart_wait_seconds(*, row_timeout: float, start_seconds: float) -> float:
    """How long a row waits while its shard has no replica: its timeout, but long enough for one restart."""
    return max(row_timeout, 2 * start_seconds + 10)
