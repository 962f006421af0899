"""What each kind of call does on its caller's thread: route and pickle rows, keep its deadline, count outcomes."""

import asyncio
from collections.abc import Callable
from typing import Any

from shardgym.backends.base import Verification
from shardgym.backends.routing import NoRouteError, Router
from shardgym.outcome import Failure, Outcome
from shardgym.runtime.ledger import Call, Row, fail
from shardgym.runtime.timeouts import explained
from shardgym.shards.dispatch.arguments import Terms
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.shards.dispatch.records import Group, ShardRow
from shardgym.shipping import dumps, failure_of

UNLOADABLE = "The result cannot cross between processes"
_QUEUED = "It was still waiting for a replica to have room."
_SENT = "It was on its replica. With a timeout too, a row that runs long says what it waits for."


class Sender:
    """For one call. `holder` is kept alive meanwhile, as it lets go when collected."""

    def __init__(self, dispatcher: Dispatcher, router: Router, terms: Terms, holder: object) -> None:
        self.dispatcher = dispatcher
        self.terms = terms
        #: If set, each row's wait counts from this time, and not from when it is read.
        self.all_given_at: float | None = None
        self._router = router
        self._route, self._repeats, self._retries = terms.route, terms.repeats, terms.retries
        self._holder = holder
        self._due = None if terms.deadline is None else dispatcher.clock() + terms.deadline
        self._timer: asyncio.TimerHandle | None = None

    def open_rows(self, call: Call, index: int, value: Any) -> list[ShardRow]:
        """A row for each repeat, numbered from `index` on. None if they have failed already."""
        shard = route = None
        repeats = self._repeats
        try:
            shard, route = self._router.find(value.row if type(value) is Verification else value, self._route)
            if (failure := call.refusal) is None:
                payload = dumps(value, "row")
                if repeats == 1:
                    return [ShardRow(call, index, payload, 0, shard, route)]
                return [ShardRow(call, index + place, payload, 0, shard, route) for place in range(repeats)]
        except NoRouteError as error:
            failure = Failure("unroutable", str(error))
        except BaseException as error:
            failure = failure_of(error, "The row cannot cross between processes")
        rows = [Row(call, index + place, b"", 0, shard, route) for place in range(repeats)]
        if failure is call.refusal:
            for row in rows:
                row.failure = failure
                if self.all_given_at is not None:
                    row.queued_seconds = self.dispatcher.clock() - self.all_given_at
            self.dispatcher.count(rows)
        fail(rows, failure)
        return []

    def submit(self, rows: list[ShardRow]) -> None:
        since = self.dispatcher.clock() if self.all_given_at is None else self.all_given_at
        self.dispatcher.submit(Group(rows, self._retries, since))

    def count(self, call: Call, rows: list[Row], outcomes: list[Outcome]) -> None:
        """Rows that got the refusal were counted then, as their caller may never come for them."""
        if call.refusal is not None:
            outcomes = [
                out for row, out in zip(rows, outcomes, strict=True) if row.failure is not call.refusal
            ]
        self.dispatcher.count(outcomes)

    def explain(self, call: Call, rows: list[Row], outcomes: list[Outcome]) -> None:
        """Say where the call's deadline found each row."""
        if call.refusal is not None and call.refusal.kind == "timeout":
            for row, outcome in zip(rows, outcomes, strict=True):
                if row.failure is call.refusal and outcome.failure is not None:
                    outcome.failure = explained(outcome.failure, _QUEUED if row.replica is None else _SENT)

    def watch_deadline(self, refuse: Callable[[Failure], None]) -> None:
        if (due := self._due) is None:
            return
        message = (
            f"No result within the call's deadline of {self.terms.deadline:g} s, which includes queue time."
        )
        failure = Failure(
            "timeout", f"{message} Raise deadline or priority, or add replicas.", "TimeoutError"
        )
        loop_thread = self.dispatcher.loop_thread

        def set_timer() -> None:
            self._timer = loop_thread.loop.call_at(due, refuse, failure)

        if self.dispatcher.clock() >= due:
            refuse(failure)
        else:
            loop_thread.post(set_timer)

    def forget_deadline(self) -> None:
        if self._due is not None:
            self.dispatcher.loop_thread.post(self._cancel_timer)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
