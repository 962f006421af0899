"""What crosses between a holder of the shards and a replica's actor. `worker_messages.py` goes on from there.

Rows and results cross as bytes, and errors as data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardgym.backends.base import Catalog
from shardgym.backends.models import Model
from shardgym.cluster.protocol import ActorSilentError, ActorUnreachableError, ClusterError
from shardgym.config.plan import Readiness
from shardgym.errors import SetupKind
from shardgym.outcome import Failure
from shardgym.shipping import Imports

# What may only be slow, such as `check()` or a row's clean-up, gets this many times `health_timeout`.
PATIENCE = 3
# How long `close()` may take before the worker is killed.
CLOSE_SECONDS = 5.0
# How long a row or call that has its outcome may keep the worker's thread, before the worker is killed.
STUCK_SECONDS = 1.5
# However crowded the worker is, a row or call gets at most this many times its timeout.
MOST_STRETCH = 10
# How long a backend may take to find out what a row that has timed out is waiting for.
INQUIRY_SECONDS = 0.2
WAITING_FOR_SERVICES = "waiting for services"
CUT_OFF = "cut off"
DRAINING = "draining"


# The client, the id of the group's first row, and its size. The ids in a group follow one another.
GroupKey = tuple[str, int, int]


class Rows(NamedTuple):
    """A batch, with a list for each field: an object for each row would cost more than a quick row does.

    `ids` are the rows' on this connection. `groups` has a `GroupKey` for each row, and None for a lone one.
    `priorities` is empty if all are 0. `keys` are the ids of their outcomes, as numbers.
    """

    ids: Sequence[int] = ()
    groups: Sequence[GroupKey | None] = ()
    routes: Sequence[str] = ()
    timeouts: Sequence[float] = ()
    payloads: Sequence[bytes] = ()
    priorities: Sequence[float] = ()
    keys: Sequence[int] = ()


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


class PolicyState(NamedTuple):
    """What the holders of the shards have asked for. `urls` are those of the last of `moves` calls, if any.

    A pause is `overdue` once it has outlasted its timeout. It still holds requests then, but no clocks.
    """

    version: int = 0
    moves: int = 0
    urls: tuple[str, ...] = ()
    paused: bool = False
    overdue: bool = False


class Life(NamedTuple):
    """One generation's start. No other actor of the job has the same `actor_number`."""

    generation: int
    actor_number: int
    policy: PolicyState


class Hold(NamedTuple):
    """Why a replica takes no rows for now. With a `failure`, rows wait for it only within their timeout."""

    phase: str
    reason: str
    failure: Failure | None = None


class Traffic(NamedTuple):
    """One model's requests through one actor's gateway so far. `seconds` is the sum over those that `ended`."""

    requests: int
    repeats: int
    failures: int
    ended: int
    seconds: float
    urls_down: int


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
    endpoint_timeout: float
    models: tuple[Model, ...]
    env: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    shipment: bytes = field(repr=False)
    postprocess: bytes | None = field(repr=False)
    driver_host: str = ""


@dataclass(frozen=True)
class Death:
    """Why a replica stopped serving.

    `by_row` says that a row's own code provably did it, and `deliberate` that we killed it to end a stuck
    row. `started` are the asker's rows that had begun, and `culprit` is the one whose code was running.
    If it is `warm`, the actor and the worker live, and can begin the next generation. `by_host` says that
    its host, or the link to it, was lost, which is the fault of neither the replica nor its rows. One that
    was `drained` had handed over the result of all that it had begun.
    """

    reason: str
    kind: SetupKind = "crashed"
    by_row: bool = False
    deliberate: bool = False
    reachable: bool = True
    started: frozenset[int] | None = None
    culprit: int | None = None
    warm: bool = False
    by_host: bool = False
    drained: bool = False


class News(NamedTuple):
    """For one client. `returned` are the ids of rows that have not begun, and will not, as a hold was on.

    `waits` has, for each result, the seconds that its row waited here. `rival` is the lowest priority of
    the other clients that use the replica, if any do.
    """

    results: Results
    returned: Sequence[int]
    hold: Hold | None
    death: Death | None
    traffic: Mapping[str, Traffic]
    waits: Sequence[float]
    rival: float | None


def death_of_actor(error: ClusterError, host: str) -> Death:
    if isinstance(error, ActorSilentError):
        return Death(f"The replica's actor on {host} is lost: {error}", reachable=False)
    if isinstance(error, ActorUnreachableError):
        return Death(f"The replica's actor, or {host}, is lost: {error}", reachable=False, by_host=True)
    return Death(f"The replica's actor on {host} died: {error}")


class Occupancy(NamedTuple):
    """What one replica holds for all holders. `most_episodes` is 0 until it has been asked for one."""

    running_rows: int = 0
    waiting_rows: int = 0
    episodes: int = 0
    most_episodes: int = 0
    vector_envs: int = 0


@dataclass(frozen=True)
class Report:
    """A replica's state. `version` grows with each change; `loads` has the rows in flight of each client."""

    version: int
    state: Literal["starting", "ready", "dead"]
    phase: str
    detail: str
    node_id: str
    host: str
    pid: int
    worker_pid: int | None
    log_dir: str
    catalog: Catalog | None
    serial: bool
    notes: tuple[str, ...]
    served: int
    loads: Mapping[str, int]
    traffic: Mapping[str, Traffic]
    policy_version: int
    death: Death | None
    occupancy: Occupancy
    draining: bool
    model_urls: Mapping[str, tuple[str, ...]]
