"""What the orchestration needs from a cluster. Real Ray and the fake both provide it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from shardgym.cluster.loop_thread import LoopThread
from shardgym.errors import ShardGymError
from shardgym.placement.resources import Node, Resources

# Whom a placement group is for. One for the `caller` is handed out, and is of use even once this process has gone.
Purpose = Literal["shards", "pool", "caller"]
# Why a call has no answer, through no fault of the actor: it or its answer is on the way, or the host is cut off.
Delay = Literal["transfer", "cut"]


class ClusterError(ShardGymError, RuntimeError):
    """A call to the cluster, or to one of its actors, failed."""


class MethodError(ClusterError):
    """The actor's method raised, and the actor lives on."""


class MethodTimeoutError(MethodError):
    """The actor's method raised a `TimeoutError` of its own. That is not our deadline."""


class ActorLostError(ClusterError):
    """The actor is dead."""


class ActorUnreachableError(ActorLostError):
    """The actor does not answer, and its node may be gone."""


class ActorSilentError(ActorUnreachableError):
    """The actor does not answer, although its host does."""


class RuntimeEnvError(ClusterError):
    """The actor's runtime env could not be set up."""


class DisconnectedError(ClusterError):
    """This process has left the cluster, or the cluster does not answer."""


@dataclass(frozen=True)
class Request:
    """One bundle of a reservation. `selector` is a Ray label selector."""

    need: Resources
    selector: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """Where an actor runs; the first argument of its constructor. Only the fake sets `simulation`."""

    node_id: str
    node_address: str
    cluster_address: str
    pid: int
    simulation: Any = None
    host: str = ""


@dataclass(frozen=True)
class ActorSpec:
    """An actor that holds `factory(site, *args)`, in a bundle, on `node_id`, or else on the caller's node."""

    factory: Callable[..., object]
    args: tuple[Any, ...] = ()
    reservation: Any = None
    bundle: int = 0
    need: Resources = field(default_factory=Resources)
    runtime_env: Mapping[str, Any] | None = None
    label: str = ""
    revived: bool = False  # Whether the cluster itself starts it again after a death.
    node_id: str | None = None


@dataclass(frozen=True)
class Measurement:
    """A gauge's new value, a counter's increase, or a histogram's new samples."""

    name: str
    kind: str
    tags: Mapping[str, str]
    values: Sequence[float]


@dataclass(frozen=True)
class Notice:
    """A text that the cluster keeps, even once the process that posted it, its `writer`, has died."""

    text: str
    writer: str
    writer_lives: bool


class Cluster(Protocol):
    """Every coroutine runs on `loop_thread`'s loop, and raises only `ClusterError`."""

    loop_thread: LoopThread
    #: Whether anyone may read its notices. If not, they need not be kept up to date.
    is_watched: bool

    async def nodes(self) -> list[Node]:
        """The nodes that the cluster believes to be alive."""

    async def autoscales(self) -> bool:
        """Whether nodes may be added on demand."""

    async def reserve(self, requests: Sequence[Request], strategy: str, purpose: Purpose = "shards") -> Any:
        """Ask for a placement group, without waiting for it."""

    async def locate(self, reservation: Any) -> list[str | None]:
        """The node of each bundle; None for one that has no place now."""

    async def release(self, reservation: Any) -> None:
        """Give a placement group back. Its actors die."""

    async def spawn(self, spec: ActorSpec) -> Any:
        """Ask for an actor, without waiting for it. The handle can be pickled."""

    def call(self, actor: Any, method: str, *args: Any) -> Awaitable[Any]:
        """Call an async method of the actor's object. The caller sets the deadline."""

    async def delay(self, actor: Any, seconds: float) -> Delay | None:
        """What holds up this session's open calls to the actor, as far as that shows within `seconds`."""

    async def kill(self, actor: Any) -> None:
        """End an actor at once, or as soon as its host can be reached."""

    async def record(self, measurements: Sequence[Measurement]) -> None:
        """Pass metrics on to the cluster's own monitoring."""

    async def post(self, key: str, text: str) -> None:
        """Put up a notice that any process can read, in place of the one that has this key."""

    async def notices(self, prefix: str) -> dict[str, Notice]:
        """Those whose keys begin so."""

    async def take_down(self, keys: Sequence[str]) -> None:
        """Remove the notices with these keys. A key that ends in `/` stands for all that begin with it."""

    def session(self) -> "Cluster":
        """A view of the same cluster, whose `close` undoes only what was done through it."""

    async def close(self) -> None:
        """Kill the actors and release the reservations of this session, even half-made ones."""
