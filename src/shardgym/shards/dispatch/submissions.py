"""One group that was submitted, and its future."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.reply import Reply
from shardgym.errors import WouldHangError
from shardgym.outcome import Failure, Outcome
from shardgym.pools.callback_thread import CallbackThread
from shardgym.runtime.ledger import Call, Row
from shardgym.runtime.streams import outcome_of
from shardgym.shards.dispatch.sending import UNLOADABLE, Sender
from shardgym.shards.group import Group


class Resolver:
    """The thread that unpickles results and runs futures' callbacks, for one holder. It starts with its first job."""

    def __init__(self, loop_thread: LoopThread) -> None:
        self._loop_thread = loop_thread
        self._thread: CallbackThread | None = None
        self._closed = False

    def hand_over(self, job: Callable[[], None]) -> None:
        """Safe from any thread. It goes through the loop, so that only one thread is ever started."""
        if not self._loop_thread.is_current():
            self._loop_thread.post(self.hand_over, job)
            return
        self._thread = self._thread or CallbackThread()
        self._thread.hand_over(job)
        if self._closed:  # A call that raced with the shutdown.
            self.close()

    def check_may_wait(self) -> None:
        self._loop_thread.check_may_wait()
        if self._thread is not None and self._thread.is_current():
            raise WouldHangError(
                "A callback of a submitted group waits for another future, which the same thread would have to "
                "resolve. Use add_done_callback on that one too, or run_groups."
            )

    def close(self) -> None:
        """Off the loop, this waits a bounded time for the jobs that are left."""
        self._closed = True
        if (thread := self._thread) is not None:
            thread.hand_over(thread.close) if self._loop_thread.is_current() else thread.close()


class _GroupFuture(Reply[Group]):
    """It stays pending while its rows run, as a running future cannot be cancelled."""

    def __init__(self, resolver: Resolver, loop_thread: LoopThread, open_rows: dict[int, Row]) -> None:
        super().__init__(resolver.check_may_wait)
        self._loop_thread = loop_thread
        self._open_rows = open_rows

    def note_wait(self, is_over: Callable[[], bool]) -> None:
        if open_rows := self._open_rows:
            self._loop_thread.demand_time(lambda: not open_rows or is_over())

    def add_done_callback(self, fn: Callable[[Future[Group]], object]) -> None:
        super().add_done_callback(fn)
        self.note_wait(bool)


class Submission(Call):
    def __init__(self, sender: Sender, resolver: Resolver) -> None:
        super().__init__(sender.terms.timeout)
        self.priority = sender.terms.priority
        self._sender = sender
        self._resolver = resolver
        self._future = _GroupFuture(resolver, sender.dispatcher.loop_thread, self.open_rows)

    def send(self, index: int, row: Any) -> Future[Group]:
        self._group = Group(index, row, [])
        future = self._future
        try:
            self._sender.dispatcher.ledger.add(self)
            # Weakly, or a future that is done would keep the holder. Until then, its rows keep this alive.
            Future.add_done_callback(future, functools.partial(_end, weakref.ref(self)))
            if rows := self._sender.open_rows(self, 0, row):
                self._sender.submit(rows)
                self._sender.watch_deadline(self._refuse)
        except BaseException:  # Ctrl-C. Nobody gets the future, so nobody could cancel it.
            self.leave()
            raise
        return future

    def deliver(self, rows: list[Row]) -> None:
        self._resolver.hand_over(lambda: self._take(rows))

    def _take(self, rows: list[Row]) -> None:
        outcomes: list[Outcome] = [outcome_of(row, UNLOADABLE) for row in rows]
        self._sender.explain(self, rows, outcomes)
        self._sender.count(self, rows, outcomes)
        group = self._group
        group.outcomes.extend(outcomes)
        if len(group.outcomes) == self._sender.terms.repeats:
            group.outcomes.sort(key=lambda outcome: outcome.index)
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                self._future.set_result(group)

    def _refuse(self, failure: Failure) -> None:
        if not self.cancelled:
            self.refusal, self.cancelled = failure, True
            self._sender.dispatcher.cancel(self)

    def leave(self) -> None:
        self.cancelled = True
        self._sender.dispatcher.ledger.discard(self)
        if self.open_rows:
            self._sender.dispatcher.cancel(self)
        self._sender.forget_deadline()


def _end(submitted: "weakref.ref[Submission]", future: Future[Group]) -> None:
    if (submission := submitted()) is not None:
        submission.leave()
    if future.cancelled():
        future.set_running_or_notify_cancel()  # For `wait` and `as_completed`.
