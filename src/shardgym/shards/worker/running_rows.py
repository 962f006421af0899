"""The rows in a worker: taking each in its turn, running it on the backend, and writing its result."""

import asyncio
import contextlib
import inspect
import pickle
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any

from shardgym.backends.base import Ticket, Verification
from shardgym.backends.blocking import outside_loop
from shardgym.backends.masking import as_score, mask_of
from shardgym.backends.row_tags import TAG, RowTag
from shardgym.outcome import Failure, reward_mask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import GroupKey, Rows
from shardgym.shards.worker.failures import is_own_cancellation, row_failure
from shardgym.shards.worker.frames import frame, frame_result
from shardgym.shards.worker.row_loop import ROW, RowLoop
from shardgym.shards.worker.shared_state import EXECUTING, INTERRUPT, STARTED
from shardgym.shards.worker.waiting_rows import WaitingRows
from shardgym.shards.worker_messages import Overtook
from shardgym.shipping import dumps

# Rows that block run back to back for this long, before cancellations and checks get a turn.
_TURN_SECONDS = 0.005
_CANCEL_SECONDS = 0.5
_PLAIN_RESULTS = (dict, float, int, str, list, type(None))
# A ticket's `task` has the actor's number above this many bits, and a row's number below.
_ROW_BITS = 32
_DROPPED = Failure("cancelled", "The row was cancelled.")


class RowInterrupted(BaseException):
    """Raised inside a row's blocking code when the row has timed out or is cancelled."""


class RunningRows:
    """Its public attributes are set as the worker starts, before any row comes.

    `works` has the tag and the coroutine of each row that is a task. `blocking_key` is that of the last other row.
    """

    def __init__(self, write: Callable[[bytes], None], shared: memoryview, chores: Tasks) -> None:
        self.backend: Any = None
        self.postprocess: Callable[[Any, Any], Any] | None = None
        self.most_rows = 0
        self.actor_number = 0
        self.works: dict[int, tuple[RowTag, Coroutine[Any, Any, Any]]] = {}
        self.blocking_key = 0
        self._write = write
        self._shared = shared
        self._chores = chores
        self._loop = asyncio.get_running_loop()
        self._queue = WaitingRows()
        self._skipped: set[int] = set()
        self._unwanted: set[int] = set()  # Of the tasks.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._groups: Counter[object] = Counter()
        self._places: dict[int, tuple[int, int]] = {}  # In its group, with that group's size.
        self._turn_due = False
        self._abandoned = False
        if isinstance(self._loop, RowLoop):
            self._loop.running_rows = self._tasks

    def add(self, rows: Rows) -> None:
        if not self._abandoned:
            self._queue.add(rows)
            self._plan_turn()

    def cancel(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number in self._tasks:
                self._unwanted.add(number)
                self._tasks[number].cancel()
            elif number > self._shared[STARTED]:
                self._skipped.add(number)
        self._plan_turn()

    def cancel_all(self) -> None:
        self._queue.clear()
        for task in self._tasks.values():
            task.cancel()

    def abandon(self) -> None:
        """Cancel all, and from now on take and write nothing."""
        self._abandoned = True
        self._write = lambda data: None
        self.cancel_all()

    async def wait_briefly(self) -> None:
        """For cancelled rows to end."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_CANCEL_SECONDS)

    def begin_anew(self, last_number: int) -> None:
        self._queue = WaitingRows(last_number)
        self._skipped.clear()

    def interrupt(self) -> None:
        """The handler of the interrupt signal. It strikes only the row that it is meant for."""
        if self._shared[INTERRUPT] == self._shared[EXECUTING] != 0:
            self._shared[INTERRUPT] = 0
            raise RowInterrupted

    def ticket(self) -> Ticket:
        number = ROW.get()
        place, size = self._places.get(number, (0, 1))
        return Ticket(number, (self.actor_number << _ROW_BITS) + number - place, place, size)

    def _plan_turn(self) -> None:
        if self._queue and not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._chores.call, self._take_turn)

    def _take_turn(self) -> None:
        self._turn_due = False
        queue, clock = self._queue, self._loop.time
        until = clock() + _TURN_SECONDS
        serial = self.backend.serial
        with outside_loop() if serial else contextlib.nullcontext():
            while (turn := queue.next_batch()) is not None:
                batch, lowest_other = turn
                first_number, rows = batch.first_number, batch.rows
                for at in range(batch.at, batch.end):
                    number, group = first_number + at, rows.groups[at]
                    # The rest of a group is let in above the limit: its first rows may be waiting for it.
                    if self._abandoned or (len(self._tasks) >= self.most_rows and group not in self._groups):
                        return
                    batch.at += 1
                    if number in self._skipped:
                        self._skipped.remove(number)
                        self._write(frame_result(number, _DROPPED, None, 0.0))
                        continue
                    if overtakes := number > lowest_other:
                        self._write(frame(Overtook(number)))
                    route, payload, key = rows.routes[at], rows.payloads[at], rows.keys[at]
                    if not serial:
                        if group is not None:
                            self._places[number] = rows.ids[at] - group[1], group[2]
                        self._begin_task(
                            number, group, self._run_async(number, key, overtakes, route, payload)
                        )
                    elif self._run_blocking(number, key, overtakes, group, route, payload) > until:
                        # A timer comes after the socket is read, where a cancellation or an urgent row may wait.
                        self._turn_due = True
                        self._loop.call_later(0, self._chores.call, self._take_turn)
                        return
            self._skipped.clear()

    def _run_blocking(
        self, number: int, key: int, overtakes: bool, group: GroupKey | None, route: str, payload: bytes
    ) -> float:
        """Run one row, and return the time."""
        shared = self._shared
        began, self.blocking_key = self._loop.time(), key
        if not overtakes:
            shared[STARTED] = number
        ending: tuple[Failure | None, bytes | None]
        try:
            try:
                shared[EXECUTING] = number
                row = pickle.loads(payload)
                if type(row) is Verification:
                    row, result = row.row, self._verify(row, route)
                else:
                    result = self.backend.run(row, route)
                if self.postprocess is None and type(result) in _PLAIN_RESULTS:
                    ending = mask_of(result), dumps(result, "result")
                else:
                    rest = self._finish(row, result)
                    try:
                        rest.send(None)
                    except StopIteration as stop:
                        ending = stop.value
                    else:  # Something has to be awaited after all, so a task takes over.
                        self._begin_task(number, group, self._settle(number, key, began, rest))
                        return began
            finally:
                shared[EXECUTING] = 0
        except BaseException as error:
            ending = row_failure(error)
        ended = self._loop.time()
        self._write(frame_result(number, ending[0], ending[1], ended - began))
        return ended

    def _begin_task(self, number: int, group: GroupKey | None, coroutine: Coroutine[Any, Any, None]) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._tasks[number]
            self._unwanted.discard(number)
            if group is not None:
                self._places.pop(number, None)
                self._groups[group] -= 1
                if not self._groups[group]:
                    del self._groups[group]
            if task.cancelled():  # Before its first step, so it has said nothing.
                self._write(frame_result(number, _DROPPED, None, 0.0))
            elif task.exception() is not None:  # It holds whatever the row raises, so this is our own.
                self._chores.call(task.result)
            self._plan_turn()

        self._tasks[number] = self._loop.create_task(coroutine)
        self._tasks[number].add_done_callback(forget)
        if group is not None:
            self._groups[group] += 1

    async def _run_async(self, number: int, key: int, overtakes: bool, route: str, payload: bytes) -> None:
        if not overtakes:
            self._shared[STARTED] = number
        work = self._run(route, payload)
        del payload
        await self._settle(number, key, self._loop.time(), work)

    async def _run(self, route: str, payload: bytes) -> tuple[Failure | None, bytes | None]:
        row = pickle.loads(payload)
        del payload  # The row may run for long.
        if type(row) is Verification:
            return await self._finish(row.row, self._verify(row, route))
        result = self.backend.run(row, route)
        if self.postprocess is None and type(result) is types.CoroutineType:
            result = await result
            return mask_of(result), dumps(result, "result")
        return await self._finish(row, result)

    def _verify(self, asked: Verification, route: str) -> Any:
        return as_score(self.backend.verify(asked.row, asked.completion, route))

    async def _settle(self, number: int, key: int, began: float, work: Coroutine[Any, Any, Any]) -> None:
        token = ROW.set(number)
        TAG.set(tag := RowTag(key))
        self.works[number] = tag, work
        try:
            ending = await _traced(work, self._shared, number)
        except BaseException as error:
            # Nobody reads that one's traceback, and a thousand of them would hold up the worker.
            ending = (_DROPPED, None) if number in self._unwanted else row_failure(error)
            if is_own_cancellation(error) and self._has_threads(number):
                ROW.reset(token)
                self._chores.spawn(self._outwait_threads(number, ending))
                return
        finally:
            tag.key = 0
            del self.works[number]
        self._write(frame_result(number, ending[0], ending[1], self._loop.time() - began))

    def _has_threads(self, number: int) -> bool:
        return isinstance(self._loop, RowLoop) and bool(self._loop.threads_of(number))

    async def _outwait_threads(self, number: int, ending: tuple[Failure | None, bytes | None]) -> None:
        """The row's slot is free, but the actor is to kill the worker if its threads never end."""
        while self._has_threads(number):
            await asyncio.sleep(0.1)
        self._write(frame_result(number, *ending, 0.0))

    async def _finish(self, row: Any, result: Any) -> tuple[Failure | None, bytes | None]:
        if inspect.isawaitable(result):
            result = await self._on_loop(result)
        if mask := mask_of(result):
            return mask, dumps(result, "result")
        if self.postprocess is not None:
            result = self.postprocess(row, result)
            if inspect.isawaitable(result):
                result = await self._on_loop(result)
        return reward_mask(result), dumps(result, "result")

    async def _on_loop(self, awaitable: Any) -> Any:
        if self.backend.serial:
            await asyncio.sleep(0)  # Lets `_run_blocking` hand the row to a task.
        return await awaitable


@types.coroutine
def _traced(work: Coroutine[Any, Any, Any], shared: memoryview, number: int) -> Generator[Any, Any, Any]:
    """Await a coroutine, and show in the shared state whenever one of its steps runs."""
    step: Callable[[Any], Any] = work.send
    value = None
    while True:
        try:
            shared[EXECUTING] = number
            awaited = step(value)
        except StopIteration as stop:
            return stop.value
        finally:
            shared[EXECUTING] = 0
        try:
            step, value = work.send, (yield awaited)
        except BaseException as error:
            step, value = work.throw, error  # type: ignore[assignment]
