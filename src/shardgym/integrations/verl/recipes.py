"""The shards of a recipe, which the reward function and the agent loop have in common."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from shardgym import ShardSet, build_sharded_gym_actors, load_config
from shardgym.config import arguments
from shardgym.config.fields import did_you_mean, shown
from shardgym.errors import ShardConfigError
from shardgym.integrations.verl.sharing import Shared

KEYS = ("recipe", "overrides", "route", "timeout")


@dataclass(frozen=True)
class Recipe:
    """`options` are for each `verify` or `episode`."""

    shards: Shared
    options: Mapping[str, Any]

    @classmethod
    def of(cls, settings: Mapping[str, Any], known: Collection[str], owner: str) -> "Recipe":
        """Raises `ShardConfigError`, also for a key that is not among the `known` ones of its `owner`."""
        for key in settings:
            if key not in known:
                raise ShardConfigError(
                    f"{owner} takes no {key!r}, only {', '.join(known)}.{did_you_mean(key, known)}"
                )
        path, overrides = settings.get("recipe"), settings.get("overrides", [])
        if not isinstance(path, str):
            raise ShardConfigError(f"recipe must be the path of a config file, not {shown(path)}.")
        if not isinstance(overrides, list | tuple) or not all(isinstance(each, str) for each in overrides):
            raise ShardConfigError("overrides must be a list of texts, such as ['++spinup_timeout=600'].")
        options = {key: settings[key] for key in ("route", "timeout") if key in settings}
        if "timeout" in options:
            arguments.positive("timeout", options["timeout"])
        start = functools.partial(_start, path, list(overrides))
        return cls(Shared.of({"recipe": path, "overrides": overrides}, start), options)


def _start(path: str, overrides: list[str]) -> ShardSet:
    return build_sharded_gym_actors(load_config(path, overrides))


def plain(value: Any) -> Any:
    """A part of verl's config, apart from the rest, which would travel with it."""
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
