"""The last word on a row: what its models make of it, what it says of the replica, and its entry in the log."""

import asyncio
from collections.abc import Callable

from shardgym.outcome import NOT_SUPPORTED, Failure
from shardgym.shards.actor.arrivals import Arrival
from shardgym.shards.actor.failure_streaks import FailureStreaks
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.gateway.gateway import Gateway
from shardgym.shards.messages import Death
from shardgym.shards.worker.shared_state import CALL_KEYS

_OWN_FAILURES = ("error", "timeout", "masked")


class Verdicts:
    """`clean` takes the secrets out of a failure. `on_unfit(why)` asks for the generation's end."""

    def __init__(
        self,
        worker: Worker,
        gateway: Gateway,
        health_timeout: float,
        clean: Callable[[Failure], Failure],
        on_unfit: Callable[[str], object],
    ) -> None:
        self.streaks = FailureStreaks(health_timeout)
        self._worker = worker
        self._gateway = gateway
        self._clean = clean
        self._on_unfit = on_unfit
        self._clock = asyncio.get_running_loop().time

    def review(
        self, number: int, arrival: Arrival, failure: Failure | None, seconds: float
    ) -> Failure | None:
        """The row's true failure, given what its models did. It has yet to be `recorded`."""
        route, marks = arrival.routes[at := number - arrival.first], arrival.fingerprints
        fingerprint = marks[at] if at < len(marks) else None
        failure, by_models = self._gateway.review(number, route, failure, seconds)
        if failure is None:
            self.streaks.note_success(route, fingerprint)
        elif not by_models and failure.kind in _OWN_FAILURES and failure.type_name != NOT_SUPPORTED:
            timeout = failure.kind == "timeout"
            if count := self.streaks.note_failure(route, fingerprint, arrival.first, timeout, self._clock()):
                why = f"Its last {count} rows for {route} all failed, and no model is the cause."
                self._on_unfit(f"{why} The last: {failure}")
        return failure

    def recorded(self, key: int, failure: Failure, seconds: float) -> Failure:
        """Log the failure, and return it, without secrets."""
        self._worker.log_failure(key, failure := self._clean(failure), seconds)
        return failure

    def record_death(self, death: Death, keys: dict[int, int], executing: int) -> None:
        """For the rows that had begun, by number, and the calls of episodes. Only the first entry quotes the log."""
        shared = self._worker.shared
        calls = [key for key in shared[CALL_KEYS:].tolist() if key]
        shared[CALL_KEYS:] = memoryview(bytes(shared[CALL_KEYS:].nbytes)).cast("q")
        reason, culprit = death.reason, keys.get(executing)
        for key in sorted([*keys.values(), *calls], key=lambda key: key != culprit):
            blame = "Its code was running. " * (key == culprit)
            self._worker.log_failure(key, Failure("crashed", blame + reason), None)
            reason = reason.partition(" The end of ")[0].partition("\n")[0]
