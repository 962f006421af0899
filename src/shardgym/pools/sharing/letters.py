"""What a copy and the pool's owner tell each other. The copy gives each parcel of items and each lease a number."""

from typing import Any, NamedTuple

from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.pools.journal import Request
from shardgym.pools.slot import WorkerStatus


class Ticket(NamedTuple):
    """All that a pickled pool holds. `statuses` serve until the owner has been asked."""

    cluster: Cluster
    broker: Any
    wait_timeout: float
    statuses: list[WorkerStatus]


class Run(NamedTuple):
    """Items of one call, by index."""

    parcel: int
    timeout: float | None
    payloads: dict[int, bytes]


class Cancel(NamedTuple):
    parcel: int


class TakeLease(NamedTuple):
    lease: int
    wait_seconds: float
    beacon: Any


class CallLease(NamedTuple):
    lease: int
    parcel: int
    index: int
    request: Request


class ReturnLease(NamedTuple):
    lease: int


class AskStatus(NamedTuple):
    pass


class Settled(NamedTuple):
    """For some items of a parcel: the index, result, failure, seconds and attempts."""

    parcel: int
    items: list[tuple[int, bytes | None, Failure | None, float, int]]


class Granted(NamedTuple):
    lease: int
    refusal: Failure | None


class Statuses(NamedTuple):
    workers: list[WorkerStatus]


ToOwner = Run | Cancel | TakeLease | CallLease | ReturnLease | AskStatus
ToCopy = Settled | Granted | Statuses
