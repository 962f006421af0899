"""The rows that a replica holds. Their deadlines are kept here, outside the process that may be stuck."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from shardgym.outcome import Failure
from shardgym.shards.host.board import EXECUTING, INTERRUPT, STARTED
from shardgym.shards.host.worker import Worker
from shardgym.shards.wire import Death, WireResult, WireRow

# A row's clock starts when a tick sees that it has begun, so a quick row never costs a timer.
_TICK_SECONDS = 0.05
# How long an aborted row may keep the worker's thread before the worker is killed.
_STUCK_SECONDS = 1.5


@dataclass
class _Mailbox:
    """One client's side of the desk."""

    load: int = 0
    results: list[WireResult] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Desk:
    def __init__(
        self, worker: Worker, clean: Callable[[Failure], Failure], on_stuck: Callable[[str], None]
    ) -> None:
        self.served = 0
        self.hint = ""
        self._worker = worker
        self._clean = clean
        self._on_stuck = on_stuck
        self._loop = asyncio.get_running_loop()
        self._mailboxes: dict[str, _Mailbox] = {}
        # By the row's number on this replica: its client's mailbox, its id there, and its timeout.
        self._rows: dict[int, tuple[_Mailbox, int, float]] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        # Rows that have their outcome but still run, with the time since which they hold the thread.
        self._aborted: dict[int, float | None] = {}
        self._last_number = 0
        self._last_timed = 0
        self._last_interrupted = 0
        self._ticker: asyncio.TimerHandle | None = None
        self._death: Death | None = None
        self._board_at_death = (0, 0)

    @property
    def loads(self) -> dict[str, int]:
        return {client: mailbox.load for client, mailbox in self._mailboxes.items() if mailbox.load}

    def _mailbox(self, client: str) -> _Mailbox:
        if client not in self._mailboxes:
            self._mailboxes[client] = _Mailbox()
        return self._mailboxes[client]

    def submit(self, client: str, rows: list[WireRow], cancelled: Collection[int]) -> None:
        if self._death is not None:
            return
        mailbox = self._mailbox(client)
        if rows:
            first = self._last_number + 1
            self._last_number += len(rows)
            mailbox.load += len(rows)
            self._rows.update({number: (mailbox, row[0], row[3]) for number, row in enumerate(rows, first)})
            self._worker.send(("rows", first, rows))
            self._keep_ticking()
        if cancelled:
            self._abort([n for n, row in self._rows.items() if row[0] is mailbox and row[1] in cancelled])

    def finish(self, results: list[WireResult]) -> None:
        """Take results from the worker, which names rows by their number."""
        for number, failure, data, seconds in results:
            row = self._rows.pop(number, None)
            if row is None:
                self._aborted.pop(number, None)
                continue
            if self._timers and (timer := self._timers.pop(number, None)):
                timer.cancel()
            if seconds > row[2]:  # It ended between its deadline and our next look.
                failure, data = self._timeout(row[2]), None
            mailbox = row[0]
            mailbox.load -= 1
            mailbox.results.append((row[1], failure and self._clean(failure), data, seconds))
            mailbox.news.set()
            self.served += 1

    async def collect(self, client: str, wait_seconds: float) -> tuple[list[WireResult], Death | None]:
        """The client's results, as soon as there is one; and the replica's death, if it has come."""
        mailbox = self._mailbox(client)
        if not mailbox.results and self._death is None:
            mailbox.news.clear()
            timer = self._loop.call_later(wait_seconds, mailbox.news.set)
            await mailbox.news.wait()
            timer.cancel()
        results, mailbox.results = mailbox.results, []
        if self._death is not None or not mailbox.load:
            self._mailboxes.pop(client, None)
        if self._death is None:
            return results, None
        executing, last = self._board_at_death
        own = {number: row[1] for number, row in self._rows.items() if row[0] is mailbox}
        started = frozenset(row_id for number, row_id in own.items() if number <= last)
        return results, replace(self._death, started=started, culprit=own.get(executing))

    def abort_all(self) -> None:
        """Have the worker drop every row, so that it is free to close."""
        board = self._worker.board
        self._worker.send(("cancel", list(self._rows)))
        if board[EXECUTING]:
            board[INTERRUPT] = board[EXECUTING]
            self._worker.interrupt()

    def close(self, death: Death) -> None:
        """The worker runs no more rows. Call this once it is gone, or the board may still change."""
        self._death = death
        self._board_at_death = self._worker.board[EXECUTING], self._worker.board[STARTED]
        for timer in (*self._timers.values(), self._ticker):
            if timer is not None:
                timer.cancel()
        for mailbox in self._mailboxes.values():
            mailbox.news.set()

    def is_collected(self) -> bool:
        return not any(mailbox.load or mailbox.results for mailbox in self._mailboxes.values())

    def _timeout(self, seconds: float) -> Failure:
        hint = f" Meanwhile: {self.hint}." if self.hint else ""
        message = (
            f"No result within {seconds:g} s of the row's start. Raise timeout or rollout_timeout.{hint}"
        )
        return Failure("timeout", message, "TimeoutError")

    def _expire(self, number: int, patient: bool = True) -> None:
        mailbox, row_id, seconds = self._rows[number]
        hog = self._worker.board[EXECUTING]
        hog_is_due = hog in self._timers and self._timers[hog].when() <= self._loop.time() + _TICK_SECONDS
        if patient and hog != number and (hog in self._aborted or hog_is_due):
            # Another row holds the thread. If the worker has to be killed for that, this row has crashed.
            self._timers[number] = self._loop.call_later(_STUCK_SECONDS + 0.5, self._expire, number, False)
            return
        mailbox.results.append((row_id, self._clean(self._timeout(seconds)), None, seconds))
        self._abort([number])

    def _abort(self, numbers: list[int]) -> None:
        for number in numbers:
            mailbox = self._rows.pop(number)[0]
            mailbox.load -= 1
            mailbox.news.set()
            if timer := self._timers.pop(number, None):
                timer.cancel()
            self._aborted[number] = None
        self._worker.send(("cancel", numbers))
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._ticker is None:
            self._ticker = self._loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        board = self._worker.board
        started, executing = board[STARTED], board[EXECUTING]
        for number in range(self._last_timed + 1, started + 1):
            if number in self._rows:
                self._timers[number] = self._loop.call_later(self._rows[number][2], self._expire, number)
        self._last_timed = max(self._last_timed, started)
        if self._aborted:
            since = self._aborted.get(executing)
            self._aborted = dict.fromkeys(self._aborted)
            if executing in self._aborted:
                self._dislodge(executing, since)
        if self._aborted or next(reversed(self._rows), 0) > self._last_timed:
            self._keep_ticking()

    def _dislodge(self, number: int, since: float | None) -> None:
        """Interrupt an aborted row that is seen running twice. Kill the worker if that does not end it."""
        now = self._loop.time()
        self._aborted[number] = now if since is None else since
        if since is None:
            return
        if now - since > _STUCK_SECONDS:
            del self._aborted[number]
            self._on_stuck(
                "The worker process was killed: a row that had timed out or was cancelled would not stop."
            )
        elif self._last_interrupted != number:
            self._last_interrupted = self._worker.board[INTERRUPT] = number
            self._worker.interrupt()
