"""What a backend is given, and what it provides."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardgym.backends.models import Model
from shardgym.backends.wire import Endpoint
from shardgym.config.plan import ShardSpec
from shardgym.errors import ShardGymError
from shardgym.outcome import Failure

AGENT = "responses_api_agents"
RESOURCES = "resources_servers"
MODEL = "responses_api_models"
ENVIRONMENT = "environment_servers"


@dataclass(frozen=True)
class Catalog:
    """What a replica hosts.

    `agents` are the routes. `sources` maps other names, such as a `task_source`, to a route, and `tasksets`
    does so for a taskset. `refused` says why a hosted name cannot take rows. `servers` gives each server's
    type. `ray_users` are the servers that submit Ray tasks. `extra` is the backend's own.
    `agent_map` is Gym's setting of that name. `allowed_agents` has the kinds of agent that a verifier accepts,
    if it says, and `pairings` each route's kind of agent and its own verifiers. `start_limits` are the seconds
    that its config allows for a start, by key. A replica with a `dry_run` serves nothing, and says there what it did.
    """

    agents: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    tasksets: Mapping[str, str] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    servers: Mapping[str, str] = field(default_factory=dict)
    ray_users: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    agent_map: Mapping[str, str] = field(default_factory=dict)
    allowed_agents: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    pairings: Mapping[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    start_limits: Mapping[str, float] = field(default_factory=dict)
    dry_run: str = ""


def agent_map_of(config: Mapping[str, Any]) -> dict[str, str]:
    """As in Gym, `agent_name` stands for the map's `_default`."""
    mapped, default = config.get("agent_map"), config.get("agent_name")
    pairs = {"_default": default, **(mapped if isinstance(mapped, Mapping) else {})}
    return {str(name): agent for name, agent in pairs.items() if isinstance(agent, str)}


def catalog_of_routes(routes: tuple[str, ...], config: Mapping[str, Any]) -> Catalog:
    """These routes, and the tasksets that the config maps to them."""
    mapped = config.get("environment_server_routes")
    pairs = mapped.items() if isinstance(mapped, Mapping) else ()
    tasksets = {name: route for name, route in pairs if route in routes}
    return Catalog(routes, tasksets=tasksets, agent_map=agent_map_of(config))


class Ticket(NamedTuple):
    """A row's `number` on its replica, and its `place` in a group of `size`. No other group has its `task`."""

    number: int = 0
    task: int = 0
    place: int = 0
    size: int = 1


class Verification(NamedTuple):
    """What travels in a row's place for `ShardSet.verify`."""

    row: Any
    completion: Any


class Aggregation(NamedTuple):
    """What travels in a row's place to ask a route for its own metrics. `results` is a JSON array."""

    shard: str
    route: str
    results: bytes


def _ignore(*args: object) -> None:
    pass


async def _no_port(serve: object, *, is_open: bool = True) -> Endpoint:
    raise StartError("This BackendContext was made without `listen`.")


@dataclass(frozen=True)
class BackendContext:
    """One replica's settings, and its ways to report.

    `config` is the shard's merged config for this replica, and `peers` that of each other shard of a
    backend that `sees_peers`, as NeMo Gym does.
    `progress(phase, detail)` says what is awaited, for status and errors. `announce(catalog)` lets clashes
    between shards be found before a long boot. `note(line)` logs on the driver. `fail(reason)` declares
    the replica dead. `hold(seconds)` says that work outside any row will block the worker for at most that
    long: it is spared `check` until then, and killed afterwards. `hold(0)` ends that.

    `models.model_url(gateway_url, name)` leads to the policy, to a judge, or to a model that the backend has
    given to `add_models(models, wait_seconds)`. `ticket()` is the running row's, in an async `run` or `verify`,
    or the running call's of an episode.
    `refuse(reason)` keeps new rows away, until `refuse("")`. `lose(reason, revivable, by_rows)` is `fail` that may
    be mended by `revive`, and that costs no restart if rows caused it.
    `listen(serve)` offers a service on the worker's port: `serve` gets the socket of each caller who has its key.
    `count_vector_envs(n)` says how many have envs here: a drain waits for them.
    """

    shard: ShardSpec
    replica: int
    ports: range
    config: Mapping[str, Any] = field(repr=False)
    peers: Mapping[str, Mapping[str, Any]] = field(repr=False)
    job_id: str
    log_dir: Path
    node_address: str
    cluster_address: str
    progress: Callable[[str, str], None]
    announce: Callable[[Catalog], None]
    note: Callable[[str], None]
    fail: Callable[[str], None]
    hold: Callable[[float], None]
    gateway_url: str = field(default="", repr=False)
    add_models: Callable[[Sequence[Model], float], None] = _ignore
    ticket: Callable[[], Ticket] = Ticket
    refuse: Callable[[str], None] = _ignore
    lose: Callable[[str, bool, bool], None] = _ignore
    listen: Callable[..., Awaitable[Endpoint]] = _no_port
    count_vector_envs: Callable[[int], None] = _ignore


class StartError(ShardGymError):
    """Start-up failed in a way that the message explains in full, so no traceback is shown."""


class StartCrashError(StartError):
    """A process that start-up needs has died."""


class RowFailedError(ShardGymError):
    """Raised by `run` to give its row exactly this failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def unsupported(message: str) -> RowFailedError:
    """For what an environment does not offer. The message says what to use instead."""
    return RowFailedError(Failure("error", message, "NotSupported"))


class EpisodeEnv:
    """One episode's state in a worker. It gets one call at a time, and each may return an awaitable."""

    #: Whether `call` takes the names of tools, and not of methods. A tool may be named as one of the methods here.
    has_tools = False

    def reset(self) -> Any:
        """`(observation, info)`."""
        raise NotImplementedError

    def step(self, action: Any) -> Any:
        """`(observation, reward, terminated, truncated, info)`."""
        raise NotImplementedError

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What a tool, or any other method, returns."""
        raise NotImplementedError

    def verify(self, completion: Any) -> Any:
        """The result for a completion, as `Backend.verify` gives one, but by this episode's state."""
        raise unsupported("This environment has no verify. Its rewards come from episode.step.")

    def close(self) -> Any:
        """Let go of what is held. A call that has timed out may still be running."""


def call_member(find: Callable[[str], Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`EpisodeEnv.call` for a Python object. An attribute that is no method gives its value."""
    if name.startswith("_"):  # The name may be the policy's choice.
        raise AttributeError(f"{name!r} is private. Only public methods can be called.")
    member = find(name)
    return member(*args, **kwargs) if callable(member) or args or kwargs else member


class Backend:
    """Subclass this, and name the class in a shard's `backend` as `pkg.mod:Class`."""

    #: Whether `run` blocks, and so rows run one at a time. Read after `start`.
    serial = False
    #: Whether an episode's calls block, and so run on a thread of its own. If not, they run on the loop.
    episodes_block = True
    #: Whether blocking episodes take turns on the main thread instead, as what they use is tied to one thread.
    episodes_take_turns = False
    #: The most episodes that one process can hold, if that may be fewer than `max_episodes`.
    most_episodes: int | None = None

    def __init__(self, context: BackendContext) -> None:
        self.context = context

    async def start(self) -> Catalog:
        """Get ready for rows."""
        return self.own_routes()

    def run(self, row: Any, route: str) -> Any:
        """A row's result, or an awaitable of it."""
        raise NotImplementedError

    def verify(self, row: Any, completion: Any, route: str) -> Any:
        """The result for a completion that the trainer has generated, or an awaitable of it."""
        raise unsupported(
            f"Shard {self.context.shard.name!r} cannot score a completion by itself. Use gym.episode(row)."
        )

    def episode(self, row: Any, route: str) -> EpisodeEnv:
        """A new episode's state. This runs where the episode's calls do."""
        raise unsupported(f"Shard {self.context.shard.name!r} has no episodes. Use gym.run_rollouts(rows).")

    async def check(self) -> None:
        """Raise if the replica must be restarted."""

    async def revive(self) -> None:
        """Get ready for rows again, after a revivable `lose`. The rows have been cancelled."""

    async def close(self) -> None:
        """Let go of what is held. Processes are killed afterwards in any case."""

    def own_routes(self) -> Catalog:
        """The catalog for the routes that the shard's config lists."""
        return catalog_of_routes(self.context.shard.routes, self.context.config)
