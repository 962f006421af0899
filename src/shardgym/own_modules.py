"""The source of the user's own modules, for a node that does not see the driver's folders.

A module is the user's own if it is not in the interpreter's folders. Only Python source travels.
"""

import importlib.util
import os
import re
import site
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

#: The most source that goes to each worker. The modules nearest to those asked for come first.
MOST_SOURCE_BYTES = 2**20

# A match in a comment or a string only adds a module. Parsing would take 30 times as long.
_IMPORT = re.compile(r"\b(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*|(?:\\\n|[^\n;#])*)")
_NAME = re.compile(r"[\w.]+")
_COMMENT = re.compile(r"#.*")


@dataclass(frozen=True)
class Source:
    """`path` is the module's file on the driver, or the folder of a package that has no `__init__.py`."""

    path: str
    is_package: bool
    code: bytes = field(repr=False)


def collect(names: Iterable[str]) -> dict[str, Source]:
    """These modules, those of `__main__`, and all that they import. None of them is run."""
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    sources: dict[str, Source] = {}
    specs: dict[str, ModuleSpec | None] = {__package__: None, "__main__": None, "": None}
    room = MOST_SOURCE_BYTES

    def visit(name: str) -> ModuleSpec | None:
        nonlocal room
        if name not in specs:
            specs[name] = None
            parent = name.rpartition(".")[0]
            within = visit(parent) if parent else None
            spec = _spec(name, within) if within or not parent else None
            if spec and (source := _read(spec, installed, room)):
                room -= len(source.code)
                specs[name], sources[name] = spec, source
                waiting.extend(_imports(source.code, name if source.is_package else parent))
        return specs[name]

    waiting = deque(names)
    for roots in ((), _of_main(installed)):
        waiting.extend(roots)
        while waiting:
            visit(waiting.popleft())
    return sources


def _spec(name: str, parent: ModuleSpec | None) -> ModuleSpec | None:
    try:
        if issubclass(type(module := sys.modules.get(name)), ModuleType):
            # Any plain look at a lazy module would load it.
            spec: ModuleSpec | None = object.__getattribute__(module, "__dict__").get("__spec__")
            return spec
        if parent is None:
            return importlib.util.find_spec(name) or PathFinder.find_spec(name, [os.getcwd()])
        # By its last part, as the finder would look a namespace's parent up among the loaded modules.
        return PathFinder.find_spec(name.rpartition(".")[2], list(parent.submodule_search_locations or ()))
    except Exception:  # Another library's finder, or a working directory that is gone.
        return None


def _read(spec: ModuleSpec, installed: tuple[str, ...], room: int) -> Source | None:
    is_package = spec.submodule_search_locations is not None
    if is_package and spec.origin is None:
        folders = map(os.path.abspath, spec.submodule_search_locations or ())
        own = [folder for folder in folders if not folder.startswith(installed)]
        return Source(own[0], True, b"") if own else None
    if not isinstance(spec.loader, SourceFileLoader) or spec.origin is None:
        return None
    path = os.path.abspath(spec.origin)
    code = None if path.startswith(installed) else _contents(path, room)
    return None if code is None else Source(path, is_package, code)


def _contents(path: str, most_bytes: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= most_bytes else None
    except OSError:
        return None


def _imports(code: bytes, package: str) -> Iterator[str]:
    """Each name that may be a module, inside functions too."""
    for base, listed in _IMPORT.findall(code.decode(errors="replace")):
        try:
            base = importlib.util.resolve_name(base, package)
        except ImportError:
            continue
        yield base
        yield from (f"{base}.{name}" if base else name for name in _NAME.findall(_COMMENT.sub("", listed)))


def _of_main(installed: tuple[str, ...]) -> Iterator[str]:
    """Rows may hold objects of these. A notebook has no file, so the names that it has bound count too."""
    main = vars(sys.modules["__main__"]).copy()
    if isinstance(file := main.get("__file__"), str):
        if os.path.abspath(file).startswith(installed):
            return
        yield from _imports(_contents(file, MOST_SOURCE_BYTES) or b"", main.get("__package__") or "")
    for value in main.values():
        if issubclass(type(value), ModuleType):
            yield str(object.__getattribute__(value, "__dict__").get("__name__"))
        elif issubclass(type(value), type | type(collect)):
            yield str(value.__module__)


def offer(sources: Mapping[str, Source]) -> None:
    """Let this process import those whose files it does not see, where it finds no other of the name."""
    if absent := {name: source for name, source in sources.items() if not os.path.exists(source.path)}:
        sys.meta_path.append(_Importer(absent))


class _Importer(SourceLoader):
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._code = {source.path: source.code for source in sources.values()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        folders = [os.path.dirname(source.path)] if source.path.endswith(".py") else [source.path]
        return importlib.util.spec_from_file_location(
            name, source.path, loader=self, submodule_search_locations=folders if source.is_package else None
        )

    def is_package(self, fullname: str) -> bool:
        return self._sources[fullname].is_package

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname].path

    def get_data(self, path: str) -> bytes:
        if path in self._code:
            return self._code[path]
        with open(path, "rb") as file:
            return file.read()
