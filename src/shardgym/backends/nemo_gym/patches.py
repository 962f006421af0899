"""Every patch of NeMo Gym. `tests/backends/nemo_gym/test_patches.py` holds each to what it relies on.

This runs in Gym's interpreter, which may lack our packages. Nothing is imported until it is patched.
"""

import functools
import importlib.metadata
from pathlib import Path
from typing import Any


def lenient_parser() -> Any:
    """Gym's parser, which here lets a dangling reference pass.

    Gym stops at the first, and misses those in lists. `Inventory` finds them all.
    """
    from nemo_gym import global_config

    class Parser(global_config.GlobalConfigDictParser):  # type: ignore[misc]
        def validate_and_populate_defaults(self, *args: Any, **options: Any) -> Any:
            original = global_config.is_server_ref
            global_config.is_server_ref = lambda value: None
            try:
                return super().validate_and_populate_defaults(*args, **options)
            finally:
                global_config.is_server_ref = original

    return Parser()


def cache_reads() -> None:
    """Call this before Gym is imported. Gym reads each file for every shard, and versions for every server.

    A file is then the same object wherever it is loaded, which is how its place in the merge is found.
    """
    from omegaconf import OmegaConf

    importlib.metadata.version = functools.cache(importlib.metadata.version)
    OmegaConf.load = staticmethod(functools.cache(OmegaConf.load))  # type: ignore[assignment,method-assign]


def settle_in(folder: Path) -> None:
    """In a fork that now works in `folder`: redo what Gym took from the working directory at its import."""
    import nemo_gym

    if nemo_gym.WORKING_DIR != nemo_gym.PARENT_DIR:  # An editable Gym always works in its checkout.
        nemo_gym.WORKING_DIR = folder
        nemo_gym.CACHE_DIR, nemo_gym.RESULTS_DIR = folder / "cache", folder / "results"
    nemo_gym._augment_sys_path()
