"""Choosing the address on which each server listens. This runs in Gym's interpreter, as `resolving.py` does."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nemo_gym import component_search_roots
from nemo_gym.config_types import ConfigError
from omegaconf import DictConfig, OmegaConf

from shardgym.backends.addresses import EVERY_ADDRESS, LOOPBACK
from shardgym.backends.nemo_gym.door import KEY_PREFIX
from shardgym.backends.nemo_gym.inventory import KeylessUrl, Server, host_mark, port_mark
from shardgym.backends.nemo_gym.patches import UNCHOSEN_HOST
from shardgym.backends.nemo_gym.remote_calls import remote_callers

_SERVER_KEY = re.compile(r"[\w-]{16,}", re.ASCII)
_URL = re.compile(r"://([^/\s\"']+)([^\s\"']*)")
_SANDBOX_URL = "sandbox_model_base_url"
_ADDS_THE_KEY = "vibench_agent"


def take_server_key(parsed: DictConfig) -> str | None:
    """The user's key for callers of their own, out of the config that sandboxes may get. Raises `ConfigError`."""
    key = parsed.get("server_key")
    if "${server_key}" not in str(parsed):
        parsed.pop("server_key", None)
    if key is not None and not (isinstance(key, str) and _SERVER_KEY.fullmatch(key)):
        raise ConfigError(
            "server_key must be a text of 16 or more letters, digits, - and _. Try `openssl rand -hex 16`."
        )
    return key


def choose_hosts(parsed: DictConfig, servers: Mapping[str, Server], node_address: str) -> dict[str, Server]:
    """Set each server's host, in the config too."""
    settings = {name: str(parsed[name]) for name in servers}
    callers = remote_callers(servers, settings, component_search_roots())
    chosen = {}
    for name, server in servers.items():
        if server.host != UNCHOSEN_HOST:
            host, setting = server.host, "its host"
        elif parsed.get("use_absolute_ip"):
            host, setting = node_address, "use_absolute_ip"
        elif parsed.get("default_host"):
            host, setting = parsed.default_host, "default_host"
        else:
            host, setting = node_address if name in callers else LOOPBACK, None
        # A caller on another node can do nothing with 0.0.0.0.
        address = node_address if host == EVERY_ADDRESS and ":" not in node_address else host
        parsed[name][server.type][server.implementation].host = host if host == address else host_mark(name)
        chosen[name] = replace(
            server, host=host, address=address, host_setting=setting, remote_callers=callers.get(name, ())
        )
    return chosen


def find_keyless(parsed: DictConfig, servers: Mapping[str, Server]) -> tuple[KeylessUrl, ...]:
    """Call this once the ports are marks: a URL that is made from one gets its key with it."""
    plain: Any = OmegaConf.to_container(parsed)
    settings: dict[str, Any] = {name: value for name, value in plain.items() if isinstance(value, str)}
    for name, server in servers.items():
        settings[name] = OmegaConf.to_container(
            parsed[name][server.type][server.implementation], resolve=True
        )
    urls = [(str(name), *url) for name, value in settings.items() for url in _urls(value, str(name))]
    upstreams = {place for name, _, place in urls if name in servers and servers[name].is_model}
    marks = tuple(map(port_mark, servers))
    found = []
    for name, setting, place in urls:
        owner = servers.get(name)
        is_for_sandbox = setting.endswith(f".{_SANDBOX_URL}")
        if place.endswith(marks) or (is_for_sandbox and owner and owner.implementation == _ADDS_THE_KEY):
            continue
        targets = [s.name for s in servers.values() if s.is_open and s.port and place.endswith(f":{s.port}")]
        if not targets and is_for_sandbox and owner and place not in upstreams:  # Perhaps through a proxy.
            targets = [ref.name for ref in owner.references if ref.field == "model_server"]
        found += [KeylessUrl(setting, target) for target in targets]
    return tuple(dict.fromkeys(found))


def _urls(value: Any, setting: str) -> Iterator[tuple[str, str]]:
    """The setting, and the host with its port, of each URL that has no key."""
    if isinstance(value, str):
        yield from ((setting, place) for place, path in _URL.findall(value) if KEY_PREFIX not in path)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _urls(item, f"{setting}.{key}")
