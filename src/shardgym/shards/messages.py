"""What crosses between a holder of the shards, a replica's actor and its worker.

Rows and results cross as bytes, and errors as data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardgym.backends.base import Catalog
from shardgym.cluster.protocol import ActorUnreachableError, ClusterError
from shardgym.config.plan import Readiness
from shardgym.errors import SetupKind
from shardgym.outcome import Failure
from shardgym.shipping import Imports

# What may only be slow, such as `check()` or a row's clean-up, gets this many times `health_timeout`.
PATIENCE = 3
# How long `close()` may take before the worker is killed.
CLOSE_SECONDS = 5.0


class Rows(NamedTuple):
    """A batch, with a list for each field: an object for each row would cost more than a quick row does.

    `ids` are the rows' on this connection. `groups` is equal for rows that go together, and None for a lone one.
    """

    ids: Sequence[int] = ()
    groups: Sequence[object] = ()
    routes: Sequence[str] = ()
    timeouts: Sequence[float] = ()
    payloads: Sequence[bytes] = ()


class Results(NamedTuple):
    """As `Rows`, but a worker gives each row's number for its id. A failure may have a payload too."""

    ids: list[int]
    failures: list[Failure | None]
    payloads: list[bytes | None]
    seconds: list[float]

    @classmethod
    def empty(cls) -> "Results":
        return cls([], [], [], [])

    def add(self, row_id: int, failure: Failure | None, payload: bytes | None, seconds: float) -> None:
        self.ids.append(row_id)
        self.failures.append(failure)
        self.payloads.append(payload)
        self.seconds.append(seconds)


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


# From the actor to the worker.


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    log_dir: str
    node_address: str
    cluster_address: str


class CancelRows(NamedTuple):
    numbers: list[int]


@dataclass(frozen=True)
class Check:
    """Asks for `Checked`, or else `Failed`."""


# Both number the rows of all clients from 1, in the order of sending. They start in that order too.
ToWorker = Start | Rows | CancelRows | Check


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


FromWorker = Results | Progress | Announced | Note | Ready | Checked | Failed
