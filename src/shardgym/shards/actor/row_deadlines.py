"""The rows that one generation holds. Their deadlines are kept here, outside the process that may be stuck."""

import asyncio
import functools
import math
from collections.abc import Callable, Collection

from shardgym.outcome import Failure, id_of
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import explained
from shardgym.shards.actor.arrivals import Arrival
from shardgym.shards.actor.failure_streaks import fingerprints
from shardgym.shards.actor.late_rows import LateRows
from shardgym.shards.actor.mailboxes import Mailboxes
from shardgym.shards.actor.row_clocks import RowClocks
from shardgym.shards.actor.service_watch import ServiceWatch
from shardgym.shards.actor.stragglers import Stragglers
from shardgym.shards.actor.verdicts import Verdicts
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.gateway.gateway import CLOSING_SECONDS, Gateway
from shardgym.shards.messages import PATIENCE, STUCK_SECONDS, Death, Hold, News, Results, Rows
from shardgym.shards.worker.shared_state import EXECUTING, INTERRUPT, STARTED
from shardgym.shards.worker_messages import CancelRows
from shardgym.shipping import out_of_band

# A row's clock starts when a tick sees that it has begun, so a quick row never costs a timer.
_TICK_SECONDS = 0.05
# Where rows run in turn, results wait this long at most for half of their client's rows to be done.
_GATHER_SECONDS = 0.15


class RowDeadlines:
    """`last_number` is that of the worker's last row before this generation. `on_unfit(why)` asks for its end."""

    def __init__(
        self,
        worker: Worker,
        gateway: Gateway,
        tasks: Tasks,
        health_timeout: float,
        last_number: int,
        clean: Callable[[Failure], Failure],
        on_unfit: Callable[[str], None],
    ) -> None:
        self.served = 0
        self.hint = ""
        self.serial = False
        self.ending = False
        self.last_number = self._last_timed = last_number
        self.mailboxes = Mailboxes()
        self.services: ServiceWatch | None = None
        self._worker = worker
        self._gateway = gateway
        self._tasks = tasks
        self._verdicts = Verdicts(
            worker, gateway, health_timeout, clean, lambda why: tasks.call_later(0, on_unfit, why)
        )
        self.late = LateRows(worker, tasks, self._verdicts, self._name)
        self._health_timeout = health_timeout
        self._loop = asyncio.get_running_loop()
        self._rows: dict[int, Arrival] = {}  # By number.
        self._unvouched: dict[int, bytes | None] = {}  # Rows that have ended, with their results.
        self._clocks = RowClocks(tasks, self._expire)
        self._reprieved: set[int] = set()
        self._overtakers: set[int] = set()  # Rows that began out of order, until their work is over.
        self._looked_at = 0.0
        self._stragglers = Stragglers(worker, health_timeout, on_unfit)
        self._dropped_at = -math.inf
        self._hold: Hold | None = None
        self._ticker: asyncio.TimerHandle | None = None
        self._death: Death | None = None
        self._at_death: tuple[Collection[int], int] = (), 0  # The rows that had begun, and the one that ran.

    def set_hold(self, hold: Hold | None, clocks_run: bool) -> None:
        """While there is a hold, new rows go back to their clients."""
        self._time_begun_rows()
        self._clocks.let_run(clocks_run)
        if hold != self._hold:
            self._hold = hold
            self.mailboxes.ring_all()

    def submit(self, client: str, rows: Rows, cancelled: Collection[int]) -> None:
        mailbox = self.mailboxes.open(client)
        numbers = mailbox.numbers
        if self.ending:  # The client has to learn that these never began.
            mailbox.turned_away |= bool(rows.ids)
            return
        if rows.ids and self._hold is not None:
            mailbox.returned += rows.ids
            mailbox.news.set()
        elif rows.ids:
            new = range(self.last_number + 1, self.last_number + 1 + len(rows.ids))
            self.last_number = new[-1]
            self.mailboxes.note_rows(client, rows)
            numbers.update(zip(rows.ids, new, strict=True))
            marks, now, waits = fingerprints(rows), self._loop.time(), [0.0] * len(new)
            arrival = Arrival(
                mailbox, new[0], rows.ids, rows.keys, rows.timeouts, rows.routes, marks, now, waits
            )
            self._rows.update(dict.fromkeys(new, arrival))
            # A bare view has no pickle.
            self._worker.send(rows._replace(payloads=out_of_band(rows.payloads)))
            self._keep_ticking()
        if cancelled:
            self._cancel([numbers[row_id] for row_id in cancelled if row_id in numbers])

    def _cancel(self, numbers: list[int]) -> None:
        for number in numbers:
            if number in self._rows:
                self._rows[number].release(number)
            self.late.discard(number)
        self._abort([number for number in numbers if number in self._rows])

    def note_overtaking(self, number: int) -> None:
        """The row begins now, ahead of others."""
        self._overtakers.add(number)
        if number in self._rows and not self.ending:
            self._start_clock(number, self._loop.time())

    def finish(self, results: Results) -> None:
        """Take results from the worker, which names rows by their number."""
        timed, now = bool(self._clocks), self._loop.time()
        for at, number in enumerate(results.ids):
            if (arrival := self._rows.get(number)) is None:
                self._stragglers.discard(number)
                self._overtakers.discard(number)
                self._dropped_at = now
                continue
            left = self._clocks.drop(number) if timed else None
            # It may have ended between its deadline and our next look.
            timeout, seconds = arrival.timeouts[place := number - arrival.first], results.seconds[at]
            if seconds > timeout and (left is None or left < 2 * _TICK_SECONDS):
                late = explained(self._timeout(timeout), f"It ended after {seconds:.3g} s.")
                results.failures[at], results.payloads[at] = late, None
            arrival.waits[place] = now - seconds - arrival.came_at
        in_doubt = self._gateway.may_yet_fail_rows()
        if self.services is None and not in_doubt:
            self._deliver(results)
        elif ended := {n: p for n, p in zip(results.ids, results.payloads, strict=True) if n in self._rows}:
            self._unvouched |= ended
            deliver: Callable[[], None] = functools.partial(self._deliver, results)
            if self.services is not None:
                deliver = functools.partial(self.services.vouch, min(results.seconds), deliver)
            self._tasks.call_later(CLOSING_SECONDS * in_doubt, deliver)

    def _deliver(self, results: Results) -> None:
        if self.ending:  # The errors that dropping the rows causes are not their outcomes.
            return
        rows, traces, streaks = self._rows, self._gateway.traces, self._verdicts.streaks.open
        if self._overtakers:
            for number in self._overtakers.intersection(results.ids) & rows.keys():
                rows[number].mailbox.urgent = True
                rows[number].mailbox.news.set()
        for number, failure, payload, seconds in zip(*results, strict=True):
            if (arrival := rows.get(number)) is None:
                continue
            mailbox, at = arrival.mailbox, number - arrival.first
            if failure is not None or traces or streaks or at < len(arrival.fingerprints):
                failure = self._verdicts.review(number, arrival, failure, seconds)
                failure = failure and self._verdicts.recorded(arrival.keys[at], failure, seconds)
            mailbox.put(row_id := arrival.ids[at], failure, payload, seconds, arrival.waits[at])
            # Only now: a row that is neither held nor answered would read as one that never began.
            del rows[number], mailbox.numbers[row_id]
            if (count := len(mailbox.results.ids)) == 1 or count >= len(mailbox.numbers):
                mailbox.news.set()
            self.served += 1
        if self._overtakers:
            self._overtakers.difference_update(results.ids)
        if self._unvouched:
            for number in results.ids:
                self._unvouched.pop(number, None)

    def is_running(self, number: int) -> bool:
        return number in self._rows

    def last_begun(self) -> int:
        return max(self._worker.shared[STARTED], *self._overtakers, 0)

    def numbers(self) -> list[int]:
        return list(self._rows)

    def begun(self, routes: frozenset[str] | None, up_to: int) -> list[int]:
        started, overtakers = self._worker.shared[STARTED], self._overtakers
        rows = (
            (n, each) for n, each in self._rows.items() if n <= up_to and (n <= started or n in overtakers)
        )
        return [n for n, arrival in rows if routes is None or arrival.route(n) in routes]

    def are_being_dropped(self) -> bool:
        """Whether a request may be ending only because its row has."""
        return self.ending or bool(self._stragglers) or self._loop.time() - self._dropped_at < CLOSING_SECONDS

    def fail(self, numbers: list[int], failure: Failure) -> None:
        """Give rows this outcome, with any result that they have, and end their work."""
        if numbers := [number for number in numbers if number in self._rows and not self.ending]:
            for number in numbers:
                arrival, timer = self._rows[number], self._clocks.timers.get(number)
                seconds = (
                    max(arrival.timeout(number) - timer.when() + self._loop.time(), 0.0) if timer else 0.0
                )
                clean = self._verdicts.recorded(arrival.key(number), failure, seconds)
                arrival.answer(number, clean, self._unvouched.get(number), seconds)
            self._abort(numbers)

    async def collect(
        self, client: str, wait_seconds: float, known_hold: Hold | None, unwanted: Collection[int]
    ) -> News:
        """What has happened for the client, but for the results of `unwanted` rows. A lone result never waits."""
        mailbox = self.mailboxes.open(client)
        as_known = known_hold == self._hold and not self.mailboxes.has_new_rival(client)
        has_results = any(row_id not in unwanted for row_id in mailbox.results.ids)
        if not (has_results or mailbox.returned) and self._death is None and as_known:
            await mailbox.await_news(wait_seconds)
        may_gather = self.serial and self._death is None and not mailbox.urgent
        if may_gather and 0 < len(mailbox.results.ids) < len(mailbox.numbers):
            await mailbox.await_news(min(_GATHER_SECONDS, wait_seconds))
        results, waits = mailbox.take_batch(() if self.ending else unwanted)
        mailbox.urgent = bool(mailbox.results.ids)
        returned, mailbox.returned = mailbox.returned, []
        if mailbox.is_empty and self._death is None:  # After a death, the client says when it has all.
            self.mailboxes.pop(client, None)
        death = None if mailbox.results.ids else self._death  # The client asks no more after a death.
        if death is not None:
            death = mailbox.share_of(death, *self._at_death)
        rival = self.mailboxes.tell_rival(client)
        return News(results, returned, self._hold, death, self._gateway.traffic(), waits, rival)

    def abort_all(self) -> None:
        """Have the worker drop every row, so that it is free to close."""
        shared = self._worker.shared
        self._worker.send(CancelRows(list(self._rows)))
        if shared[EXECUTING]:
            shared[INTERRUPT] = shared[EXECUTING]
            self._worker.interrupt()

    def close(self, death: Death) -> None:
        """Call this once the worker begins no more rows, or the shared state may still change."""
        begun, executing = self.begun(None, self.last_number), self._worker.shared[EXECUTING]
        keys = {number: self._rows[number].key(number) for number in begun}
        self._death, self._at_death = death, ({*begun, *self.late.numbers}, executing)
        self._clocks.let_run(False)
        self._rows.clear()
        self._gateway.traces.clear()
        if self._ticker is not None:
            self._ticker.cancel()
        self.mailboxes.ring_all()
        self.late.answer_all()
        self._verdicts.record_death(death, keys, executing)

    def _timeout(self, seconds: float) -> Failure:
        hint = self.hint or (self._hold.reason if self._hold else "")
        message = f"No result within {seconds:g} s of the row's start. Raise timeout or rollout_timeout."
        return Failure("timeout", f"{message} Meanwhile: {hint}." if hint else message, "TimeoutError")

    def _expire(self, number: int) -> None:
        seconds = (arrival := self._rows[number]).timeout(number)
        hog, timers = self._worker.shared[EXECUTING], self._clocks.timers
        hog_is_due = hog in timers and timers[hog].when() <= self._loop.time() + _TICK_SECONDS
        if number not in self._reprieved and hog != number and (hog in self._stragglers or hog_is_due):
            # Another row holds the thread. If the worker has to be killed for that, this row has crashed.
            self._reprieved.add(number)
            self._clocks.set(number, STUCK_SECONDS + 0.5)
            return
        timeout = self._timeout(seconds)
        models, is_cause = self._gateway.waits_of(number, arrival.route(number), self.serial)
        failure = self._verdicts.review(number, arrival, timeout, seconds) or timeout
        if failure.kind == "timeout":
            self._drop(number)
            self.late.add(number, arrival, failure, models, inquire=not is_cause)
        else:
            failure = self._verdicts.recorded(arrival.key(number), failure, seconds)
            arrival.answer(number, failure, None, seconds)
            self._abort([number])

    def _name(self, number: int) -> str:
        return f"row {id_of(self._rows[number].key(number))}" if number in self._rows else "other work"

    def _abort(self, numbers: list[int]) -> None:
        """End the rows' work. The caller answers for them."""
        for number in numbers:
            self._drop(number)
        self._worker.send(CancelRows(numbers))

    def _drop(self, number: int) -> None:
        timeout = self._rows.pop(number).timeout(number)
        self._gateway.traces.pop(number, None)
        self._reprieved.discard(number)
        left = self._clocks.drop(number)
        if number in self._unvouched:
            del self._unvouched[number]
        else:
            self._stragglers.add(number, timeout if left is None else left)
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self._ticker is None:
            self._ticker = self._tasks.call_later(_TICK_SECONDS, self._tick)

    def _time_begun_rows(self) -> None:
        started = self._worker.shared[STARTED]
        for number in range(self._last_timed + 1, started + 1):
            if number in self._rows and number not in self._unvouched and number not in self._overtakers:
                self._start_clock(number, self._looked_at)
        self._last_timed, self._looked_at = max(self._last_timed, started), self._loop.time()

    def _start_clock(self, number: int, not_before: float) -> None:
        arrival = self._rows[number]
        arrival.waits[at := number - arrival.first] = not_before - arrival.came_at
        self._clocks.start(number, arrival.timeouts[at])

    def _tick(self) -> None:
        self._ticker = None
        self._time_begun_rows()
        crowded = self._worker.can_block and not self.serial and len(self._rows) > 1
        executing = self._worker.shared[EXECUTING]
        # One that is past its deadline is being ended, and the rows beside it are dealt with as that goes.
        self._clocks.sample(executing if crowded and executing in self._rows else 0)
        if self._stragglers:
            # During a pause, one may be in a thread that waits for the policy.
            self._stragglers.tick(_TICK_SECONDS * self._clocks.run, self._rows, self._overtakers)
        waiting = next(reversed(self._rows), 0) > self._last_timed
        if waiting and len(self.mailboxes) > 1:
            self._drop_the_absent()
        if waiting or crowded or self._stragglers:
            self._keep_ticking()

    def _drop_the_absent(self) -> None:
        """A client that has died cannot cancel its rows, and others wait for their slots."""
        limit = PATIENCE * self._health_timeout
        failure = Failure("crashed", f"The caller was silent for {limit:g} s, so others got its slots.")
        self.fail(self.mailboxes.of_the_absent(limit), failure)
