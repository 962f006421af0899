"""What a server imports and a shared venv lacks. It runs in that venv, and imports nothing of the server's."""

import ast
import functools
import importlib.metadata
import importlib.util
import re
import sys
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from shardgym.backends.nemo_gym.inventory import Server

_SERVER_PACKAGES = (
    "resources_servers",
    "responses_api_agents",
    "responses_api_models",
    "environment_servers",
)
_NO_MODULE = re.compile(r"^ModuleNotFoundError: No module named '([\w.]+)'", re.MULTILINE)
_CHANGES_IMPORTS = {"sys.path", "sys.modules", "sys.meta_path", "site.addsitedir"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:$|[\[<>=!~@;#(])")


@dataclass(frozen=True)
class Lack:
    """The server cannot start without `fatal`. It lists `doubtful` as requirements, and imports them later."""

    fatal: tuple[str, ...]
    doubtful: tuple[str, ...]


def manifest_of(server: Server) -> Path | None:
    files = (Path(server.folder or "", name) for name in ("requirements.txt", "pyproject.toml"))
    return next((file for file in files if server.folder and file.is_file()), None)


def remedy(server: Server) -> str:
    """For a module that a shared venv lacks."""
    if manifest := manifest_of(server):
        return (
            f"Install what {manifest} lists there, or set server_venv: per_server, "
            "which builds a venv from that file."
        )
    return (
        f"Install it there, or list it in {server.folder}/requirements.txt and set server_venv: per_server."
    )


def explain_death(server: Server, log_tail: str, python: str, is_shared: bool) -> str:
    """A line for the end of its obituary, if it died for want of a module; or nothing."""
    if not (modules := _NO_MODULE.findall(log_tail)):
        return ""
    own = (
        f"List its package in {manifest_of(server) or 'a requirements.txt beside the server'}, "
        f"and delete {server.venv} so that it is built again."
    )
    return (
        f"\n{server.name} needs {modules[-1]}, which {python} lacks. {remedy(server) if is_shared else own}"
    )


def find_lack(server: Server, roots: Sequence[Path]) -> Lack:
    """Follows the entrypoint's imports through the servers' own files, and no further."""
    if server.folder is None:
        return Lack((), ())
    entrypoint = Path(server.folder, server.entrypoint)
    folders = [entrypoint.parent, Path(server.folder)]
    absent: dict[str, bool] = {}
    files, knows_path = [(entrypoint, True)], True
    for file, file_is_certain in files:
        imports, changes_imports = _read(file)
        knows_path &= not (changes_imports and file_is_certain)
        for module, level, is_certain in imports:
            is_certain &= file_is_certain
            top = module.partition(".")[0]
            absolute = roots if top in _SERVER_PACKAGES else folders
            places = file.parents[level - 1 : level] if level else absolute
            own = _files_of(module, places) if level or top not in sys.stdlib_module_names else []
            files += [(path, is_certain) for path in own if (path, is_certain) not in files]
            if not level and not _is_importable(top, folders):
                absent[top] = absent.get(top, False) or is_certain
    fatal = [module for module, is_certain in absent.items() if is_certain and knows_path]
    rest = absent.keys() - fatal
    listed = _uninstalled(server) if rest else set()
    return Lack(tuple(sorted(fatal)), tuple(sorted(module for module in rest if _key(module) in listed)))


@functools.cache
def _read(file: Path) -> tuple[list[tuple[str, int, bool]], bool]:
    """Each module, with its leading dots and whether it is always imported; and whether the file steers imports."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # The server's start says so, in Python's words.
        return [], False
    imports = [(*each, node in tree.body) for node in ast.walk(tree) for each in _imported(node)]
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    used = {f"{node.value.id}.{node.attr}" for node in attributes if isinstance(node.value, ast.Name)}
    return imports, bool(used & _CHANGES_IMPORTS) or _calls_before_an_import(tree)


def _calls_before_an_import(tree: ast.Module) -> bool:
    """Such a call may install the package, or show Python the way to it."""
    last = max((at for at, node in enumerate(tree.body) if any(_imported(node))), default=0)
    run = (node for node in tree.body[:last] if not isinstance(node, _DEFINITIONS))
    nodes = (node for statement in run for node in ast.walk(statement))
    return any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) for node in nodes)


def _imported(node: ast.AST) -> Iterator[tuple[str, int]]:
    if isinstance(node, ast.Import):
        yield from ((alias.name, 0) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):  # Each name may be a module.
        yield from ((".".join(filter(None, (node.module, one.name))), node.level) for one in node.names)


def _files_of(module: str, places: Sequence[Path]) -> list[Path]:
    """Those that importing it runs, from the first place that has each."""
    parts, found = module.split("."), []
    for count in range(1, len(parts) + 1):
        stems = (place.joinpath(*parts[:count]) for place in places)
        files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
        found += [file for file in files if file.is_file()][:1]
    return found


def _is_importable(top: str, folders: Sequence[Path]) -> bool:
    if top in sys.modules or any(PathFinder.find_spec(top, [str(folder)]) for folder in folders):
        return True
    return importlib.util.find_spec(top) is not None


def _key(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _uninstalled(server: Server) -> set[str]:
    """The names in its manifest of which no version is installed."""
    if (manifest := manifest_of(server)) is None:
        return set()
    try:
        text = manifest.read_text(encoding="utf-8-sig")
        is_toml = manifest.suffix == ".toml"
        lines = (
            tomllib.loads(text).get("project", {}).get("dependencies", []) if is_toml else text.splitlines()
        )
    except (OSError, ValueError):  # A shared venv is not built from it.
        return set()
    names = (found[1] for line in lines if (found := _REQUIREMENT.match(line)))
    return {_key(name) for name in names if not any(importlib.metadata.distributions(name=name))}
