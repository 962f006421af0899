"""Counting one holder's outcomes, for `metrics()` and for `shardgym status`."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from shardgym.outcome import FAILURE_KINDS, Outcome
from shardgym.pools.slot import WorkerStatus
from shardgym.runtime.quantiles import spread
from shardgym.status.meter import Meter
from shardgym.status.posting import Reporter

# Quantiles are over this many of the latest items.
_WINDOW = 4096


class Census(NamedTuple):
    """The pool's workers now, with how many of one holder's items wait, and how many workers run the others."""

    workers: list[WorkerStatus]
    queued: int = 0
    busy_workers: int = 0


class PoolMetrics:
    """Safe from any thread. Each change is one step under the GIL, as Ctrl-C could leave a lock locked."""

    def __init__(self) -> None:
        self._items = 0
        self._failures = dict.fromkeys(FAILURE_KINDS, 0)
        self._seconds: deque[float] = deque(maxlen=_WINDOW)
        self._queued_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._reporting: tuple[Meter, Reporter] | None = None

    def report_to(self, reporter: Reporter, name: str) -> None:
        self._reporting = reporter.meter(name), reporter

    def count(self, outcomes: Sequence[Outcome]) -> None:
        count = len(outcomes)
        self._items += count
        failures = [outcome.failure for outcome in outcomes if outcome.failure is not None]
        for failure in failures:
            self._failures[failure.kind] += 1
        self._seconds.extend([outcome.seconds for outcome in outcomes])
        self._queued_seconds.extend([outcome.queued_seconds for outcome in outcomes])
        if self._reporting is not None:
            meter, reporter = self._reporting
            meter.count(outcomes, failures)
            reporter.counted()

    def count_one(self, outcome: Outcome) -> None:
        self._items += 1
        if outcome.failure is not None:
            self._failures[outcome.failure.kind] += 1
        self._seconds.append(outcome.seconds)
        self._queued_seconds.append(outcome.queued_seconds)
        if self._reporting is not None:
            meter, reporter = self._reporting
            meter.count((outcome,), () if outcome.failure is None else (outcome.failure,))
            reporter.counted()

    def flat(self, census: Census) -> dict[str, float]:
        failures = self._failures.copy()
        return {
            "items": self._items,
            "failures": sum(failures.values()),
            **{f"failures/{kind}": count for kind, count in failures.items() if kind != "unroutable"},
            "queue_depth": census.queued,
            "busy_workers": census.busy_workers,
            "ready_workers": sum(worker.state in ("idle", "busy", "leased") for worker in census.workers),
            "restarts": sum(worker.restarts for worker in census.workers),
            **spread("latency", filter(None, self._seconds)),
            **spread("queued", self._queued_seconds),
        }
