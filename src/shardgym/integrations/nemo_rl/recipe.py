"""From a recipe's `env` to a plan, with the defaults that NeMo RL gives its own Gym actor."""

import importlib.metadata
import importlib.util
import os
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgym import ShardConfigError, ShardPlan, parse_shard_plan
from shardgym.config.block import find_block
from shardgym.config.documents import as_mapping, read_document
from shardgym.config.overrides import merge
from shardgym.config.plan import ShardSpec

_CONNECTIONS_PER_HOST = 16_384
_DEFAULTS = {
    "global_aiohttp_connector_limit_per_host": _CONNECTIONS_PER_HOST,
    "global_aiohttp_connector_limit": 65_536,
    # Our own default would hold back most rows of a large step.
    "max_in_flight": _CONNECTIONS_PER_HOST,
}
_ENV_FILE = "nemo_gym_env.yaml"
_THEIR_ACTOR = "nemo_rl.environments.nemo_gym.NemoGym"
_UV_SECONDS = 60


def block_of(env_configs: Any) -> dict[str, Any]:
    """A copy of `env.nemo_gym`. Raises `ShardConfigError`."""
    if not isinstance(env_configs, Mapping) or env_configs.get("nemo_gym") is None:
        raise ShardConfigError("env_configs has no nemo_gym block. Pass the recipe's `env` section.")
    return find_block({"env": env_configs})[0]


def plan_of(block: Mapping[str, Any]) -> ShardPlan:
    """What the block leaves unset is as under NeMo RL. Raises `ShardConfigError`."""
    unset = {key: value for key, value in (_DEFAULTS | _folders()).items() if block.get(key) is None}
    plan = parse_shard_plan({"env": {"nemo_gym": {**block, **unset}}})
    beneath = {
        # The trainer loads the policy while the shards start.
        "model_endpoint_readiness_timeout_seconds": plan.spinup_timeout,
        **_env_file(),
    }
    shards = [_as_under_nemo_rl(one, beneath) if one.backend == "nemo_gym" else one for one in plan.shards]
    return replace(plan, shards=tuple(shards))


def with_gym_venv(plan: ShardPlan) -> ShardPlan:
    """Where the trainer's venv has no NeMo Gym, NeMo RL's venv for it stands in. Ray must be connected."""
    lacking = [
        shard.name
        for shard in plan.shards
        if shard.backend == "nemo_gym"
        and shard.server_venv in ("per_server", "current")
        and shard.setting("gym_venv") == "current"
        and "py_executable" not in (shard.runtime_env or {})
    ]
    if not lacking or any(importlib.metadata.distributions(name="nemo-gym")) or _checkout() is None:
        return plan
    venv = _their_venv()
    shards = (_in_venv(shard, venv) if shard.name in lacking else shard for shard in plan.shards)
    return replace(plan, shards=tuple(shards))


def _in_venv(shard: ShardSpec, venv: str) -> ShardSpec:
    if shard.server_venv == "current":
        return replace(shard, server_venv=venv)
    return replace(shard, settings={**shard.settings, "gym_venv": venv})


def _their_venv() -> str:
    from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
    from nemo_rl.utils.venvs import create_local_venv_on_each_node

    python = get_actor_python_env(_THEIR_ACTOR)
    if python.startswith("uv"):
        python = create_local_venv_on_each_node(python, _THEIR_ACTOR)
    return str(Path(python).parents[1])


def _as_under_nemo_rl(shard: ShardSpec, beneath: dict[str, Any]) -> ShardSpec:
    # The policy is the trainer's own server, and must not be sent a key that is meant for a hosted one.
    return replace(shard, config=merge(beneath, {**shard.config, "policy_api_key": "dummy_key"}, {}))


def _folders() -> dict[str, str]:
    """Those in which an image has its venvs and packages."""
    folders = {}
    if venvs := os.environ.get("NEMO_GYM_VENV_DIR"):
        folders["uv_venv_dir"] = venvs
    if os.environ.get("NRL_CONTAINER"):
        try:
            cache = subprocess.check_output(["uv", "cache", "dir"], text=True, timeout=_UV_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            raise ShardConfigError(
                f"NRL_CONTAINER is set, but `uv cache dir` failed: {error}. Put uv on PATH, or unset it."
            ) from None
        folders["uv_cache_dir"] = cache.strip()
    return folders


def _checkout() -> Path | None:
    spec = importlib.util.find_spec("nemo_rl")
    return Path(spec.origin).parents[1] if spec and spec.origin else None


def _env_file() -> dict[str, Any]:
    """Read here and not by Gym, so that the keys in it are kept out of errors and logs."""
    checkout = _checkout()
    if checkout is None or not (path := checkout / _ENV_FILE).is_file():
        return {}
    return as_mapping(read_document(path) or {}, path)
