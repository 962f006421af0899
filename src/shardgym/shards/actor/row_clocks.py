"""Each running row's clock. It stands still during a pause, and while other rows' code blocks the worker."""

import asyncio
from collections.abc import Callable

from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import MOST_STRETCH

_LEAST_CREDIT_SECONDS = 0.1


class RowClocks:
    """Rows are known by their numbers. `on_due(number)` is called when one's time is up."""

    def __init__(self, tasks: Tasks, on_due: Callable[[int], None]) -> None:
        self._tasks = tasks
        self._on_due = on_due
        self._now = asyncio.get_running_loop().time
        self.timers: dict[int, asyncio.TimerHandle] = {}
        self._stopped: dict[int, float] | None = None  # The seconds that each has left.
        # Seconds for which rows have blocked the worker: all of them, and the one that does so now.
        self._blocked = 0.0
        self._blocker = (0, 0.0)
        self._sampled_at = 0.0
        # For each row: the part of `_blocked` that is not owed to it, and the most that it may still get.
        self._accounts: dict[int, tuple[float, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._accounts)

    @property
    def run(self) -> bool:
        return self._stopped is None

    def start(self, number: int, seconds: float) -> None:
        self._accounts[number] = self._blocked, (MOST_STRETCH - 1) * seconds
        self.set(number, seconds)

    def set(self, number: int, seconds: float) -> None:
        if self._stopped is None:
            self.timers[number] = self._tasks.call_later(seconds, self._ring, number)
        else:
            self._stopped[number] = seconds

    def drop(self, number: int) -> float | None:
        """The seconds that the row had left, if its clock had started. Below 0 if it was due."""
        if number not in self._accounts:
            return None
        credit = self._credit(number)
        del self._accounts[number]
        if self._stopped is not None:
            return self._stopped.pop(number, 0.0) + credit
        timer = self.timers.pop(number)
        timer.cancel()
        return timer.when() - self._now() + credit

    def let_run(self, run: bool) -> None:
        if run and self._stopped is not None:
            left, self._stopped = self._stopped, None
            for number, seconds in left.items():
                self.set(number, seconds)
        elif not run and self._stopped is None:
            self._stopped = {number: max(t.when() - self._now(), 0) for number, t in self.timers.items()}
            while self.timers:
                self.timers.popitem()[1].cancel()

    def sample(self, executing: int) -> None:
        """Take a look at which row's code runs. Only one that is seen twice running has blocked the others."""
        now = self._now()
        seconds, self._sampled_at = now - self._sampled_at, now
        blocker, so_far = self._blocker
        if executing and executing == blocker:
            # Between the looks before and after, a step runs for one more interval on average.
            self._blocker = blocker, so_far + (seconds if so_far else 2 * seconds)
            return
        # Only now: behind a step that never ends, the others' deadlines have to hold.
        self._blocked += so_far
        if so_far and blocker in self._accounts:
            settled, most = self._accounts[blocker]
            self._accounts[blocker] = settled + so_far, most
        self._blocker = executing, 0.0

    def _credit(self, number: int) -> float:
        settled, most = self._accounts[number]
        return min(self._blocked - settled, most)

    def _ring(self, number: int) -> None:
        if (credit := self._credit(number)) >= _LEAST_CREDIT_SECONDS:
            self._accounts[number] = self._blocked, self._accounts[number][1] - credit
            self.set(number, credit)
        else:
            self._on_due(number)
