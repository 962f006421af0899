"""The environment and reward tier of an RL job, sharded on Ray.

Names load on first use. Every helper process imports this package, and most need neither Ray nor pydantic.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shardgym.checks.registry import register_check
    from shardgym.checks.running import preflight
    from shardgym.cluster.embedded.local import local_cluster
    from shardgym.config.loading import load_config
    from shardgym.config.parsing import parse_shard_plan
    from shardgym.config.plan import ShardPlan
    from shardgym.config.resources import CPUResourcesConfig
    from shardgym.cpu_actors.auto_workers import AutoCPUWorkers
    from shardgym.cpu_actors.cursor import BundleError
    from shardgym.cpu_actors.launcher import CPUActorLauncher
    from shardgym.cpu_actors.manager import (
        CPUResourceManager,
        clear_cpu_resource_manager,
        format_cpu_resource_manager_uninitialized_error,
        get_cpu_resource_manager,
        register_cpu_resources,
        set_cpu_resource_manager,
    )
    from shardgym.errors import (
        ClosedError,
        CPUCapacityError,
        OutcomeError,
        PoolTimeoutError,
        ShardConfigError,
        ShardGymError,
        ShardSetupError,
        WorkerStartError,
    )
    from shardgym.outcome import Failure, Outcome
    from shardgym.pools.pool import WorkerPool
    from shardgym.shards.build import build_sharded_gym_actors
    from shardgym.shards.episodes.episode import Episode
    from shardgym.shards.group import Group
    from shardgym.shards.shard_set import ShardSet
    from shardgym.vector.errors import RemoteEnvError, ReplicaLostError

__version__ = "0.2.0"

__all__ = [
    "AutoCPUWorkers",
    "BundleError",
    "CPUActorLauncher",
    "CPUCapacityError",
    "CPUResourceManager",
    "CPUResourcesConfig",
    "ClosedError",
    "Episode",
    "Failure",
    "Group",
    "Outcome",
    "OutcomeError",
    "PoolTimeoutError",
    "RemoteEnvError",
    "ReplicaLostError",
    "ShardConfigError",
    "ShardGymError",
    "ShardPlan",
    "ShardSet",
    "ShardSetupError",
    "WorkerPool",
    "WorkerStartError",
    "build_sharded_gym_actors",
    "clear_cpu_resource_manager",
    "format_cpu_resource_manager_uninitialized_error",
    "get_cpu_resource_manager",
    "load_config",
    "local_cluster",
    "parse_shard_plan",
    "preflight",
    "register_check",
    "register_cpu_resources",
    "set_cpu_resource_manager",
]

_MODULES = {
    "checks.registry": ("register_check",),
    "checks.running": ("preflight",),
    "cluster.embedded.local": ("local_cluster",),
    "config.loading": ("load_config",),
    "config.parsing": ("parse_shard_plan",),
    "config.plan": ("ShardPlan",),
    "config.resources": ("CPUResourcesConfig",),
    "errors": (
        "CPUCapacityError",
        "ClosedError",
        "OutcomeError",
        "PoolTimeoutError",
        "ShardConfigError",
        "ShardGymError",
        "ShardSetupError",
        "WorkerStartError",
    ),
    "outcome": ("Failure", "Outcome"),
    "cpu_actors.cursor": ("BundleError",),
    "cpu_actors.auto_workers": ("AutoCPUWorkers",),
    "cpu_actors.launcher": ("CPUActorLauncher",),
    "cpu_actors.manager": (
        "CPUResourceManager",
        "clear_cpu_resource_manager",
        "format_cpu_resource_manager_uninitialized_error",
        "get_cpu_resource_manager",
        "register_cpu_resources",
        "set_cpu_resource_manager",
    ),
    "pools.pool": ("WorkerPool",),
    "shards.build": ("build_sharded_gym_actors",),
    "shards.episodes.episode": ("Episode",),
    "shards.group": ("Group",),
    "shards.shard_set": ("ShardSet",),
    "vector.errors": ("RemoteEnvError", "ReplicaLostError"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
