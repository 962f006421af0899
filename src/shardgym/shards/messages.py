"""What crosses between a driver and a replica. Rows and results cross as bytes, and errors as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardgym.backends.base import Catalog
from shardgym.cluster.protocol import ActorUnreachableError, ClusterError
from shardgym.config.plan import Readiness
from shardgym.errors import SetupKind
from shardgym.outcome import Failure

# These two are plain tuples because one is made for each row.
# A row's id, its group (None if it is alone), route, timeout in seconds, and pickle.
WireRow = tuple[int, object, str, float, bytes]
# A row's id, its failure or None, the pickle of its result if it has one, and the seconds that it ran.
WireResult = tuple[int, Failure | None, bytes | None, float]

# What may only be slow, such as `check()` or a row's clean-up, gets this many times `health_timeout`.
PATIENCE = 3
# How long `close()` may take before the worker is killed.
CLOSE_SECONDS = 5.0


@dataclass(frozen=True)
class Assignment:
    """All that one replica is told. `shipment` may hold users' objects, so only the worker unpickles it."""

    shard: str
    replica: int
    job_id: str
    ports: range
    log_dir: str | None
    cwd: str
    import_paths: tuple[str, ...]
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
