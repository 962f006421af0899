"""The rows that a replica holds. Their deadlines are kept here, outside the process that may be stuck."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.shards.actor.stragglers import STUCK_SECONDS, Stragglers
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import (
    PATIENCE,
    CancelRows,
    Death,
    Results,
    Rows,
)
from shardgym.shards.worker.shared_state import EXECUTING, INTERRUPT, STARTED

# A row's clock starts when a tick sees that it has begun, so a quick row never costs a timer.
_TICK_SECONDS = 0.05
# Where rows run in turn, results wait this long at most for half of their client's rows to be done.
_GATHER_SECONDS = 0.15


@dataclass
class _Mailbox:
    """One client's rows, as their numbers here by their ids there, and the results that wait for it."""

    numbers: dict[int, int] = field(default_factory=dict)
    turned_away: bool = False
    seen_at: float = 0.0
    results: Results = field(default_factory=Results.empty)
    news: asyncio.Event = field(default_factory=asyncio.Event)


class _Arrival(NamedTuple):
    """One batch of a client's rows, without their payloads. They are numbered from `first` on."""

    mailbox: _Mailbox
    first: int
    ids: Sequence[int]
    timeouts: Sequence[float]


class RowDeadlines:
    def __init__(
        self,
        worker: Worker,
        tasks: Tasks,
        health_timeout: float,
        clean: Callable[[Failure], Failure],
        on_stuck: Callable[[str], None],
    ) -> None:
        self.served = 0
        self.hint = ""
        self.serial = False
        self._worker = worker
        self._tasks = tasks
        self._clean = clean
        self._health_timeout = health_timeout
        self._loop = asyncio.get_running_loop()
        self._mailboxes: dict[str, _Mailbox] = {}
        self._rows: dict[int, _Arrival] = {}  # By number.
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._stragglers = Stragglers(worker, health_timeout, on_stuck)
        self._last_number = 0
        self._last_timed = 0
        self._ticker: asyncio.TimerHandle | None = None
        self._death: Death | None = None
        self._shared_at_death = (0, 0)

    @property
    def loads(self) -> dict[str, int]:
        return {client: len(box.numbers) for client, box in self._mailboxes.items() if box.numbers}

    def _mailbox(self, client: str) -> _Mailbox:
        if client not in self._mailboxes:
            self._mailboxes[client] = _Mailbox()
        self._mailboxes[client].seen_at = self._loop.time()
        return self._mailboxes[client]

    def submit(self, client: str, rows: Rows, cancelled: Collection[int]) -> None:
        mailbox = self._mailbox(client)
        numbers = mailbox.numbers
        if rows.ids:
            new = range(self._last_number + 1, self._last_number + 1 + len(rows.ids))
            self._last_number = new[-1]
            numbers.update(zip(rows.ids, new, strict=True))
            self._rows.update(dict.fromkeys(new, _Arrival(mailbox, new[0], rows.ids, rows.timeouts)))
            self._worker.send(rows)
            self._keep_ticking()
        if cancelled:
            self._abort([numbers[row_id] for row_id in cancelled if row_id in numbers])

    def turn_away(self, client: str, rows: Rows) -> None:
        """Rows that come while the replica ends. Their client has to learn that they never began."""
        self._mailbox(client).turned_away |= bool(rows.ids)

    def forget(self, client: str) -> None:
        self._mailboxes.pop(client, None)

    def finish(self, results: Results) -> None:
        """Take results from the worker, which names rows by their number."""
        for number, failure, payload, seconds in zip(*results, strict=True):
            if (arrival := self._rows.get(number)) is None:
                self._stragglers.discard(number)
                continue
            mailbox, first, ids, timeouts = arrival
            row_id, timeout = ids[number - first], timeouts[number - first]
            if self._timers and (timer := self._timers.pop(number, None)):
                timer.cancel()
            if seconds > timeout:  # It ended between its deadline and our next look.
                failure, payload = self._timeout(timeout), None
            mailbox.results.add(row_id, failure and self._clean(failure), payload, seconds)
            # Only now: a row that is neither held nor answered would read as one that never began.
            del self._rows[number], mailbox.numbers[row_id]
            if (count := len(mailbox.results.ids)) == 1 or count >= len(mailbox.numbers):
                mailbox.news.set()
            self.served += 1

    def _row(self, number: int) -> tuple[_Mailbox, int, float]:
        """A row's mailbox, its id there, and its timeout."""
        mailbox, first, ids, timeouts = self._rows[number]
        return mailbox, ids[number - first], timeouts[number - first]

    async def collect(self, client: str, wait_seconds: float) -> tuple[Results, Death | None]:
        """The client's results, and the replica's death if it has come. A lone result never waits."""
        mailbox = self._mailbox(client)
        if not mailbox.results.ids and self._death is None:
            await self._await_news(mailbox, wait_seconds)
        if self.serial and 0 < len(mailbox.results.ids) < len(mailbox.numbers) and self._death is None:
            await self._await_news(mailbox, min(_GATHER_SECONDS, wait_seconds))
        results, mailbox.results = mailbox.results, Results.empty()
        if not mailbox.numbers and not mailbox.turned_away:
            self.forget(client)
        if self._death is None:
            return results, None
        executing, last = self._shared_at_death
        started = frozenset(row_id for row_id, number in mailbox.numbers.items() if number <= last)
        culprit = next((row_id for row_id, number in mailbox.numbers.items() if number == executing), None)
        return results, replace(self._death, started=started, culprit=culprit)

    async def _await_news(self, mailbox: _Mailbox, seconds: float) -> None:
        mailbox.news.clear()
        timer = self._loop.call_later(seconds, mailbox.news.set)
        await mailbox.news.wait()
        timer.cancel()

    def abort_all(self) -> None:
        """Have the worker drop every row, so that it is free to close."""
        shared = self._worker.shared
        self._worker.send(CancelRows(list(self._rows)))
        if shared[EXECUTING]:
            shared[INTERRUPT] = shared[EXECUTING]
            self._worker.interrupt()

    def close(self, death: Death) -> None:
        """The worker runs no more rows. Call this once it is gone, or the shared state may still change."""
        self._death = death
        self._shared_at_death = self._worker.shared[EXECUTING], self._worker.shared[STARTED]
        for timer in (*self._timers.values(), self._ticker):
            if timer is not None:
                timer.cancel()
        for mailbox in self._mailboxes.values():
            mailbox.news.set()

    def is_collected(self) -> bool:
        return not any(box.numbers or box.turned_away or box.results.ids for box in self._mailboxes.values())

    def _timeout(self, seconds: float) -> Failure:
        hint = f" Meanwhile: {self.hint}." if self.hint else ""
        message = (
            f"No result within {seconds:g} s of the row's start. Raise timeout or rollout_timeout.{hint}"
        )
        return Failure("timeout", message, "TimeoutError")

    def _expire(self, number: int, patient: bool = True) -> None:
        mailbox, row_id, seconds = self._row(number)
        hog = self._worker.shared[EXECUTING]
        hog_is_due = hog in self._timers and self._timers[hog].when() <= self._loop.time() + _TICK_SECONDS
        if patient and hog != number and (hog in self._stragglers or hog_is_due):
            # Another row holds the thread. If the worker has to be killed for that, this row has crashed.
            self._timers[number] = self._tasks.call_later(STUCK_SECONDS + 0.5, self._expire, number, False)
            return
        mailbox.results.add(row_id, self._clean(self._timeout(seconds)), None, seconds)
        self._abort([number])

    def _abort(self, numbers: list[int]) -> None:
        for number in numbers:
            mailbox, row_id, seconds_left = self._row(number)
            del self._rows[number], mailbox.numbers[row_id]
            mailbox.news.set()
            if timer := self._timers.pop(number, None):
                timer.cancel()
                seconds_left = timer.when() - self._loop.time()
            self._stragglers.add(number, seconds_left)
        self._worker.send(CancelRows(numbers))
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._ticker is None:
            self._ticker = self._tasks.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        started = self._worker.shared[STARTED]
        for number in range(self._last_timed + 1, started + 1):
            if number in self._rows:
                _, _, timeout = self._row(number)
                self._timers[number] = self._tasks.call_later(timeout, self._expire, number)
        self._last_timed = max(self._last_timed, started)
        if self._stragglers:
            self._stragglers.tick(_TICK_SECONDS, self._rows)
        waiting = next(reversed(self._rows), 0) > self._last_timed
        if waiting and len(self._mailboxes) > 1:
            self._drop_the_absent()
        if waiting or self._stragglers:
            self._keep_ticking()

    def _drop_the_absent(self) -> None:
        """A client that has died cannot cancel its rows, and others wait for their slots."""
        limit = PATIENCE * self._health_timeout
        for mailbox in self._mailboxes.values():
            if mailbox.numbers and self._loop.time() - mailbox.seen_at > limit:
                failure = Failure(
                    "crashed", f"The caller was silent for {limit:g} s, so others got its slots."
                )
                for row_id in mailbox.numbers:
                    mailbox.results.add(row_id, failure, None, 0.0)
                self._abort(list(mailbox.numbers.values()))
