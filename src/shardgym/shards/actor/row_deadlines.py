"""The rows that a replica holds. Their deadlines are kept here, outside the process that may be stuck."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from shardgym.outcome import Failure
from shardgym.shards.actor.stragglers import STUCK_SECONDS, Stragglers
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import PATIENCE, Death, WireResult, WireRow
from shardgym.shards.worker.shared_state import EXECUTING, INTERRUPT, STARTED

# A row's clock starts when a tick sees that it has begun, so a quick row never costs a timer.
_TICK_SECONDS = 0.05
# Where rows run in turn, results wait this long at most for half of their client's rows to be done.
_GATHER_SECONDS = 0.15


@dataclass
class _Mailbox:
    """What one client holds here, and what waits for it."""

    load: int = 0
    seen_at: float = 0.0
    results: list[WireResult] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)


class RowDeadlines:
    def __init__(
        self,
        worker: Worker,
        health_timeout: float,
        clean: Callable[[Failure], Failure],
        on_stuck: Callable[[str], None],
    ) -> None:
        self.served = 0
        self.hint = ""
        self.serial = False
        self._worker = worker
        self._clean = clean
        self._health_timeout = health_timeout
        self._loop = asyncio.get_running_loop()
        self._mailboxes: dict[str, _Mailbox] = {}
        # By the row's number on this replica: its client's mailbox, its id there, and its timeout.
        self._rows: dict[int, tuple[_Mailbox, int, float]] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._stragglers = Stragglers(worker, health_timeout, on_stuck)
        self._last_number = 0
        self._last_timed = 0
        self._ticker: asyncio.TimerHandle | None = None
        self._death: Death | None = None
        self._shared_at_death = (0, 0)

    @property
    def loads(self) -> dict[str, int]:
        return {client: mailbox.load for client, mailbox in self._mailboxes.items() if mailbox.load}

    def _mailbox(self, client: str) -> _Mailbox:
        if client not in self._mailboxes:
            self._mailboxes[client] = _Mailbox()
        self._mailboxes[client].seen_at = self._loop.time()
        return self._mailboxes[client]

    def _ids_of(self, mailbox: _Mailbox) -> dict[int, int]:
        """The id that a client has for each of its rows, by the row's number."""
        return {number: row[1] for number, row in self._rows.items() if row[0] is mailbox}

    def submit(self, client: str, rows: list[WireRow], cancelled: Collection[int]) -> None:
        mailbox = self._mailbox(client)
        if rows:
            first = self._last_number + 1
            self._last_number += len(rows)
            mailbox.load += len(rows)
            self._rows.update({number: (mailbox, row[0], row[3]) for number, row in enumerate(rows, first)})
            self._worker.send(("rows", first, rows))
            self._keep_ticking()
        if cancelled:
            self._abort([n for n, row_id in self._ids_of(mailbox).items() if row_id in cancelled])

    def turn_away(self, client: str, rows: list[WireRow]) -> None:
        """Rows that come while the replica ends. Their client has to learn that they never began."""
        self._mailbox(client).load += len(rows)

    def forget(self, client: str) -> None:
        self._mailboxes.pop(client, None)

    def finish(self, results: list[WireResult]) -> None:
        """Take results from the worker, which names rows by their number."""
        for number, failure, data, seconds in results:
            row = self._rows.pop(number, None)
            if row is None:
                self._stragglers.discard(number)
                continue
            if self._timers and (timer := self._timers.pop(number, None)):
                timer.cancel()
            if seconds > row[2]:  # It ended between its deadline and our next look.
                failure, data = self._timeout(row[2]), None
            mailbox = row[0]
            mailbox.load -= 1
            mailbox.results.append((row[1], failure and self._clean(failure), data, seconds))
            if len(mailbox.results) == 1 or len(mailbox.results) >= mailbox.load:
                mailbox.news.set()
            self.served += 1

    async def collect(self, client: str, wait_seconds: float) -> tuple[list[WireResult], Death | None]:
        """The client's results, and the replica's death if it has come. A lone result never waits."""
        mailbox = self._mailbox(client)
        if not mailbox.results and self._death is None:
            await self._await_news(mailbox, wait_seconds)
        if self.serial and 0 < len(mailbox.results) < mailbox.load and self._death is None:
            await self._await_news(mailbox, min(_GATHER_SECONDS, wait_seconds))
        results, mailbox.results = mailbox.results, []
        if not mailbox.load:
            self.forget(client)
        if self._death is None:
            return results, None
        executing, last = self._shared_at_death
        own = self._ids_of(mailbox)
        started = frozenset(row_id for number, row_id in own.items() if number <= last)
        return results, replace(self._death, started=started, culprit=own.get(executing))

    async def _await_news(self, mailbox: _Mailbox, seconds: float) -> None:
        mailbox.news.clear()
        timer = self._loop.call_later(seconds, mailbox.news.set)
        await mailbox.news.wait()
        timer.cancel()

    def abort_all(self) -> None:
        """Have the worker drop every row, so that it is free to close."""
        shared = self._worker.shared
        self._worker.send(("cancel", list(self._rows)))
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
        return not any(mailbox.load or mailbox.results for mailbox in self._mailboxes.values())

    def _timeout(self, seconds: float) -> Failure:
        hint = f" Meanwhile: {self.hint}." if self.hint else ""
        message = (
            f"No result within {seconds:g} s of the row's start. Raise timeout or rollout_timeout.{hint}"
        )
        return Failure("timeout", message, "TimeoutError")

    def _expire(self, number: int, patient: bool = True) -> None:
        mailbox, row_id, seconds = self._rows[number]
        hog = self._worker.shared[EXECUTING]
        hog_is_due = hog in self._timers and self._timers[hog].when() <= self._loop.time() + _TICK_SECONDS
        if patient and hog != number and (hog in self._stragglers or hog_is_due):
            # Another row holds the thread. If the worker has to be killed for that, this row has crashed.
            self._timers[number] = self._loop.call_later(STUCK_SECONDS + 0.5, self._expire, number, False)
            return
        mailbox.results.append((row_id, self._clean(self._timeout(seconds)), None, seconds))
        self._abort([number])

    def _abort(self, numbers: list[int]) -> None:
        for number in numbers:
            mailbox, _, seconds_left = self._rows.pop(number)
            mailbox.load -= 1
            mailbox.news.set()
            if timer := self._timers.pop(number, None):
                timer.cancel()
                seconds_left = timer.when() - self._loop.time()
            self._stragglers.add(number, seconds_left)
        self._worker.send(("cancel", numbers))
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._ticker is None:
            self._ticker = self._loop.call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        started = self._worker.shared[STARTED]
        for number in range(self._last_timed + 1, started + 1):
            if number in self._rows:
                self._timers[number] = self._loop.call_later(self._rows[number][2], self._expire, number)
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
            if mailbox.load and self._loop.time() - mailbox.seen_at > limit:
                failure = Failure(
                    "crashed", f"The caller was silent for {limit:g} s, so others got its slots."
                )
                own = self._ids_of(mailbox)
                mailbox.results += [(row_id, failure, None, 0.0) for row_id in own.values()]
                self._abort(list(own))
