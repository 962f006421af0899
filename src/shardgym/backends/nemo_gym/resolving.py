"""Resolving a shard's config with Gym's own parser.

Importing Gym changes `sys.path`, `print` and the environment, so this runs in a process of its own.
"""

import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nemo_gym import component_search_roots, global_config
from nemo_gym.cli.setup_command import get_venv_path, setup_env_command
from nemo_gym.config_types import AlmostServerError, ConfigError
from omegaconf import DictConfig, OmegaConf

from shardgym.backends.addresses import LOOPBACK
from shardgym.backends.nemo_gym import errors, patches, ray_use
from shardgym.backends.nemo_gym.collector_settings import read_collector
from shardgym.backends.nemo_gym.hosts import choose_hosts, find_keyless, take_server_key
from shardgym.backends.nemo_gym.inventory import (
    HEAD,
    NO_POLICY,
    NODE_ADDRESS,
    Inventory,
    Reference,
    Server,
    port_mark,
)
from shardgym.backends.nemo_gym.model_servers import reroute
from shardgym.config import budget

_AGENT, _RESOURCES, _MODEL, _ENVIRONMENT = _TYPES = (
    "responses_api_agents",
    "resources_servers",
    "responses_api_models",
    "environment_servers",
)
_RELAY = "legacy_agent"
_UNASSIGNED_PORT = -1
_DEFAULT_LIMIT_SECONDS = 600.0


def parse(config: Mapping[str, Any]) -> DictConfig:
    """Gym's merged config, with no port probed and no exporter started. Raises what Gym raises."""
    options = global_config.GlobalConfigDictParserConfig(
        initial_global_config_dict=OmegaConf.create(dict(config)),
        skip_load_from_cli=True,
        skip_load_from_dotenv=True,
        offline=True,
    )
    parser = patches.lenient_parser()
    try:
        parsed: DictConfig = parser.parse(options)
    except AlmostServerError:
        raise AlmostServerError(errors.describe_invalid(parser.almost_servers)) from None
    return parsed


def entry_names(config: Mapping[str, Any]) -> list[str]:
    """The top-level entries of a shard's files and overlays, even if the shard does not resolve."""
    names = [name for name, value in config.items() if isinstance(value, Mapping) and _defines(value)]
    return names + [str(name) for file in _files(config) for name in file]


def _files(config: Mapping[str, Any]) -> list[DictConfig]:
    try:
        return list(patches.lenient_parser().load_extra_config_paths(list(config.get("config_paths", ())))[1])
    except Exception:  # The shard's parse reports it.
        return []


def _stand_ins(config: Mapping[str, Any]) -> dict[str, str]:
    """What lets a config resolve that refers to the policy's URL, and is given none."""
    parts: list[Any] = [config] if "policy_base_url" in config else [config, *_files(config)]
    missing = {key: text for key, text in NO_POLICY.items() if not any(key in list(part) for part in parts)}
    return missing if "policy_base_url" in missing and "${policy_base_url}" in str(parts) else {}


def _defines(entry: Mapping[str, Any]) -> bool:
    return any(key in ("entrypoint", "_copy", "_inherit_from") for key in entry) or any(
        isinstance(value, Mapping) and _defines(value) for value in entry.values()
    )


def take_inventory(
    config: Mapping[str, Any], gateway_url: str = "", node_address: str = NODE_ADDRESS
) -> Inventory:
    """Resolve one replica's config. Reads files only. Raises what Gym raises."""
    env_before = dict(os.environ)
    head = {"port": _UNASSIGNED_PORT, **config.get(HEAD, {})}
    stand_ins = _stand_ins(config)
    # The head server hands out the config, keys included.
    parsed = parse({**config, **stand_ins, HEAD: {**head, "host": LOOPBACK}})
    server_key = take_server_key(parsed)
    reuse_venvs = bool(parsed.skip_venv_if_present)
    # Gym would take a half-built venv for a finished one; `venvs.py` decides instead.
    parsed.skip_venv_if_present = False
    servers = {}
    idle = []
    for name in list(parsed):
        if name in global_config.NEMO_GYM_RESERVED_TOP_LEVEL_KEYS or not isinstance(parsed[name], DictConfig):
            continue
        if server := _server(str(name), parsed):
            servers[server.name] = server
        elif not parsed[name] or any(key in _TYPES for key in parsed[name]):
            idle.append(str(name))
    parsed.skip_venv_if_present = reuse_venvs
    servers = choose_hosts(parsed, servers, node_address)
    relays = _relays(servers)
    fronts, sources, refused = _routes(parsed, servers)
    fronts = {route: relays.get(front, front) for route, front in fronts.items()}
    tasksets = dict(parsed.get("environment_server_routes") or {})
    limits = _start_limits(parsed)

    for server in servers.values():
        node = parsed[server.name][server.type][server.implementation]
        node.port = port_mark(relays.get(server.name, server.name))
        if server.name in relays:
            node.host = servers[relays[server.name]].address
    parsed[HEAD].port = port_mark(HEAD)
    parsed.disallowed_ports = [port_mark(name) for name in (HEAD, *servers) if name not in relays]
    env = {name: value for name, value in os.environ.items() if env_before.get(name) != value}
    env["UV_CACHE_DIR"] = parsed.uv_cache_dir
    if parsed.get("uv_lock_timeout_seconds") is not None:
        env["UV_LOCK_TIMEOUT"] = str(parsed.uv_lock_timeout_seconds)
    inventory = Inventory(
        gym_version=version("nemo-gym"),
        versions=(platform.python_version(), version("ray")),
        servers=servers,
        head_port=_pinned(head["port"]),
        fronts=fronts,
        sources=sources,
        tasksets={taskset: name for taskset, name in tasksets.items() if name in fronts},
        refused=refused,
        idle=tuple(idle),
        reuse_venvs=reuse_venvs,
        endpoint_wait_seconds=limits.get(budget.MODELS_KEY, _DEFAULT_LIMIT_SECONDS),
        env=env,
        relays=relays,
        collector=read_collector(parsed, servers, fronts),
        yaml=OmegaConf.to_yaml(parsed),
        server_key=server_key,
        keyless=find_keyless(parsed, servers),
        start_limits=limits,
        dry_run=bool(parsed.get("dry_run")),
    )
    if stand_ins and not inventory.dry_run:  # That builds for the run to come, which has a policy.
        without_policy, dormant = _lacking_policy(parsed, inventory)
        # With no gateway this is a check, and the trainer may yet pass a policy.
        inventory = replace(
            inventory, without_policy=without_policy, dormant=dormant if gateway_url else frozenset()
        )
    if not gateway_url:
        return inventory
    models = reroute(parsed, inventory, gateway_url)
    # Only they get it: some agents hand a model server's URL on to a sandbox, which cannot reach our loopback.
    return replace(inventory, models=models, model_yaml=OmegaConf.to_yaml(parsed))


def _start_limits(parsed: DictConfig) -> dict[str, float]:
    values = {key: parsed.get(key) for key in (budget.SERVERS_KEY, budget.MODELS_KEY)}
    if budget.is_no_number(wait := values[budget.MODELS_KEY]):
        raise ConfigError(f"{budget.MODELS_KEY} is {wait!r}. {budget.AS_SECONDS}")
    return {key: limit for key, limit in budget.gym_limits(values).items() if limit != _DEFAULT_LIMIT_SECONDS}


def _lacking_policy(parsed: DictConfig, inventory: Inventory) -> tuple[tuple[str, ...], frozenset[str]]:
    """The routes whose agents would call a stand-in, and the servers that only such routes need."""

    def has_stand_in(server: Server) -> bool:
        settings: Any = OmegaConf.to_container(
            parsed[server.name][server.type][server.implementation], resolve=True
        )
        if settings.get("endpoint_file"):
            settings.pop("base_url", None)
        return any(text in str(settings) for text in NO_POLICY.values())

    servers = inventory.servers
    callers = {name for name, server in servers.items() if server.type != _RESOURCES}
    lacking = {name for name in callers if has_stand_in(servers[name])}
    # A verifier that may judge with the policy is no reason: many never do.
    while more := {
        name for name in callers - lacking if any(r.name in lacking for r in servers[name].references)
    }:
        lacking |= more
    needed = {each for name in servers.keys() - lacking for each in inventory.reachable(name)}
    return tuple(route for route, front in inventory.fronts.items() if front in lacking), frozenset(
        lacking - needed
    )


def _relays(servers: Mapping[str, Server]) -> dict[str, str]:
    """Each with its agent. One whose port is pinned has a user whom we do not know."""
    return {
        server.name: reference.name
        for server in servers.values()
        if (server.type, server.implementation) == (_ENVIRONMENT, _RELAY) and server.port is None
        for reference in server.references
        if reference.field == "agent_server" and reference.name in servers
    }


def _pinned(port: Any) -> int | None:
    return int(port) if port and port != _UNASSIGNED_PORT else None


def _server(name: str, parsed: DictConfig) -> Server | None:
    """As in Gym, an entry is a server if its first implementation has an entrypoint."""
    kind = next(iter(parsed[name]), None)
    if kind not in _TYPES or not isinstance(parsed[name][kind], DictConfig) or not parsed[name][kind]:
        return None
    implementation = next(iter(parsed[name][kind]))
    node = parsed[name][kind][implementation]
    if not isinstance(node, DictConfig) or not node.get("entrypoint"):
        return None
    values: Any = OmegaConf.to_container(node, resolve=True)
    candidates = (root / kind / implementation for root in component_search_roots())
    found = [path.absolute() for path in candidates if (path / values["entrypoint"]).is_file()]
    # Gym counts a folder only if it has a manifest; with a ready venv, none is needed.
    with_manifest = [p for p in found if (p / "requirements.txt").exists() or (p / "pyproject.toml").exists()]
    folder = next(iter(with_manifest + found), None)
    script = folder and folder / values["entrypoint"]
    ray_enabled = ray_use.declared(script, component_search_roots()) if script else False
    return Server(
        name=name,
        type=kind,
        implementation=implementation,
        entrypoint=values["entrypoint"],
        folder=folder and str(folder),
        host=values.get("host") or patches.UNCHOSEN_HOST,
        port=_pinned(values.get("port")),
        num_workers=int(values.get("num_workers") or 1),
        uses_ray=ray_use.submits_tasks(script) if script and ray_enabled is None else bool(ray_enabled),
        ray_enabled=ray_enabled,
        references=tuple(_references(values, "")),
        example_file=_example_file(values.get("datasets") or []),
        venv=str(get_venv_path(folder, parsed)) if folder else "",
        venv_command=_venv_command(folder, parsed, name) if folder else "",
    )


def _example_file(datasets: list[Any]) -> str | None:
    names = [
        data.get("jsonl_fpath")
        for data in datasets
        if isinstance(data, dict) and data.get("type") == "example"
    ]
    paths = (root / name for name in names if name for root in component_search_roots())
    return next((str(path.absolute()) for path in paths if path.is_file()), None)


def _venv_command(folder: Path, parsed: DictConfig, name: str) -> str:
    try:
        return str(setup_env_command(folder, parsed, name))
    except RuntimeError as error:  # No manifest, which matters only if the venv has to be built.
        return f"echo {shlex.quote(str(error))}; exit 1"


def _references(value: Any, path: str) -> Iterator[Reference]:
    if isinstance(value, dict):
        kind = value.get("type") or (_AGENT if path == "agent_server" else None)
        if path and kind in _TYPES and isinstance(value.get("name"), str):
            yield Reference(path, kind, value["name"])
        for key, item in value.items():
            yield from _references(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _references(item, f"{path}[{position}]")


def _routes(
    parsed: DictConfig, servers: Mapping[str, Server]
) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    environments = [server for server in servers.values() if server.type == _ENVIRONMENT]
    fronts = {server.name: server.name for server in environments}
    sources, refused = dict(fronts), {}
    for name, server in servers.items():
        if server.type == _AGENT:
            before = [env for env in environments if any(ref.name == name for ref in env.references)]
            if len(before) > 1:
                refused[name] = (
                    f"several environment servers front it: {', '.join(env.name for env in before)}"
                )
            else:
                # The legacy relay passes bytes on unread, so rows skip that hop.
                fronts[name] = name if not before or before[0].implementation == _RELAY else before[0].name
        elif server.type == _RESOURCES:
            pins = global_config.dataset_agent_pins(parsed, name)
            try:
                if len(pins) > 1:
                    raise ConfigError(f"its datasets pin several agents: {', '.join(pins)}")
                sources[name] = global_config.resolve_dataset_agent(parsed, name, pin=next(iter(pins), None))
            except ConfigError as error:
                refused[name] = " ".join(str(error).split())
    for name, agent in list(sources.items()):
        if agent not in fronts:
            del sources[name]
            refused[name] = f"its agent {agent!r} cannot take rows"
    return fronts, sources, refused
