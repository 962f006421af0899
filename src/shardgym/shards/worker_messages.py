"""What crosses between a replica's actor and its worker, beside `Rows` and `Results`."""

from dataclasses import dataclass
from typing import NamedTuple

from shardgym.backends.base import Catalog
from shardgym.backends.models import Model
from shardgym.backends.wire import Endpoint
from shardgym.errors import SetupKind
from shardgym.outcome import Failure
from shardgym.process.stacks import Stack
from shardgym.shards.messages import Assignment, Results, Rows

# From the actor to the worker.


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    log_dir: str
    node_address: str
    cluster_address: str
    gateway_url: str
    actor_number: int


class Revive(NamedTuple):
    """After a warm `Failed`. Asks for `Ready`, or else `Failed`. The rows up to `last_number` are forgotten."""

    last_number: int


class CancelRows(NamedTuple):
    numbers: list[int]


class Locate(NamedTuple):
    """Cancels rows that have timed out, and first asks for `Located`. By number: whether no model is the cause."""

    rows: dict[int, bool]


@dataclass(frozen=True)
class Check:
    """Asks for `Checked`, or else `Failed`."""


@dataclass(frozen=True)
class Listen:
    """Asks for `Listening`."""


@dataclass(frozen=True)
class OpenPort:
    """Asks for `PortOpened`."""


class Reviewed(NamedTuple):
    """The answer to `Review`: the call's true failure."""

    number: int
    failure: Failure | None


# Both number the rows of all clients from 1, in the order of sending. They start in that order too, or say `Overtook`.
ToWorker = Listen | OpenPort | Reviewed | Start | Revive | Rows | CancelRows | Locate | Check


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
class Models:
    """For the gateway. The first start waits up to `wait_seconds` until each can be reached."""

    models: tuple[Model, ...]
    wait_seconds: float


@dataclass(frozen=True)
class Refusing:
    """The backend wants no new rows, until it sends this with no reason."""

    reason: str


@dataclass(frozen=True)
class Ready:
    catalog: Catalog
    serial: bool


class Overtook(NamedTuple):
    """This row is about to begin ahead of rows with lower numbers, so the shared state will not show it."""

    number: int


class Located(NamedTuple):
    """What a row is waiting for, as a sentence. Unless it `is_final`, a closer account may follow."""

    number: int
    words: str
    stack: Stack = ()
    is_final: bool = True


@dataclass(frozen=True)
class Checked:
    pass


@dataclass(frozen=True)
class Failed:
    """A `warm` worker has dropped its rows, and waits for `Revive`. `by_rows` costs no restart."""

    kind: SetupKind
    reason: str
    warm: bool = False
    by_rows: bool = False


@dataclass(frozen=True)
class PortOpened:
    """The worker's port now serves other hosts too."""


class Listening(NamedTuple):
    """Where episodes are served, or else why they cannot be."""

    endpoint: Endpoint | str


class Review(NamedTuple):
    """A call of an episode has ended. `began` is by the loop's clock, which the actor shares."""

    number: int
    route: str
    began: float
    failure: Failure | None


FromWorker = (
    Listening
    | PortOpened
    | Review
    | Results
    | Progress
    | Announced
    | Note
    | Models
    | Refusing
    | Ready
    | Overtook
    | Located
    | Checked
    | Failed
)
