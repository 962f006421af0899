"""What runs in Gym's interpreter, in or below a warm parent. That interpreter may lack our packages."""

import importlib.metadata
import os
import pickle
import runpy
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardgym.backends.nemo_gym import patches

OLDEST_GYM = (0, 7)
OLDEST_PYTHON = (3, 13, 14)
#: Those whose source we have read, and so may fork and trim.
KNOWN_VERSIONS = ("0.7.",)
# What nearly every server imports. None of these reads the config, or starts a thread.
_SERVER_MODULES = (
    "nemo_gym.base_resources_server",
    "nemo_gym.base_responses_api_agent",
    "nemo_gym.base_responses_api_model",
    "nemo_gym.base_environment_server",
    "nemo_gym.responses_converter",
    "uvicorn.loops.auto",
    "uvloop",
    "pydantic.v1",
)


def missing_gym() -> str | None:
    """Why this interpreter cannot run NeMo Gym, with the remedy; None if it can."""
    try:
        found = importlib.metadata.version("nemo-gym")
        if tuple(map(int, found.split(".")[:2])) >= OLDEST_GYM:
            return None
        problem = f"{sys.executable} has nemo-gym {found}, and shardgym needs 0.7 or newer."
    except importlib.metadata.PackageNotFoundError:
        problem = f"NeMo Gym is not installed for {sys.executable}."
    if sys.version_info < OLDEST_PYTHON:
        return (
            f"{problem} nemo-gym 0.7 needs Python 3.13.14 or newer, and this is {sys.version.split()[0]}. "
            "Install 'shardgym[nemo]' on such a Python, or set server_venv to a venv that has NeMo Gym."
        )
    return f"{problem} Install 'shardgym[nemo]', or set server_venv to a venv that has NeMo Gym."


def preload(for_servers: bool) -> None:
    if problem := missing_gym():
        raise SystemExit(problem)
    importlib.import_module("nemo_gym.server_utils")
    if for_servers and importlib.metadata.version("nemo-gym").startswith(KNOWN_VERSIONS):
        patches.defer_imports()
    for name in _SERVER_MODULES if for_servers else ():
        try:
            importlib.import_module(name)
        except ImportError:  # Another Gym version: whoever needs the module imports it.
            continue
    if threading.active_count() > 1:
        os.environ["SHARDGYM_FORK_HAZARD"] = "importing Gym starts a thread"


def resolve(
    reply_fd: int,
    config: Mapping[str, Any],
    peers: Mapping[str, Mapping[str, Any]],
    gateway_url: str,
    node_address: str,
    unseen_configs: Mapping[str, bytes],
) -> None:
    """Write the inventory or an error, the peers' entries, and any reason not to fork, to a file."""
    from shardgym.backends.nemo_gym import errors, resolving

    if unseen_configs:
        patches.supply_configs(unseen_configs)
    reply: dict[str, Any] = {"hazard": os.environ.get("SHARDGYM_FORK_HAZARD"), "peers": {}}
    try:
        reply["inventory"] = resolving.take_inventory(config, gateway_url, node_address)
        if reply["inventory"].dangling():
            reply["peers"] = {name: resolving.entry_names(peer) for name, peer in peers.items()}
    except Exception as error:
        reply["error"] = errors.describe_error(error)
    with open(reply_fd, "wb") as file:
        pickle.dump(reply, file, 5)


def serve(entrypoint: str) -> None:
    """Run a server's unmodified entrypoint, as `python app.py` in its folder would."""
    here = Path.cwd()
    sys.path[:0] = [str((here / entrypoint).parent), *os.environ["PYTHONPATH"].split(os.pathsep)]
    patches.settle_in(here)
    patches.patch_server()
    runpy.run_path(str(here / entrypoint), run_name="__main__")
