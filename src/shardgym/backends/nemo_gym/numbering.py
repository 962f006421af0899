"""Giving rows the numbers by which Gym knows a rollout, and its group."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from shardgym.backends.base import RowFailedError, Ticket
from shardgym.backends.nemo_gym.inventory import Route
from shardgym.outcome import Failure

TASK = "_ng_task_index"
ROLLOUT = "_ng_rollout_index"
ROLLOUT_ID = "_ng_rollout_id"
_GROUP = "_ng_group_id"


class _Cohort:
    def __init__(self) -> None:
        self.members: set[asyncio.Timeout] = set()


class Numbering:
    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._running: set[tuple[str, int]] = set()
        self._cohorts: weakref.WeakValueDictionary[int, _Cohort] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def numbered(self, row: Mapping[str, Any], route: Route, ticket: Ticket) -> Iterator[dict[str, Any]]:
        """A copy of the row, for as long as it runs. It keeps the numbers that it has."""
        copy = dict(row)
        has_task, has_place = row.get(TASK) is not None, row.get(ROLLOUT) is not None
        whole = route.cohort == ticket.size
        if route.cohort > 1 and not (whole or has_task or has_place):
            message = (
                f"{', '.join(route.verifiers)} compares {route.cohort} rollouts of one prompt, and this row came in a "
                f"group of {ticket.size}. Pass group_size={route.cohort}, or change num_rollouts_per_prompt."
            )
            raise RowFailedError(Failure("error", message, "IncompleteGroup"))
        if route.cohort > 1 and whole and row.get(_GROUP) is None:
            # A group that has failed would otherwise fail each later one with its task index.
            copy |= {_GROUP: f"{self._job_id}-{ticket.task}", "_ng_group_attempt": 0}
        # With no task index, a verifier gathers a group by its prompt. One index for each row would part them.
        if not has_task and (whole or route.cohort == 1):
            copy[TASK] = ticket.task
        if route.captures and not (has_task and has_place) and row.get(ROLLOUT_ID) is None:
            copy[ROLLOUT_ID] = f"{self._job_id}-{ticket.task}-{ticket.place}"  # Jobs may share the folder.
        if has_place or not has_task or ticket.size > 1:
            copy[ROLLOUT] = row[ROLLOUT] if has_place else ticket.place
            yield copy
            return
        task, place = repr(row[TASK]), 0
        while (task, place) in self._running:
            place += 1
        self._running.add((task, place))
        try:
            yield copy | {ROLLOUT: place}
        finally:
            self._running.remove((task, place))

    @contextlib.asynccontextmanager
    async def together(self, route: Route, ticket: Ticket) -> AsyncIterator[None]:
        """If one row of a group that is scored as a whole fails, the verifier would keep the rest waiting."""
        cohort = self._cohorts.setdefault(ticket.task, _Cohort())
        try:
            async with asyncio.timeout(None) as member:
                cohort.members.add(member)
                try:
                    await asyncio.sleep(0)  # Lets the others join.
                    yield
                except BaseException:
                    for other in cohort.members - {member}:
                        if other.when() is None:
                            other.reschedule(0)
                    raise
                finally:
                    cohort.members.remove(member)
        except TimeoutError:
            if not member.expired():
                raise
            message = (
                f"Another row of its group failed, and {', '.join(route.verifiers)} scores only whole groups."
            )
            raise RowFailedError(Failure("error", message, "IncompleteGroup")) from None
