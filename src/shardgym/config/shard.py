"""Parsing of one shard, on top of the settings that it inherits."""

import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.config.backend_specs import DEFAULT_BACKEND, IMPORT_STRING, built_in, spec_of
from shardgym.config.block import plain_copy
from shardgym.config.fields import Layers, Section, did_you_mean, shown
from shardgym.config.keys import BLOCK_KEYS, JOB_KEYS, SHARD_KEYS, SHARDING_KEYS, TRAINER_KEYS
from shardgym.config.plan import MOST_REPLICAS, ShardSpec
from shardgym.config.readiness import parse_readiness

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_NODE_KINDS = ("prefer_cpu", "cpu", "gpu", "any")
_PORT_KEYS = ("port_range_low", "port_range_high")
_DEFAULT_PORTS = (5000, 5999)
# Ray counts resources in steps of this size.
_SMALLEST_SHARE = 0.0001
# The fields of `ShardSpec` that hold keys of one backend or another, as they are for a shard of any other.
_UNSET: dict[str, Any] = {
    "config_paths": (),
    "entrypoint": None,
    "routes": (),
    "env_id": None,
    "num_envs": None,
    "options": {},
}
_FIELDS = {field.name for field in dataclasses.fields(ShardSpec)}


def check_overrides(overrides: Section) -> None:
    """Note the keys that have no place in `overrides` or `common_overrides`."""
    for key in (*SHARDING_KEYS, *JOB_KEYS):
        if key in overrides:
            overrides.note(key, "holds for the whole job. Move it up into the Gym block itself.")
    for key in (
        "config_paths",
        "replicas",
        "max_replicas",
        "actor_cpus",
        "actor_gpus",
        "actor_memory",
        "inherited_overlays",
    ):
        if key in overrides:
            overrides.note(key, "is a shard key. Set it on the shard, beside its name.")


def parse_shard(shard: Section, inherited: Sequence[Section]) -> ShardSpec:
    """Parse a shard. `inherited` are the layers of its config that lie below its own `overrides`."""
    shard.reject_unknown(SHARD_KEYS, " Settings for Gym go under the shard's overrides.")
    name = _name(shard)
    backend = _backend(shard)
    overrides = shard.section("overrides")
    check_overrides(overrides)
    merged = Layers([*inherited, overrides])
    low, high = _ports(shard, merged)
    replicas = shard.integer("replicas", 1, most=MOST_REPLICAS)
    max_replicas = shard.integer("max_replicas", replicas, most=MOST_REPLICAS)
    if max_replicas < replicas:
        shard.note("max_replicas", f"{max_replicas} is below replicas ({replicas}). Raise it, or remove it.")
    spec = spec_of(backend)
    own = {key: read(shard, key) for key, read in spec.keys.items()}
    # A block's keys reach every shard, so a wrong value is wrong whichever backends are in use.
    own |= {
        key: read(merged, key) for each in built_in().values() for key, read in each.inherited_keys.items()
    }

    dropped = {*BLOCK_KEYS, *TRAINER_KEYS, "config_paths"}
    config = {key: value for key, value in merged.values.items() if key not in dropped and value is not None}
    config.update(port_range_low=low, port_range_high=high)
    if config_paths := own.get("config_paths"):
        config["config_paths"] = list(config_paths)
    if log_dir := merged.text("nemo_gym_log_dir", ""):
        config["nemo_gym_log_dir"] = f"{log_dir.rstrip('/')}/{name}"
    merged.section("environment_server_routes")

    return ShardSpec(
        name=name,
        path=shard.path,
        backend=backend,
        replicas=replicas,
        max_replicas=max_replicas,
        actor_cpus=_share(shard, "actor_cpus", shard.number("actor_cpus", spec.actor_cpus)),
        actor_gpus=_gpus(shard),
        actor_memory=shard.size("actor_memory", 0),
        nodes=_nodes(shard),
        port_range_low=low,
        port_range_high=high,
        readiness=parse_readiness(merged.section("external_service_readiness")),
        rollout_timeout=merged.number("rollout_timeout", 3600.0),
        max_restarts=merged.integer("max_restarts", 3, least=0),
        restart_window=merged.number("restart_window", ShardSpec.restart_window),
        max_in_flight=merged.integer("max_in_flight", 1024),
        health_timeout=merged.number("health_timeout", 10.0),
        max_episodes=merged.integer("max_episodes", ShardSpec.max_episodes),
        episode_idle_timeout=merged.number("episode_idle_timeout", ShardSpec.episode_idle_timeout),
        runtime_env=shard.section("runtime_env").values or None,
        config=plain_copy(config),
        settings={key: value for key, value in own.items() if key not in _FIELDS},
        **copy.deepcopy(_UNSET) | {key: value for key, value in own.items() if key in _FIELDS},
    )


def _name(shard: Section) -> str:
    shard.require("name", "Give the shard a unique name.")
    name = shard.text("name", "")
    if name and not _NAME.fullmatch(name):
        shard.note("name", f"{name!r} must be a letter or digit, then letters, digits, '_', '.' or '-'.")
    return name


def _backend(shard: Section) -> str:
    backend, known = shard.text("backend", DEFAULT_BACKEND), built_in()
    if backend not in known:
        if not IMPORT_STRING.fullmatch(backend):
            shard.note(
                "backend",
                f"must be {', '.join(known)} or an import string such as 'pkg.mod:Backend', "
                f"not {backend!r}.{did_you_mean(backend, known)}",
            )
        return backend
    for key, remedy in known[backend].required.items():
        shard.require(key, remedy)
    seen = set(known[backend].keys)
    for other, spec in known.items():
        for key in spec.keys:
            if key in shard and key not in seen:
                shard.note(key, f"has no effect on a {backend} shard. Remove it, or set backend: {other}.")
                seen.add(key)
    return backend


def _share(shard: Section, key: str, amount: float) -> float:
    if 0 < amount < _SMALLEST_SHARE:
        shard.note(key, f"must be at least {_SMALLEST_SHARE}, the least that Ray can reserve.")
    return amount


def _gpus(shard: Section) -> float:
    gpus = _share(shard, "actor_gpus", shard.number("actor_gpus", 0, zero=True))
    if gpus > 1 and gpus != int(gpus):
        shard.note("actor_gpus", f"must be a whole number or a fraction below 1, not {gpus}.")
    if gpus and shard.values.get("nodes") == "cpu":
        shard.note("nodes", "'cpu' means nodes without a GPU, but actor_gpus asks for one. Remove either.")
    return gpus


def _nodes(shard: Section) -> str | Mapping[str, str]:
    nodes = shard.values.get("nodes")
    if not isinstance(nodes, Mapping):
        if nodes is not None and nodes not in _NODE_KINDS:
            wanted = f"{', '.join(_NODE_KINDS)} or a mapping of node labels"
            shard.note("nodes", f"must be {wanted}, not {shown(nodes)}.{did_you_mean(nodes, _NODE_KINDS)}")
        return nodes if nodes in _NODE_KINDS else _NODE_KINDS[0]
    labels = shard.section("nodes")
    return {str(label): labels.text(label, "") for label in nodes if label in labels}


def _ports(shard: Section, merged: Section) -> tuple[int, int]:
    inherited = _port_range(merged, _DEFAULT_PORTS)
    return _port_range(shard, inherited)


def _port_range(section: Section, default: tuple[int, int]) -> tuple[int, int]:
    given = [key for key in _PORT_KEYS if key in section]
    low: Any
    high: Any
    low, high = (section.integer(key, None, most=65535) for key in _PORT_KEYS)
    if len(given) == 1:
        section.note(given[0], "set both port_range_low and port_range_high, or neither.")
    if low is None or high is None:
        return default
    if low > high:
        section.note("port_range_low", f"{low} is above port_range_high ({high}). Swap them.")
        return default
    return low, high
