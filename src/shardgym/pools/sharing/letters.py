"""What a copy and the pool's owner tell each other. The copy gives each parcel of items and each lease a number."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.pools.journal import Request
from shardgym.pools.metrics import Census
from shardgym.pools.slot import WorkerStatus
from shardgym.runtime.calls import MOST_BATCH_BYTES
from shardgym.runtime.ledger import Row
from shardgym.status.fingerprints import Fingerprint

R = TypeVar("R", bound=Row)


class Ticket(NamedTuple):
    """All that a pickled pool holds. `statuses` serve until the owner has been asked."""

    cluster: Cluster
    broker: Any
    wait_timeout: float
    statuses: list[WorkerStatus]
    job_id: str
    name: str
    prints: list[Fingerprint]


class Run(NamedTuple):
    """Items of one call, by index. The copy of a submitted item wants to be told that it has `Started`."""

    parcel: int
    timeout: float | None
    payloads: dict[int, bytes]
    is_submitted: bool
    key: int


class Cancel(NamedTuple):
    parcel: int


class TakeLease(NamedTuple):
    lease: int
    wait_seconds: float
    beacon: Any


class CallLease(NamedTuple):
    lease: int
    parcel: int
    position: int
    request: Request


class ReturnLease(NamedTuple):
    lease: int


class AskCensus(NamedTuple):
    pass


class Started(NamedTuple):
    parcel: int


class Settled(NamedTuple):
    """For some items of a parcel: the index, result, failure, seconds, seconds in the queue, and attempts."""

    parcel: int
    results: list[tuple[int, bytes | None, Failure | None, float, float, int]]

    @classmethod
    def of(cls, parcel: int, rows: Sequence[Row]) -> "Settled":
        return cls(
            parcel, [(r.index, r.result, r.failure, r.seconds, r.queued_seconds, r.attempts) for r in rows]
        )


def fill_in(rows: Sequence[R], letter: Settled) -> list[R]:
    """Give the copy's rows their results, which are in the same order. Returns those that were still open."""
    answered = []
    for row, (index, result, failure, seconds, queued, attempts) in zip(rows, letter.results, strict=True):
        if index in row.call.open_rows:  # Otherwise its caller may be reading the outcome that it has.
            row.result, row.failure, row.seconds = result, failure, seconds
            row.queued_seconds += queued
            row.attempts += attempts - 1
            answered.append(row)
    return answered


class Returned(NamedTuple):
    """Items that the owner will not run unless they come again: their indices, and their attempts."""

    parcel: int
    attempts: dict[int, int]


class Granted(NamedTuple):
    lease: int
    refusal: Failure | None


ToOwner = Run | Cancel | TakeLease | CallLease | ReturnLease | AskCensus
ToCopy = Started | Settled | Returned | Granted | Census
L = TypeVar("L", bound=ToOwner | ToCopy)


def size_of(letter: ToOwner | ToCopy) -> int:
    """The bytes of its items or results."""
    if isinstance(letter, Run):
        return sum(map(len, letter.payloads.values()))
    if isinstance(letter, Settled):
        return sum([len(result[1] or b"") for result in letter.results])
    return sum(map(len, letter.request.payloads)) if isinstance(letter, CallLease) else 0


class Sack:
    """The room in one call. The letter that fills it still goes, so one of any size does."""

    def __init__(self) -> None:
        self._room_bytes = MOST_BATCH_BYTES

    @property
    def is_full(self) -> bool:
        return self._room_bytes <= 0

    def fill_from(self, waiting: list[L]) -> list[L]:
        """Take out the first letters."""
        count = 0
        while count < len(waiting) and self._room_bytes > 0:
            self._room_bytes -= size_of(waiting[count])
            count += 1
        taken = waiting[:count]
        del waiting[:count]
        return taken
