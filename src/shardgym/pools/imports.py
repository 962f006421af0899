"""Letting a worker import what its owner has imported."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


def own_import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def own_module_files() -> dict[str, str]:
    """The source file of each top-level module. Trainers load a reward file by path, under a made-up name."""
    files = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and issubclass(type(module), ModuleType):
            # Any plain look at a lazy module would load it.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if isinstance(getattr(spec, "loader", None), SourceFileLoader) and spec.origin:
                files[name] = os.path.abspath(spec.origin)
    return files


class ByFile:
    """For the end of `sys.meta_path`: finds the owner's modules that no import path leads to."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file and os.path.isfile(file) else None
