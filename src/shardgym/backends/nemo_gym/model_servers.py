"""Pointing Gym's model servers at the gateway. This runs in Gym's interpreter, as `resolving.py` does."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from shardgym.backends.models import KEY_STAND_IN, POLICY, Model, model_url
from shardgym.backends.nemo_gym.inventory import NO_POLICY, Inventory, Server

_POLICY_SERVER = "policy_model"


def _urls(value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(url for url in listed if isinstance(url, str) and "://" in url))


def _url_keys(settings: Mapping[str, Any]) -> Iterator[str]:
    """A server that has none starts a vLLM of its own, or asks such a server."""
    for key, value in settings.items():
        if str(key).endswith("base_url") and (
            _urls(value) or (key == "base_url" and settings.get("endpoint_file"))
        ):
            yield key


def reroute(parsed: DictConfig, inventory: Inventory, gateway_url: str) -> tuple[Model, ...]:
    """Change the config so that each model server calls the gateway. Returns what they would have called."""
    nodes = {
        server: parsed[server.name][server.type][server.implementation]
        for server in inventory.servers.values()
        if server.is_model and server.name not in inventory.dormant
    }
    # All of them first, as one may interpolate another's URL.
    given: dict[Server, Any] = {
        server: OmegaConf.to_container(node, resolve=True) for server, node in nodes.items()
    }
    named = parsed.get("policy_base_url")
    policies = [_urls(OmegaConf.to_container(named, resolve=True) if OmegaConf.is_list(named) else named)]
    for server, settings in given.items():
        if server.name == _POLICY_SERVER:
            policies += [_urls(settings[key]) for key in _url_keys(settings)]
    reach = {route: inventory.reachable(front) for route, front in inventory.fronts.items()}
    models = []
    for server, settings in given.items():
        for position, key in enumerate(_url_keys(settings)):
            name = f"{server.name}.{key}" if position else server.name
            urls, key_name = _urls(settings[key]), key.replace("base_url", "api_key")
            api_key = settings.get(key_name) if isinstance(settings.get(key_name), str) else None
            url_file = settings.get("endpoint_file") if key == "base_url" else None
            urls = tuple(url for url in urls if url != NO_POLICY["policy_base_url"])
            if not urls and not url_file:
                # A verifier may judge with the policy. Every replica's gateway has one, which awaits its URLs.
                nodes[server][key] = model_url(gateway_url, POLICY)
                continue
            models.append(
                Model(
                    name,
                    urls,
                    api_key or None,
                    is_policy=server.name == _POLICY_SERVER or (bool(urls) and urls in policies),
                    routes=frozenset(route for route, names in reach.items() if server.name in names),
                    url_file=os.path.join(server.folder or "", url_file) if url_file else None,
                    url_file_grace_seconds=float(
                        settings.get("endpoint_stale_grace_s", Model.url_file_grace_seconds)
                    ),
                    is_gyms=True,
                )
            )
            url = model_url(gateway_url, name)
            nodes[server][key] = [url] if isinstance(settings[key], list) else url
            if api_key:
                nodes[server][key_name] = KEY_STAND_IN
            if url_file:
                nodes[server].endpoint_file = None
    return tuple(models)
