"""Rows whose time has run out. Each one's timeout is held back for a moment, to say what the row was waiting for."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import explained, held_at, stood_at
from shardgym.shards.actor.arrivals import Arrival
from shardgym.shards.actor.verdicts import Verdicts
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import INQUIRY_SECONDS, Located
from shardgym.shards.worker.shared_state import EXECUTING, LOCATE

# A worker that has not answered by then is taken to be in C.
_ANSWER_SECONDS = 0.1
_MOST_SECONDS = _ANSWER_SECONDS + INQUIRY_SECONDS + 0.05


@dataclass
class _Late:
    arrival: Arrival
    timeout: Failure
    models: str
    found: Located | None = None
    is_told: asyncio.Event = field(default_factory=asyncio.Event)


class LateRows:
    """Their work is being ended meanwhile, and their clients still expect them.

    `name(number)` gives the words for another row.
    """

    def __init__(self, worker: Worker, tasks: Tasks, verdicts: Verdicts, name: Callable[[int], str]) -> None:
        self._worker = worker
        self._tasks = tasks
        self._verdicts = verdicts
        self._name = name
        self._rows: dict[int, _Late] = {}
        self._heard = 0

    def add(self, number: int, arrival: Arrival, timeout: Failure, models: str) -> None:
        """The worker has been sent `Locate`. `models` is what the gateway knows."""
        late = self._rows[number] = _Late(arrival, timeout, models)
        if self._worker.shared[EXECUTING] == number:  # It will not read that while the row blocks it.
            self._worker.shared[LOCATE] = number
            self._worker.interrupt()
        self._tasks.spawn(self._explain(number, late))

    def take(self, found: Located) -> None:
        self._heard += 1
        if (late := self._rows.get(found.number)) is not None:
            late.found = found
            if found.is_final:
                self._answer(found.number)

    def discard(self, number: int) -> None:
        """Its client no longer wants it."""
        if (late := self._rows.pop(number, None)) is not None:
            late.arrival.release(number)
            late.is_told.set()

    def answer_all(self) -> None:
        for number in list(self._rows):
            self._answer(number)

    async def _explain(self, number: int, late: _Late) -> None:
        heard, shared = self._heard, self._worker.shared
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MOST_SECONDS):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await late.is_told.wait()
                # One that answers for others is only busy. And another row's code must not get a signal.
                executing = shared[EXECUTING]
                is_frozen = executing == number or (not executing and heard == self._heard)
                if is_frozen and late.found is None and number in self._rows:
                    stack = await self._worker.frozen_stack(executing == number)
                    if stack and late.found is None:
                        late.found = Located(number, (stood_at if executing else held_at)(stack), stack)
                        self._answer(number)
                await late.is_told.wait()
        self._answer(number)

    def _answer(self, number: int) -> None:
        if (late := self._rows.pop(number, None)) is None:
            return
        found = late.found or Located(number, self._silence(number))
        failure = explained(late.timeout, late.models, found.words, stack=found.stack)
        seconds = late.arrival.timeout(number)
        failure = self._verdicts.recorded(late.arrival.key(number), failure, seconds)
        late.arrival.answer(number, failure, None, seconds)
        late.is_told.set()

    def _silence(self, number: int) -> str:
        if (executing := self._worker.shared[EXECUTING]) not in (0, number):
            return f"It was waiting for the worker's thread, which {self._name(executing)} held."
        return "The worker did not say where it was."
