"""Rows whose time has run out. Each one's timeout is held back for a moment, to say what the row was waiting for."""

from collections.abc import Callable
from dataclasses import dataclass

from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import explained, held_at, stood_at
from shardgym.shards.actor.arrivals import Arrival
from shardgym.shards.actor.verdicts import Verdicts
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import INQUIRY_SECONDS
from shardgym.shards.worker.shared_state import EXECUTING, LOCATE
from shardgym.shards.worker_messages import Locate, Located

# A worker that has not answered by then is taken to be in C.
_ANSWER_SECONDS = 0.1
_MOST_SECONDS = _ANSWER_SECONDS + INQUIRY_SECONDS + 0.05


@dataclass
class _Late:
    arrival: Arrival
    timeout: Failure
    models: str
    found: Located | None = None


class LateRows:
    """Their clients still expect them. Those that time out together, as behind a stuck policy, go as one wave.

    `name(number)` gives the words for another row.
    """

    def __init__(self, worker: Worker, tasks: Tasks, verdicts: Verdicts, name: Callable[[int], str]) -> None:
        self._worker = worker
        self._tasks = tasks
        self._verdicts = verdicts
        self._name = name
        self._rows: dict[int, _Late] = {}
        self._wave: dict[int, bool] = {}
        self._heard = 0
        self.numbers: set[int] = set()  # Until each has been answered for, which may fail.

    def add(self, number: int, arrival: Arrival, timeout: Failure, models: str, inquire: bool) -> None:
        """Have the worker locate the row, and cancel it. `models` is what the gateway knows."""
        self.numbers.add(number)
        self._rows[number] = _Late(arrival, timeout, models)
        if self._worker.shared[EXECUTING] == number:  # It reads no message while the row blocks it.
            self._worker.shared[LOCATE] = number
            self._worker.interrupt()
        if not self._wave:
            self._tasks.call_later(0, self._send_wave)
        self._wave[number] = inquire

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
            self.numbers.remove(number)

    def answer_all(self) -> None:
        for number in list(self._rows):
            self._answer(number)

    def _send_wave(self) -> None:
        wave, self._wave = self._wave, {}
        self._worker.send(Locate(wave))
        executing = self._worker.shared[EXECUTING]
        self._tasks.call_later(_ANSWER_SECONDS, self._check, list(wave), self._heard)
        self._tasks.call_later(_MOST_SECONDS, self._give_up, list(wave), executing)

    def _check(self, numbers: list[int], heard: int) -> None:
        """One that answers for others is only busy. And the code of a row that has time left must get no signal."""
        executing = self._worker.shared[EXECUTING]
        if silent := [number for number in numbers if number in self._rows and not self._rows[number].found]:
            if executing in silent:
                self._tasks.spawn(self._look([executing], in_main_thread=True))
            elif not executing and heard == self._heard:
                self._tasks.spawn(self._look(silent, in_main_thread=False))

    async def _look(self, numbers: list[int], in_main_thread: bool) -> None:
        if stack := await self._worker.frozen_stack(in_main_thread):
            words = stood_at(stack) if in_main_thread else held_at(stack)
            for number in numbers:
                if number in self._rows and not self._rows[number].found:
                    self.take(Located(number, words, stack))

    def _give_up(self, numbers: list[int], executed: int) -> None:
        hog = executed if executed == self._worker.shared[EXECUTING] else 0
        for number in numbers:
            self._answer(number, 0 if hog == number else hog)

    def _answer(self, number: int, hog: int = 0) -> None:
        if (late := self._rows.pop(number, None)) is None:
            return
        if late.found is not None:
            words, stack = late.found.words, late.found.stack
        elif hog:
            words, stack = f"It was waiting for the worker's thread, which {self._name(hog)} held.", ()
        else:
            words, stack = "The worker was too busy to say where it was.", ()
        seconds = late.arrival.timeout(number)
        failure = explained(late.timeout, late.models, words, stack=stack)
        failure = self._verdicts.recorded(late.arrival.key(number), failure, seconds)
        late.arrival.answer(number, failure, None, seconds)
        self.numbers.remove(number)
