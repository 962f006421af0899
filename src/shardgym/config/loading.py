"""Reading a config file."""

import os
from collections.abc import Sequence
from typing import Any

import yaml


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Read a YAML or JSON file."""
    with open(path, "rb") as file:
        return dict(yaml.safe_load(file))
