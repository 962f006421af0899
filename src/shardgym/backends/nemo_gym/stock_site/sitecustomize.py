"""Python imports this in a server that is launched as Gym does, and in its workers, to patch Gym there.

Any other process that inherits the path is left as it is. So is a `sitecustomize` that this one hides.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)


def _load(spec: "importlib.machinery.ModuleSpec | None") -> "dict[str, object]":
    if spec is None or spec.loader is None:
        return {}
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


class _Trigger:
    """A finder that finds nothing. It only learns when Gym's servers are imported."""

    fired = False

    def find_spec(self, name: str, *args: object) -> None:
        if name == "nemo_gym.server_utils" and not self.fired:
            self.fired = True
            path = os.path.join(os.path.dirname(_HERE), "patches.py")
            _load(importlib.util.spec_from_file_location("shardgym_patches", path))["patch_server"]()  # type: ignore[operator]


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
sys.meta_path.insert(0, _Trigger())
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))
