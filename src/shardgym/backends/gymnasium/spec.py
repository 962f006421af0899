"""The keys of a `gymnasium` shard."""

from shardgym.backends.listed_routes import read_routes, survey_routes
from shardgym.config.backend_specs import BackendSpec, read_mapping
from shardgym.config.fields import Section
from shardgym.config.plan import MOST_REPLICAS


def _num_envs(shard: Section, key: str) -> int | None:
    """By default, one for each replica. A user's own backend takes the key too, and has no default."""
    replicas = shard.integer("replicas", 1, most=MOST_REPLICAS)
    num_envs = shard.integer(key, replicas if shard.values.get("backend") == "gymnasium" else None)
    if num_envs is not None and num_envs < replicas:
        shard.note(key, f"is the total over {replicas} replicas, so it must be at least {replicas}.")
    return num_envs


SPEC = BackendSpec(
    backend="shardgym.backends.gymnasium.backend:GymnasiumBackend",
    survey=survey_routes,
    keys={
        "env_id": lambda shard, key: shard.text(key, None),
        "num_envs": _num_envs,
        "options": read_mapping,
        "routes": read_routes,
    },
    required={"env_id": "Name a registered environment, such as CartPole-v1."},
    rank=3,
)
