"""What crosses between a holder of the shards, a replica's actor and its worker.

Rows and results cross as bytes, and errors as data.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardgym.backends.base import Catalog
from shardgym.cluster.protocol import ActorUnreachableError, ClusterError
from shardgym.config.plan import Readiness
from shardgym.errors import SetupKind
from shardgym.outcome import Failure
from shardgym.shipping import Batch, Imports, maker

# What may only be slow, such as `check()` or a row's clean-up, gets this many times `health_timeout`.
PATIENCE = 3
# How long `close()` may take before the worker is killed.
CLOSE_SECONDS = 5.0


class SentRow(NamedTuple):
    """`id` is the row's on this connection. `group` is equal for rows that go together, and None for a lone one."""

    id: int
    group: object
    route: str
    timeout: float
    payload: bytes


class RowResult(NamedTuple):
    """`id` is as in `SentRow`, but a worker knows a row by its number. A failure may have a `payload` too."""

    id: int
    failure: Failure | None
    payload: bytes | None
    seconds: float


make_sent_row = maker(SentRow)
make_row_result = maker(RowResult)


@dataclass(frozen=True)
class Assignment:
    """All that one replica is told. `shipment` may hold users' objects, so only the worker unpickles it."""

    shard: str
    replica: int
    job_id: str
    ports: range
    log_dir: str | None
    cwd: str
    imports: Imports
    readiness: Readiness | None
    health_timeout: float
    env: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    shipment: bytes = field(repr=False)
    postprocess: bytes | None = field(repr=False)


@dataclass(frozen=True)
class Death:
    """Why a replica stopped serving.

    `by_row` says that a row's own code provably did it, and `deliberate` that we killed it to end a stuck
    row. `started` are the asker's rows that had begun, and `culprit` is the one whose code was running.
    """

    reason: str
    kind: SetupKind = "crashed"
    by_row: bool = False
    deliberate: bool = False
    reachable: bool = True
    started: frozenset[int] | None = None
    culprit: int | None = None


def death_of_actor(error: ClusterError, node_id: str | None) -> Death:
    node = f"node {node_id[:8]}" if node_id else "its node"
    if isinstance(error, ActorUnreachableError):
        return Death(f"The replica's actor, or {node}, is lost: {error}", reachable=False)
    return Death(f"The replica's actor on {node} died: {error}")


@dataclass(frozen=True)
class Report:
    """A replica's state. `version` grows with each change; `loads` has the rows in flight of each client."""

    version: int
    state: Literal["starting", "ready", "dead"]
    phase: str
    detail: str
    node_id: str
    pid: int
    worker_pid: int | None
    log_dir: str
    catalog: Catalog | None
    serial: bool
    notes: tuple[str, ...]
    served: int
    loads: Mapping[str, int]
    death: Death | None


class Collected(NamedTuple):
    """A client's results, and the replica's death if it has come."""

    results: Batch[RowResult]
    death: Death | None


# From the actor to the worker.


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    log_dir: str
    node_address: str
    cluster_address: str


class RunRows(NamedTuple):
    """A replica numbers the rows of all its clients from 1, and starts them in that order."""

    first_number: int
    rows: Batch[SentRow]


class CancelRows(NamedTuple):
    numbers: list[int]


@dataclass(frozen=True)
class Check:
    """Asks for `Checked`, or else `Failed`."""


ToWorker = Start | RunRows | CancelRows | Check


# From the worker to the actor.


@dataclass(frozen=True)
class Progress:
    phase: str
    detail: str


@dataclass(frozen=True)
class Announced:
    catalog: Catalog


@dataclass(frozen=True)
class Note:
    line: str


@dataclass(frozen=True)
class Ready:
    catalog: Catalog
    serial: bool


@dataclass(frozen=True)
class Checked:
    pass


@dataclass(frozen=True)
class Failed:
    kind: SetupKind
    reason: str


FromWorker = RowResult | Progress | Announced | Note | Ready | Checked | Failed
