"""What a copy of a pool has yet to ask of the owner, and what it still awaits."""

import asyncio
import itertools
from collections import deque
from typing import Any

from shardgym.cluster.loop_thread import LoopThread, Wakeup
from shardgym.outcome import Failure
from shardgym.pools.batching import Pace
from shardgym.pools.lease_state import LeaseCall, LeaseState
from shardgym.pools.queue import is_suspect
from shardgym.pools.sharing import letters
from shardgym.runtime.ledger import Row, fail, settle
from shardgym.runtime.tasks import Tasks

_MOST_SENT_BYTES = 64 * 2**20


class CopyQueue:
    """`put` and `note_cancel` are safe from any thread; all else belongs to the loop.

    The owner gets enough items to keep every worker busy. The rest stay here, where they can still be cancelled
    and take none of its memory. `news` is set when there may be letters to write.
    """

    def __init__(self, loop_thread: LoopThread, tasks: Tasks, workers: int) -> None:
        self.pace = Pace(workers)
        self.news = asyncio.Event()
        self.leases: dict[int, LeaseState] = {}
        self._least_sent = 2 * workers
        self._wake = Wakeup(loop_thread, tasks.guarded(self._stir))
        self._numbers = itertools.count()
        self._items: deque[Row] = deque()
        self._parcels: dict[int, dict[int, Row]] = {}
        self._sent = self._sent_bytes = 0
        self._lease_waits: dict[int, float] = {}
        self._asked_leases: set[int] = set()
        self._has_cancels = False
        self._refusal: Failure | None = None

    def put(self, item: Row) -> None:
        self._items.append(item)
        self._wake()

    def note_cancel(self) -> None:
        self._has_cancels = True
        self._wake()

    def add_lease(self, lease: LeaseState, wait_seconds: float) -> None:
        lease.news = self.news  # Its calls and its end are news of ours.
        number = next(self._numbers)
        self.leases[number], self._lease_waits[number] = lease, wait_seconds
        self._stir()

    def is_empty(self) -> bool:
        return not (self._items or self._parcels)

    def refuse(self, failure: Failure | None) -> None:
        """Fail all that is open, and all that comes, until this is called with None."""
        if failure is not self._refusal:
            self._refusal = failure
            self._stir()

    def _stir(self) -> None:
        self.news.set()
        if self._refusal is not None:
            self.fail_everything(self._refusal)

    def fail_everything(self, failure: Failure) -> None:
        self._has_cancels = True
        fail([row for rows in self._parcels.values() for row in rows.values()], failure)
        fail([self._items.popleft() for _ in range(len(self._items))], failure)
        for lease in self.leases.values():
            lease.end(failure)

    def write(self, beacon: Any) -> list[letters.ToOwner]:
        """The letters that are due. `beacon` is needed only if there are `leases`."""
        return [*self._write_cancels(), *self._write_leases(beacon), *self._write_items()]

    def _write_cancels(self) -> list[letters.ToOwner]:
        if not self._has_cancels:
            return []
        self._has_cancels = False
        unwanted = [
            number
            for number, rows in self._parcels.items()
            if not any(index in row.call.open_rows for index, row in rows.items())
        ]
        for number in unwanted:
            self._uncount(list(self._parcels.pop(number).values()))
        return [letters.Cancel(number) for number in unwanted]

    def _write_leases(self, beacon: Any) -> list[letters.ToOwner]:
        due: list[letters.ToOwner] = []
        for number, lease in list(self.leases.items()):
            if lease.ended:
                del self.leases[number], self._lease_waits[number]
                if number in self._asked_leases:
                    self._asked_leases.remove(number)
                    due.append(letters.ReturnLease(number))
            elif number not in self._asked_leases:
                self._asked_leases.add(number)
                due.append(letters.TakeLease(number, self._lease_waits[number], beacon))
            while lease.calls:
                call = lease.calls.popleft()
                (row,) = call.rows
                due.append(letters.CallLease(number, self._pack([row]), row.index, call.request))
        return due

    def _write_items(self) -> list[letters.ToOwner]:
        rows: list[Row] = []
        count, size, window = self._sent, self._sent_bytes, self.pace.window()
        while self._items and (count < self._least_sent or (count < window and size < _MOST_SENT_BYTES)):
            row = self._items.popleft()
            if row.call.is_wanted():
                rows.append(row)
                count, size = count + 1, size + len(row.payload)
        due: list[letters.ToOwner] = []
        for call, theirs in itertools.groupby(rows, lambda row: row.call):
            parcel = list(theirs)
            due.append(
                letters.Run(self._pack(parcel), call.timeout, {row.index: row.payload for row in parcel})
            )
        return due

    def _pack(self, rows: list[Row]) -> int:
        self._parcels[number := next(self._numbers)] = {row.index: row for row in rows}
        self._sent += len(rows)
        self._sent_bytes += sum([len(row.payload) for row in rows])
        return number

    def _uncount(self, rows: list[Row]) -> None:
        self._sent -= len(rows)
        self._sent_bytes -= sum([len(row.payload) for row in rows])

    def read_grant(self, letter: letters.Granted) -> None:
        if (lease := self.leases.get(letter.lease)) is None or lease.ended:
            return
        if letter.refusal is None:
            lease.granted.set_result(None)
        else:
            lease.end(letter.refusal)

    def read_results(self, letter: letters.Settled) -> None:
        if (parcel := self._parcels.get(letter.parcel)) is None:
            return
        rows, answered = [], []
        for index, result, failure, seconds, attempts in letter.items:
            rows.append(row := parcel.pop(index))
            if index in row.call.open_rows:  # Otherwise its caller may be reading the outcome that it has.
                row.result, row.failure, row.seconds = result, failure, seconds
                row.attempts += attempts - 1
                answered.append(row)
        if not parcel:
            del self._parcels[letter.parcel]
        self._uncount(rows)
        ran = [row for row in answered if row.result is not None]
        self.pace.observe(
            len(ran), sum([row.seconds for row in ran]), sum([len(row.result or b"") for row in ran])
        )
        settle(answered)
        if self._items:
            self.news.set()

    def start_over(self, reason: str) -> None:
        """The connection is lost, and the owner drops all that came on it. Items go again, and held leases end."""
        rows = [row for rows in self._parcels.values() for row in rows.values()]
        self._parcels.clear()
        self._uncount(rows)
        self._asked_leases.clear()
        state_lost = Failure(
            "crashed", f"The lease was lost with the connection to the pool's owner: {reason}"
        )
        fail([row for row in rows if isinstance(row.call, LeaseCall)], state_lost)
        for lease in self.leases.values():
            if lease.granted.done():
                lease.end(state_lost)
        message = f"The connection to the pool's owner was lost each time that the item was sent: {reason}"
        fail(filter(is_suspect, rows), Failure("crashed", message))
        again = [row for row in rows if row.index in row.call.open_rows]
        for row in again:
            row.attempts += 1
        self._items.extendleft(reversed(again))
        self._stir()
