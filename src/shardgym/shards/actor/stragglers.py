"""Rows that have their outcome, as they timed out or were cancelled, but whose work has not ended."""

import asyncio
from collections.abc import Callable, Collection, Mapping

from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import PATIENCE, STUCK_SECONDS
from shardgym.shards.worker.shared_state import EXECUTING, INTERRUPT, STARTED


class Stragglers:
    """One that holds the thread stops all others, so it gets little time. One that only awaits may be
    cleaning up, and a kill would crash its neighbours, so it gets until well after its deadline."""

    def __init__(self, worker: Worker, health_timeout: float, on_stuck: Callable[[str], None]) -> None:
        self._worker = worker
        self._health_timeout = health_timeout
        self._on_stuck = on_stuck
        self._clock = asyncio.get_running_loop().time
        # By the row's number: the value of `_waited` when it was aborted, and its seconds left then.
        self._rows: dict[int, tuple[float, float]] = {}
        # A clock that stands still while a live row holds the thread, as no other can clean up then.
        self._waited = 0.0
        # When, by that clock, it was last not the case that rows wait and none of them runs.
        self._progress_at = 0.0
        self._last_started = 0
        self._hog = (0, 0.0)
        self._last_interrupted = 0

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __contains__(self, number: int) -> bool:
        return number in self._rows

    def add(self, number: int, seconds_left: float) -> None:
        self._rows[number] = (self._waited, max(seconds_left, 0))

    def discard(self, number: int) -> None:
        self._rows.pop(number, None)

    def tick(self, seconds: float, live: Mapping[int, object], overtakers: Collection[int]) -> None:
        """`live` has the rows that still want a result, by number. `overtakers` have begun out of that order."""
        shared = self._worker.shared
        started, executing = shared[STARTED], shared[EXECUTING]
        if executing in self._rows and executing == self._hog[0]:
            self._dislodge(*self._hog)
            return
        self._hog = (executing if executing in self._rows else 0, self._clock())
        if executing in live:
            return
        self._waited += seconds
        one_runs = next(iter(live), 0) <= started or any(number in live for number in overtakers)
        if one_runs or started != self._last_started:
            self._progress_at, self._last_started = self._waited, started
        for number, (since, seconds_left) in self._rows.items():
            overdue = self._waited - since > seconds_left + PATIENCE * self._health_timeout
            in_the_way = self._waited - max(since, self._progress_at) > self._health_timeout
            if (number <= started or number in overtakers) and (overdue or in_the_way):
                self._give_up()
                return

    def _dislodge(self, number: int, since: float) -> None:
        """Interrupt a row that is seen running twice. Kill the worker if that does not end it."""
        if self._clock() - since > STUCK_SECONDS:
            self._give_up()
        elif self._last_interrupted != number:
            self._last_interrupted = self._worker.shared[INTERRUPT] = number
            self._worker.interrupt()

    def _give_up(self) -> None:
        self._rows.clear()
        self._on_stuck(
            "The worker process was killed: a row that had timed out or was cancelled would not stop."
        )
