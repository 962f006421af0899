"""The decisions after a crash."""

from dataclasses import dataclass

MAX_BACKOFF_SECONDS = 30.0
# Deaths that are blamed on rows or on a host cost no restart, unless this many come with no row served in between.
# That leaves room for 64 samples of one deadly prompt, each tried twice.
MOST_DEATHS_IN_A_ROW = 130


@dataclass(frozen=True)
class RestartIn:
    seconds: float


@dataclass(frozen=True)
class GiveUp:
    why: str


class Charges:
    """Which of a replica's deaths count against `max_restarts`: the recent ones, and all since it last served."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._deaths: dict[
            int, tuple[float, bool]
        ] = {}  # When each generation died, and whether that counts.
        self._since_start: set[int] = set()

    def note_start(self) -> None:
        self._since_start.clear()

    def note_death(self, generation: int, now: float, charged: bool) -> None:
        self._deaths.setdefault(generation, (now, charged))
        self._since_start.add(generation)

    def excuse(self, generation: int, now: float) -> None:
        """A row may be blamed before the death is noted."""
        self._deaths[generation] = (now, False)

    def is_excused(self, generation: int) -> bool:
        return not self._deaths[generation][1]

    def count(self, now: float) -> int:
        self._deaths = {
            generation: (at, charged)
            for generation, (at, charged) in self._deaths.items()
            if now - at < self._window_seconds or generation in self._since_start
        }
        return sum(charged for _, charged in self._deaths.values())


def after_death(*, charged: int, limit: int, fruitless: int, excused: bool) -> RestartIn | GiveUp:
    """`charged` deaths count against `limit`. `fruitless` lives have ended in a row without doing any good."""
    if charged > limit:
        return GiveUp(f"it has used up max_restarts ({limit})")
    if excused and fruitless > MOST_DEATHS_IN_A_ROW:
        return GiveUp(f"rows or lost hosts have ended it {fruitless} times, with no row served in between")
    if excused or fruitless <= 1:
        return RestartIn(0.0)
    return RestartIn(min(2.0 ** min(fruitless - 2, 10), MAX_BACKOFF_SECONDS))


def restart_wait_seconds(*, row_timeout: float, start_seconds: float) -> float:
    """How long a row waits while its shard has no replica: its timeout, but long enough for one restart."""
    return max(row_timeout, 2 * start_seconds + 10)
