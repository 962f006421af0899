"""What a server's source says about Ray. Nothing is imported, as its packages may be in another venv."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_RAY_ENABLED = re.compile(r"^\s+ray_enabled\b[^=\n]*=\s*(True|False)", re.MULTILINE)
_OTHER_SERVER = re.compile(
    r"^from ((?:resources_servers|responses_api_\w+|environment_servers)[\w.]+) import", re.MULTILINE
)


def declared(file: Path, roots: Sequence[Path], seen: frozenset[Path] = frozenset()) -> bool | None:
    """Its `ray_enabled`, or else that of a server which it builds on. With None, Gym joins Ray all the same."""
    source = file.read_text(errors="replace")
    if found := _RAY_ENABLED.findall(source):
        return "True" in found
    inherited = (
        declared(path, roots, seen | {file}) for path in imported_servers(source, roots) if path not in seen
    )
    return next((value for value in inherited if value is not None), None)


def imported_servers(source: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The files of other servers from which this source imports."""
    paths = (
        root / f"{module.replace('.', '/')}.py" for module in _OTHER_SERVER.findall(source) for root in roots
    )
    return (path for path in paths if path.is_file())


def submits_tasks(entrypoint: Path) -> bool:
    return any(".remote(" in file.read_text(errors="replace") for file in entrypoint.parent.glob("*.py"))
