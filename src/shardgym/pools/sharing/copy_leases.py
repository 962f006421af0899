"""The leases of a copy of a pool. The owner holds each one's worker, and runs its calls."""

import asyncio
from collections.abc import Iterator
from typing import Any

from shardgym.outcome import Failure
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.sharing import letters
from shardgym.runtime.ledger import Row, fail, settle


class CopyLeases:
    """Used on the loop only. `news` is set when there may be letters to write. It is true while it has any."""

    def __init__(self, news: asyncio.Event, numbers: Iterator[int]) -> None:
        self._news = news
        self._numbers = numbers
        self._leases: dict[int, tuple[LeaseState, float]] = {}
        self._asked: set[int] = set()
        self._calls: dict[int, Row] = {}

    def __bool__(self) -> bool:
        return bool(self._leases)

    def add(self, lease: LeaseState, wait_seconds: float) -> None:
        lease.news = self._news  # Its calls and its end are news of ours.
        self._leases[next(self._numbers)] = lease, wait_seconds

    def write(self, beacon: Any) -> Iterator[letters.ToOwner]:
        for number, (lease, wait_seconds) in list(self._leases.items()):
            if lease.ended:
                del self._leases[number]
                if number in self._asked:
                    self._asked.remove(number)
                    yield letters.ReturnLease(number)
            elif number not in self._asked:
                self._asked.add(number)
                yield letters.TakeLease(number, wait_seconds, beacon)
            while lease.calls:
                call = lease.calls.popleft()
                (row,) = call.rows
                self._calls[parcel := next(self._numbers)] = row
                yield letters.CallLease(number, parcel, row.index, call.request)

    def read(self, letter: letters.Granted | letters.Settled) -> None:
        if isinstance(letter, letters.Settled):
            if (row := self._calls.pop(letter.parcel, None)) is not None:
                settle(letters.fill_in([row], letter))
        elif letter.lease in self._leases and not (lease := self._leases[letter.lease][0]).ended:
            if letter.refusal is None:
                lease.granted.set_result(None)
            else:
                lease.end(letter.refusal)

    def fail_everything(self, failure: Failure) -> None:
        self._fail_calls(failure)
        for lease, _ in self._leases.values():
            lease.end(failure)

    def start_over(self, reason: str) -> None:
        """The connection is lost. Leases that were held end, and the others are asked for again."""
        failure = Failure("crashed", f"The lease was lost with the connection to the pool's owner: {reason}")
        self._asked.clear()
        self._fail_calls(failure)
        for lease, _ in self._leases.values():
            if lease.granted.done():
                lease.end(failure)

    def _fail_calls(self, failure: Failure) -> None:
        rows, self._calls = list(self._calls.values()), {}
        fail(rows, failure)
