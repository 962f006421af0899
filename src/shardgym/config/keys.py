"""Which key of the block belongs to whom."""

from shardgym.config.backend_specs import built_in

SHARDING_KEYS = (
    "shards",
    "placement_strategy",
    "spinup_timeout",
    "common_inherited_overlays",
    "common_overrides",
    "allowed_duplicate_entries",
)
JOB_KEYS = ("placement_timeout", "cpu_pools", "required_env")
# Set in the block for all shards; `common_overrides` or a shard's `overrides` may change them.
PER_SHARD_KEYS = (
    "external_service_readiness",
    "rollout_timeout",
    "max_restarts",
    "restart_window",
    "max_in_flight",
    "health_timeout",
    "max_episodes",
    "episode_idle_timeout",
    *dict.fromkeys(key for spec in built_in().values() for key in spec.inherited_keys),
)
BLOCK_KEYS = SHARDING_KEYS + JOB_KEYS + PER_SHARD_KEYS

SHARD_KEYS = (
    "name",
    "inherited_overlays",
    "overrides",
    "replicas",
    "max_replicas",
    "actor_cpus",
    "port_range_low",
    "port_range_high",
    "nodes",
    "actor_gpus",
    "actor_memory",
    "runtime_env",
    "backend",
    *dict.fromkeys(key for spec in built_in().values() for key in spec.keys),
)

# Mappings that are settings of Gym as a whole, and so no overlays.
GYM_SETTINGS = (
    "head_server",
    "telemetry",
    "token_id_capture",
    "environment_server_routes",
    "agent_map",
    "fan_out",
)
# NeMo RL keeps these in the block for its own use.
TRAINER_KEYS = (
    "invalid_tool_call_patterns",
    "thinking_tags",
    "tokenizer_config",
    "effort_levels",
    "pad_dynamic_image_shapes",
    "is_trajectory_collection",
)
