"""Resolving shards with Gym's own parser, with no cluster. One child process does all that share a venv."""

import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from shardgym.backends.base import MODEL, StartError
from shardgym.backends.nemo_gym.in_gym import missing_gym
from shardgym.backends.nemo_gym.inventory import Inventory
from shardgym.backends.nemo_gym.packages import Lack
from shardgym.backends.nemo_gym.venvs import PER_SERVER, main_interpreter, main_venv
from shardgym.config.plan import ShardSpec
from shardgym.process.child import module_command, spawn
from shardgym.process.memory_files import memory_file

IMPORT_SECONDS = 120.0
_SECONDS_PER_SHARD = 5.0
_CHILD = "shardgym.backends.nemo_gym.in_offline"
# The trainer passes these when it starts the job. `resolving.py` has a stand-in for the URL.
_STAND_INS = {"policy_api_key": "unused", "policy_model_name": "policy"}


@dataclass
class Resolved:
    """What Gym makes of one shard. Without an `inventory`, either `error` or `unavailable` says why.

    The inventory leaves out `missing_paths`. `entries` are the top-level keys of the shard's files.
    On request, `files` has each file as it is written, in the order of merging,
    and `includes` the files that it pulls in. If the servers share a venv, `lacks` has what it lacks for each.
    """

    inventory: Inventory | None = None
    error: str | None = None
    unavailable: str | None = None
    missing_paths: dict[str, str] = field(default_factory=dict)
    entries: tuple[str, ...] = ()
    files: dict[str, dict[Any, Any]] = field(default_factory=dict, repr=False)
    includes: dict[str, list[str]] = field(default_factory=dict, repr=False)
    lacks: dict[str, Lack] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[Any, Any]:
        """The whole config that the servers get, with a mark in place of each port."""
        import yaml

        from shardgym.config.documents import RecipeLoader
        from shardgym.config.interpolation import Interpolator

        tree = yaml.load(self.inventory.yaml, RecipeLoader) if self.inventory else {}
        return dict(Interpolator(tree).resolve(tree, (), []))

    def settings(self) -> dict[str, dict[Any, Any]]:
        """Each server's own part of the config."""
        servers = self.inventory.servers.values() if self.inventory else ()
        return {one.name: self.values[one.name][one.type][one.implementation] for one in servers}

    def gpu_servers(self) -> list[str]:
        """The servers that claim GPUs, such as a judge that starts a vLLM of its own."""
        servers = self.inventory.servers if self.inventory else {}
        return [
            name
            for name, settings in self.settings().items()
            if any(
                value and str(key).endswith(("num_gpus", "gpus_per_node")) for key, value in settings.items()
            )
            or (
                servers[name].type == MODEL
                and (servers[name].uses_ray or "vllm_serve_kwargs" in settings)
                and not settings.get("base_url")
            )
        ]


def resolve_shards(shards: Sequence[ShardSpec], *, with_files: bool = False) -> dict[str, Resolved]:
    """Blocks for a bounded time, and only reads. What goes wrong is in the result."""
    batches: dict[tuple[str, str], list[ShardSpec]] = {}
    for shard in shards:
        batches.setdefault((main_venv(shard), repr(_surroundings(shard))), []).append(shard)
    resolved = {}
    for (venv, _), batch in batches.items():
        if venv == "current" and (reason := missing_gym()):
            resolved.update({shard.name: Resolved(unavailable=reason) for shard in batch})
            continue
        try:
            resolved.update(_in_child(batch, with_files))
        except (StartError, OSError) as error:
            resolved.update({shard.name: Resolved(error=str(error)) for shard in batch})
    return {shard.name: resolved[shard.name] for shard in shards}


def _surroundings(shard: ShardSpec) -> tuple[dict[str, str], str | None]:
    """The variables and the folder that the shard's `runtime_env` gives it. Both steer where Gym looks."""
    runtime_env = shard.runtime_env or {}
    variables, folder = runtime_env.get("env_vars"), runtime_env.get("working_dir")
    pairs = variables.items() if isinstance(variables, Mapping) else ()
    return (
        {str(name): os.path.expandvars(str(value)) for name, value in pairs},
        folder if isinstance(folder, str) and os.path.isdir(folder) else None,
    )


def _in_child(shards: Sequence[ShardSpec], with_files: bool) -> dict[str, Resolved]:
    interpreter = main_interpreter(shards[0])
    variables, cwd = _surroundings(shards[0])
    env = {**os.environ, "NO_COLOR": "1", "COLUMNS": "400", **variables}
    env.pop("NEMO_GYM_CONFIG_DICT", None)
    limit_seconds = IMPORT_SECONDS + _SECONDS_PER_SHARD * len(shards)
    # The configs hold keys, so they cross in a file that has no name.
    with tempfile.TemporaryDirectory(prefix="shardgym-check-") as folder, memory_file() as file:
        configs = {shard.name: {**_STAND_INS, **shard.config} for shard in shards}
        sharing = {shard.name for shard in shards if shard.server_venv != PER_SERVER}
        pickle.dump((configs, with_files, sharing), file, 5)
        file.flush()
        command = module_command(interpreter.python, _CHILD, file.fileno())
        child = spawn(command, env=env, cwd=cwd, log=Path(folder, "log"), pass_fds=[file.fileno()])
        try:
            code = child.wait(limit_seconds)
        finally:
            child.stop()
            child.wait(5)
        if code is None:
            raise StartError(
                f"NeMo Gym did not resolve the config in {limit_seconds:g} s. Check that "
                f"{interpreter.python} can import it, and that no config path is on a lost mount."
            )
        if code:
            raise StartError(f"Resolving the config with NeMo Gym failed: {child.log_tail(8) or code}")
        file.seek(0)
        replies: dict[str, Resolved] = pickle.load(file)
    return replies
