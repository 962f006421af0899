"""Parsing of one shard, on top of the settings that it inherits."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.config.block import plain_copy
from shardgym.config.fields import Layers, Section, did_you_mean, shown
from shardgym.config.keys import BLOCK_KEYS, JOB_KEYS, SHARD_KEYS, SHARDING_KEYS, TRAINER_KEYS
from shardgym.config.plan import NEMO_GYM, ShardSpec
from shardgym.config.readiness import parse_readiness

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_IMPORT_STRING = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_NODE_KINDS = ("prefer_cpu", "cpu", "gpu", "any")
_PORT_KEYS = ("port_range_low", "port_range_high")
_DEFAULT_PORTS = (5000, 5999)
# Ray counts resources in steps of this size.
_SMALLEST_SHARE = 0.0001
_MOST_REPLICAS = 100_000
# The shard keys that each built-in backend has, among those that not all have.
_BACKEND_KEYS = {
    NEMO_GYM: ("config_paths",),
    "python": ("entrypoint", "options", "routes"),
    "gymnasium": ("env_id", "num_envs", "options", "routes"),
}


def check_overrides(overrides: Section) -> None:
    """Note the keys that have no place in `overrides` or `common_overrides`."""
    for key in (*SHARDING_KEYS, *JOB_KEYS):
        if key in overrides:
            overrides.note(key, "holds for the whole job. Move it up into the Gym block itself.")
    for key in ("config_paths", "replicas", "actor_cpus", "actor_gpus", "actor_memory", "inherited_overlays"):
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
    replicas = shard.integer("replicas", 1, most=_MOST_REPLICAS)
    config_paths = shard.texts("config_paths", non_empty=True)
    num_envs = shard.integer("num_envs", replicas if backend == "gymnasium" else None)
    if num_envs is not None and num_envs < replicas:
        shard.note("num_envs", f"is the total over {replicas} replicas, so it must be at least {replicas}.")

    dropped = {*BLOCK_KEYS, *TRAINER_KEYS, "config_paths"}
    config = {key: value for key, value in merged.values.items() if key not in dropped and value is not None}
    config.update(port_range_low=low, port_range_high=high)
    if config_paths:
        config["config_paths"] = list(config_paths)
    if log_dir := merged.text("nemo_gym_log_dir", ""):
        config["nemo_gym_log_dir"] = f"{log_dir.rstrip('/')}/{name}"
    merged.section("environment_server_routes")

    return ShardSpec(
        name=name,
        path=shard.path,
        backend=backend,
        replicas=replicas,
        actor_cpus=_share(shard, "actor_cpus", shard.number("actor_cpus", 8 if backend == NEMO_GYM else 1)),
        actor_gpus=_gpus(shard),
        actor_memory=shard.size("actor_memory", 0),
        nodes=_nodes(shard),
        port_range_low=low,
        port_range_high=high,
        config_paths=config_paths,
        entrypoint=_entrypoint(shard),
        routes=shard.texts("routes", non_empty=True) or (() if backend == NEMO_GYM else (name,)),
        env_id=shard.text("env_id", None),
        num_envs=num_envs,
        readiness=parse_readiness(merged.section("external_service_readiness")),
        rollout_timeout=merged.number("rollout_timeout", 3600.0),
        max_restarts=merged.integer("max_restarts", 3, least=0),
        max_in_flight=merged.integer("max_in_flight", 1024),
        health_timeout=merged.number("health_timeout", 10.0),
        endpoint_timeout=merged.number("endpoint_timeout", 15.0),
        server_venv=merged.text("server_venv", "per_server"),
        server_launch=merged.choice("server_launch", ("auto", "stock", "fork"), "auto"),
        runtime_env=shard.section("runtime_env").values or None,
        options=shard.section("options").values,
        config=plain_copy(config),
    )


def _name(shard: Section) -> str:
    shard.require("name", "Give the shard a unique name.")
    name = shard.text("name", "")
    if name and not _NAME.fullmatch(name):
        shard.note("name", f"{name!r} must be a letter or digit, then letters, digits, '_', '.' or '-'.")
    return name


def _backend(shard: Section) -> str:
    backend = shard.text("backend", NEMO_GYM)
    if backend not in _BACKEND_KEYS:
        if not _IMPORT_STRING.fullmatch(backend):
            shard.note(
                "backend",
                f"must be {', '.join(_BACKEND_KEYS)} or an import string such as 'pkg.mod:Backend', "
                f"not {backend!r}.{did_you_mean(backend, _BACKEND_KEYS)}",
            )
        return backend
    own = _BACKEND_KEYS[backend]
    remedy = {
        NEMO_GYM: "List the shard's Gym config files, or choose another backend.",
        "python": "Name the class as 'pkg.mod:Class'.",
        "gymnasium": "Name a registered environment, such as CartPole-v1.",
    }
    shard.require(own[0], remedy[backend])
    for other, keys in _BACKEND_KEYS.items():
        for key in keys:
            if key in shard and key not in own:
                shard.note(key, f"has no effect on a {backend} shard. Remove it, or set backend: {other}.")
                own = (*own, key)
    return backend


def _entrypoint(shard: Section) -> str | type | None:
    if isinstance(shard.values.get("entrypoint"), type):
        return shard.values["entrypoint"]  # type: ignore[no-any-return]
    entrypoint = shard.text("entrypoint", None)
    if entrypoint is not None and not _IMPORT_STRING.fullmatch(entrypoint):
        shard.note("entrypoint", f"must have the form 'pkg.mod:Class', not {entrypoint!r}.")
    return entrypoint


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
