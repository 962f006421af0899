"""Finding the Gym block in whatever the caller passed, as a private copy of plain values."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from shardgym.errors import ConfigProblem, ShardConfigError

_DEEPEST = 100


def find_block(cfg: object) -> tuple[dict[Any, Any], str]:
    """The block and its key path. Raises `ShardConfigError` if there is none."""
    if isinstance(cfg, str | os.PathLike):
        from shardgym.config.loading import load_config

        cfg = load_config(cfg)
    if not isinstance(cfg, Mapping):
        raise ShardConfigError(
            f"A config is a mapping, an OmegaConf config, a path or a ShardPlan, not {type(cfg).__name__}."
        )
    try:
        block, path = _locate(cfg)
        if not isinstance(block, Mapping):
            raise ShardConfigError([ConfigProblem(path, f"must be a mapping, not {type(block).__name__}.")])
        return plain_copy(block), path
    except Exception as error:
        if not type(error).__module__.startswith("omegaconf"):
            raise
        problem = ConfigProblem(str(getattr(error, "full_key", "")), str(error).partition("\n")[0])
        raise ShardConfigError([problem]) from None


def _locate(cfg: Mapping[Any, Any]) -> tuple[object, str]:
    env = cfg.get("env")
    if isinstance(env, Mapping) and env.get("nemo_gym") is not None:
        return env["nemo_gym"], "env.nemo_gym"
    if cfg.get("nemo_gym") is not None:
        return cfg["nemo_gym"], "nemo_gym"
    return cfg, ""


def plain_copy(value: Any, depth: int = 0) -> Any:
    """Copy the mappings and lists in a value, resolving OmegaConf nodes. Other objects are shared."""
    if depth > _DEEPEST:
        raise ShardConfigError(f"The config nests over {_DEEPEST} levels deep, or holds itself. Flatten it.")
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping):
        return {key: plain_copy(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain_copy(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
