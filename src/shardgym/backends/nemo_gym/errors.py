"""Gym's errors about a config, put into words for a check and a start alike. This runs in Gym's interpreter."""

import re
from collections.abc import Sequence
from typing import Any

from nemo_gym import global_config
from omegaconf.errors import OmegaConfBaseException


def describe_error(error: Exception) -> str:
    """An error of `parse` or `take_inventory`, without the copy of the config that some carry."""
    text = str(error).partition("Found global config dict yaml")[0].strip()
    if isinstance(error, OmegaConfBaseException):
        text = f"{error.full_key}: {text.splitlines()[0]}"
        if "policy_" in text:
            text += (
                ". Pass base_urls= and model_name=, or set policy_base_url and policy_model_name in the block"
            )
    return f"{type(error).__name__}: {text}{_remedy(text)}"


def _remedy(error: str) -> str:
    """For what a Gym file interpolates, where OmegaConf says only that it is not found."""
    if key := re.search(r"Interpolation key '(.+)' not found$", error):
        return f". Set {key[1]} in the Gym block: Gym's env.yaml is not read."
    variable = re.search(r"Environment variable '(.+)' not found\W*$", error)
    return f". Export {variable[1]}." if variable else ""


def describe_invalid(servers: Sequence[tuple[str, Any]]) -> str:
    """Each entry with its `ValidationError`. Gym prints these, and raises only their number."""
    lines = [f"NeMo Gym finds the config of {', '.join(name for name, _ in servers)} invalid."]
    for name, error in servers:
        printed = map(str.strip, global_config.format_almost_server_warning(name, error).splitlines())
        # Pydantic's steps through Gym's validators are no keys of the config.
        faults = (
            re.sub(r"function-\w+(\[.*?\])? -> ", "", line[2:]) for line in printed if line.startswith("- ")
        )
        lines += [f"  {name}: {fault}" for fault in faults]
    lines.append("Correct that in an overlay or the server's file, or take the file out of config_paths.")
    return "\n".join(lines)
