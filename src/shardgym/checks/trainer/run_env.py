"""Reading a trainer's `run.env`, and the templates beneath it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardgym.checks.trainer import templates
from shardgym.checks.trainer.sourcing import ASSIGNMENT, Layer, Reader, RunEnv
from shardgym.config.text import decode, read_bytes, read_text
from shardgym.errors import bad_file

_FIRST_LINE = re.compile(r"(\s*#.*\n|\s*\n)*+\s*(export\s+)?[A-Za-z_]\w*=")


def as_switch(text: str) -> bool | None:
    """Whether a value means on or off; None if it means neither."""
    word = text.strip().lower()
    if word in ("1", "true", "yes", "y", "on"):
        return True
    return False if word in ("", "0", "false", "no", "n", "off", "null", "none") else None


def is_run_env(path: str, *, has_defaults: bool = False) -> bool:
    """By its name, by having templates or, where those do not tell, by its first line."""
    parts = os.path.basename(path).lower().split(".")
    if parts[-1] in ("yaml", "yml", "json"):
        return False
    if has_defaults or "env" in parts or parts[-1] in ("sh", "bash"):
        return True
    return os.path.isfile(path) and bool(_FIRST_LINE.match(read_text(path)))


def read_run_env(path: str, overrides: Sequence[str] = (), defaults: Sequence[Path] = ()) -> RunEnv:
    """The run file, and then its templates, as one shell would source them. Raises `ShardConfigError`.

    `overrides` are `KEY=VALUE` texts that win over every file. `defaults` are templates, or their folder.
    """
    pinned = {}
    for override in overrides:
        if not (match := ASSIGNMENT.fullmatch(override.lstrip("+"))):
            raise bad_file(f"override {override.partition('=')[0]!r}", "must have the form KEY=VALUE.")
        pinned[match[1]] = match[3]
    for file in defaults:
        if not is_run_env(str(file), has_defaults=True):
            raise bad_file(file, 'is no template. Name shell files, with lines such as : "${KEY:=value}".')
    data = read_bytes(path)
    has_launcher = defaults or templates.MODULES in decode(data, path)
    exported = {**os.environ, **(templates.launcher_variables(path, defaults) if has_launcher else {})}
    env, lent = _read(path, data, pinned, defaults, exported)
    return _read(path, data, pinned, defaults, exported | lent)[0] if lent else env


def _read(
    path: str, data: bytes, pinned: dict[str, str], defaults: Sequence[Path], exported: Mapping[str, str]
) -> tuple[RunEnv, dict[str, str]]:
    """Also gives what the run file lacked and a site's own file has, as `$MODEL_ROOT`, for a second reading."""
    env = RunEnv(Path(path))
    reader = Reader(env, pinned, exported)
    reader.read(path, data, Layer.RUN_FILE)
    chosen = templates.choose(path, reader.modules, defaults)
    env.findings += chosen.findings
    env.templates = [*chosen.unlisted, *chosen.listed]
    env.lacks_templates = bool(reader.modules) and not chosen.complete
    added: dict[str, str] = {}
    for file in chosen.unlisted:
        added |= reader.read_beneath(str(file), read_bytes(file))
    reader.stops_at_unset = chosen.complete
    for file in chosen.listed:
        reader.read(str(file), read_bytes(file), Layer.TEMPLATE)
    return reader.finish(), {name: added[name] for name in reader.wanted & added.keys()}
