"""The ways to run rows on shards. Each is a thin layer over the one dispatcher."""

import abc
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

from shardgym.backends.base import Verification
from shardgym.cluster.loop_thread import LoopThread
from shardgym.outcome import Outcome
from shardgym.shards.dispatch.arguments import Terms, check_rows, verifications
from shardgym.shards.dispatch.rollouts import Groups, Rollouts
from shardgym.shards.dispatch.sending import Sender
from shardgym.shards.dispatch.submissions import Resolver, Submission
from shardgym.shards.group import Group


class RowCalls(abc.ABC):
    """The part of a `ShardSet` that takes rows."""

    def __init__(self, loop_thread: LoopThread) -> None:
        self._resolver = Resolver(loop_thread)
        self._submissions = itertools.count()

    @abc.abstractmethod
    def _sender(self, terms: Terms) -> Sender:
        """Raises `ClosedError` after `shutdown`."""

    def run_rollouts(
        self,
        rows: Iterable[Any],
        *,
        timeout: float | None = None,
        route: str | None = None,
        group_size: int = 1,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
        max_pending: int | None = None,
    ) -> Generator[Outcome, None, None]:
        """Yield one outcome for each row, in completion order. Leaving early cancels the rest.

        `timeout` counts from a row's start, and defaults to `rollout_timeout`. `route` is for rows that name
        none. Each `group_size` consecutive rows go to one replica. A group that crashed is run again up to
        `retries` times. A higher `priority` goes first. `deadline` counts from this call, and fails what is left
        as `timeout`. At most `max_pending` rows have been read and not yet yielded.
        Raises `ShardConfigError` for a bad argument, and `ClosedError` after `shutdown`.
        """
        check_rows(rows)
        terms = Terms.checked(timeout, route, retries, priority, deadline, max_pending, group_size=group_size)
        return Rollouts(self._sender(terms), rows).outcomes()

    def arun_rollouts(
        self,
        rows: Iterable[Any] | AsyncIterable[Any],
        *,
        timeout: float | None = None,
        route: str | None = None,
        group_size: int = 1,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
        max_pending: int | None = None,
    ) -> AsyncGenerator[Outcome, None]:
        """`run_rollouts` for `async for`. The rows may come from an async iterable too."""
        check_rows(rows, allow_async=True)
        terms = Terms.checked(timeout, route, retries, priority, deadline, max_pending, group_size=group_size)
        return Rollouts(self._sender(terms), rows).async_outcomes()

    def run_groups(
        self,
        rows: Iterable[Any],
        *,
        repeats: int = 1,
        timeout: float | None = None,
        route: str | None = None,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
        max_pending: int | None = None,
    ) -> Generator[Group, None, None]:
        """Run each row `repeats` times on one replica, and yield whole groups, in completion order.

        `max_pending` counts groups. All else is as for `run_rollouts`.
        """
        check_rows(rows)
        terms = Terms.checked(timeout, route, retries, priority, deadline, max_pending, repeats=repeats)
        return Groups(self._sender(terms), rows).outcomes()

    def arun_groups(
        self,
        rows: Iterable[Any] | AsyncIterable[Any],
        *,
        repeats: int = 1,
        timeout: float | None = None,
        route: str | None = None,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
        max_pending: int | None = None,
    ) -> AsyncGenerator[Group, None]:
        """`run_groups` for `async for`. The rows may come from an async iterable too."""
        check_rows(rows, allow_async=True)
        terms = Terms.checked(timeout, route, retries, priority, deadline, max_pending, repeats=repeats)
        return Groups(self._sender(terms), rows).async_outcomes()

    def submit(
        self,
        row: Any,
        *,
        repeats: int = 1,
        timeout: float | None = None,
        route: str | None = None,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
    ) -> Future[Group]:
        """A future of one group, as `run_groups` gives it. Its `index` counts this holder's submissions.

        It never holds an exception. `cancel()` works from any thread until it is done, and ends the work.
        """
        sender = self._sender(Terms.checked(timeout, route, retries, priority, deadline, repeats=repeats))
        return Submission(sender, self._resolver).send(next(self._submissions), row)

    async def asubmit(
        self,
        row: Any,
        *,
        repeats: int = 1,
        timeout: float | None = None,
        route: str | None = None,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
    ) -> Group:
        """The group of `submit`. Cancelling the task ends the work."""
        sender = self._sender(Terms.checked(timeout, route, retries, priority, deadline, repeats=repeats))
        index = next(self._submissions)
        async with contextlib.aclosing(Groups(sender, [row]).async_outcomes()) as groups:
            return Group(index, row, (await anext(groups)).outcomes)

    def verify(
        self,
        rows: Iterable[Any],
        completions: Iterable[Any],
        *,
        timeout: float | None = None,
        route: str | None = None,
        group_size: int = 1,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
    ) -> list[Outcome]:
        """Score a completion for each row, with no call to the policy. The outcomes are in input order.

        A completion is text, a list of chat messages, or a Responses object. All else is as for `run_rollouts`.
        """
        terms = Terms.checked(timeout, route, retries, priority, deadline, group_size=group_size)
        asked = verifications(rows, completions)
        with contextlib.closing(Rollouts(self._sender(terms), asked).outcomes()) as outcomes:
            return _in_order(list(outcomes), asked)

    async def averify(
        self,
        rows: Iterable[Any],
        completions: Iterable[Any],
        *,
        timeout: float | None = None,
        route: str | None = None,
        group_size: int = 1,
        retries: int = 0,
        priority: float = 0,
        deadline: float | None = None,
    ) -> list[Outcome]:
        """`verify`, to be awaited. Cancelling the task ends the work."""
        terms = Terms.checked(timeout, route, retries, priority, deadline, group_size=group_size)
        asked = verifications(rows, completions)
        async with contextlib.aclosing(Rollouts(self._sender(terms), asked).async_outcomes()) as outcomes:
            return _in_order([outcome async for outcome in outcomes], asked)


def _in_order(outcomes: list[Outcome], asked: list[Verification]) -> list[Outcome]:
    outcomes.sort(key=lambda outcome: outcome.index)
    for outcome, verification in zip(outcomes, asked, strict=True):
        outcome.row = verification.row
    return outcomes
