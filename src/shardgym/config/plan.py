"""The frozen result of parsing a config. Actors import this, so it imports nothing heavy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

MOST_REPLICAS = 100_000
STRATEGIES = ("STRICT_SPREAD", "SPREAD", "PACK", "STRICT_PACK")


@dataclass(frozen=True)
class Service:
    """An external service that must answer before a shard counts as started."""

    name: str
    url: str = field(repr=False)
    expected_backends: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Readiness:
    services: tuple[Service, ...]
    timeout_seconds: float
    poll_interval_seconds: float
    request_timeout_seconds: float


@dataclass(frozen=True)
class ShardSpec:
    """One shard. `config` is the merged config that Gym gets; `path` is the shard's key path."""

    name: str
    path: str
    backend: str
    replicas: int
    actor_cpus: float
    actor_gpus: float
    actor_memory: int
    nodes: str | Mapping[str, str]
    port_range_low: int
    port_range_high: int
    config_paths: tuple[str, ...]
    entrypoint: str | type | None
    routes: tuple[str, ...]
    env_id: str | None
    num_envs: int | None
    readiness: Readiness | None
    rollout_timeout: float
    max_restarts: int
    max_in_flight: int
    health_timeout: float
    endpoint_timeout: float
    server_venv: str
    server_launch: str
    # These may hold secrets.
    runtime_env: Mapping[str, Any] | None = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    config: Mapping[str, Any] = field(repr=False)
    #: The keys of its backend that have no field above.
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_episodes: int = 10_000
    episode_idle_timeout: float = 3600.0
    restart_window: float = 3600.0
    max_replicas: int | None = None

    @property
    def is_elastic(self) -> bool:
        """Whether it grows and shrinks by itself."""
        return (self.max_replicas or 0) > self.replicas

    def setting(self, key: str) -> Any:
        """The value of any key that its backend declares."""
        return self.settings[key] if key in self.settings else getattr(self, key)

    def log_dir(self, replica: int) -> str | None:
        """The replica's own folder under `nemo_gym_log_dir`, if that is set."""
        base = self.config.get("nemo_gym_log_dir")
        return f"{base}/{replica}" if base and (self.replicas > 1 or replica) else base

    def replica_config(self, replica: int, ports: range) -> dict[str, Any]:
        """`config` with the replica's own port slice and log folder."""
        config = dict(self.config)
        if ports:
            config.update(port_range_low=ports[0], port_range_high=ports[-1])
        if log_dir := self.log_dir(replica):
            config["nemo_gym_log_dir"] = log_dir
        return config


@dataclass(frozen=True)
class ShardPlan:
    """All that a config asks for. `path` is the key path of the block, such as `env.nemo_gym`."""

    shards: tuple[ShardSpec, ...]
    placement_strategy: str
    spinup_timeout: float
    placement_timeout: float
    allowed_duplicate_entries: tuple[str, ...]
    required_env: tuple[str, ...]
    cpu_pools: Mapping[str, "CPUResourcesConfig"]
    sharded: bool
    path: str
    #: Whether the user gave `spinup_timeout`. If not, Gym's own limits may extend it.
    spinup_is_set: bool = False

    def key(self, name: str) -> str:
        """The full path of a block key, as the user would write it in an override."""
        return f"{self.path}.{name}" if self.path else name
