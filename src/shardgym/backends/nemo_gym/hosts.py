"""Choosing the address on which each server listens. This runs in Gym's interpreter, as `resolving.py` does."""

import re
from collections.abc import Mapping
from dataclasses import replace

from nemo_gym import component_search_roots
from nemo_gym.config_types import ConfigError
from omegaconf import DictConfig

from shardgym.backends.addresses import EVERY_ADDRESS, LOOPBACK
from shardgym.backends.nemo_gym.inventory import Server, host_mark
from shardgym.backends.nemo_gym.patches import UNCHOSEN_HOST
from shardgym.backends.nemo_gym.remote_calls import remote_callers

_SERVER_KEY = re.compile(r"[\w-]{16,}", re.ASCII)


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
