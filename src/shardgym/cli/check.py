"""`shardgym check`."""

import contextlib
import json as jsonlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from cyclopts import Parameter

from shardgym.cli.app import BAD_USAGE, FAILED
from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.checks.job import Job
    from shardgym.checks.report import Report

_COLOURS = {"✓": 32, "⚠ WARN": 33, "✗ FATAL": 31, "- skipped": 2}


def check(
    config: Path | None = None,
    /,
    *overrides: str,
    defaults: Annotated[
        tuple[str, ...], Parameter(negative=(), show_default=False, consume_multiple=True)
    ] = (),
    data: Path | None = None,
    route: str | None = None,
    nodes: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    skip: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    plugin: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
) -> int:
    """Find what would make a job fail, in seconds and with no cluster.

    Parameters
    ----------
    config
        A recipe, or a trainer's run.env. Required.
    overrides
        Hydra overrides, such as ++env.nemo_gym.spinup_timeout=4200. For a run.env, KEY=VALUE.
    defaults
        The site's templates beneath a run.env: files, or the folder that its TEMPLATE_MODULES count from.
    data
        A file of rows, as JSON Lines or Parquet. Each must have a shard that hosts it.
    route
        Where the rows go that name no route.
    nodes
        A YAML list of node groups, on which the shards and pools must fit.
    json
        Print the report as JSON.
    skip
        Leave this check out. May be repeated.
    plugin
        A module or .py file that registers checks of your own. May be repeated.
    """
    from shardgym.checks.job import load_job
    from shardgym.checks.running import check_job

    # `--defaults` takes every word up to the next flag, and so a run file and overrides that follow its own.
    late = [word for word in defaults if re.match(r"\+*\w+=", word) and not os.path.exists(word)]
    templates = [word for word in defaults if word not in late]
    if config is None and len(templates) < 2:
        raise ShardConfigError("Name the file to check: shardgym check FILE [--defaults TEMPLATE...].")
    job = load_job(config or templates.pop(), [*overrides, *late], templates)
    job.data, job.route, job.nodes = data, route, nodes
    # What a user's check prints must not end up in the report.
    with contextlib.redirect_stdout(sys.stderr):
        for name in plugin:
            _import_plugin(name)
        report = check_job(job, skip)
    if json:
        print(jsonlib.dumps(report.to_dict(), indent=2))
    else:
        print_report(report)
    return exit_code(job, report)


def exit_code(job: "Job", report: "Report") -> int:
    return BAD_USAGE if not job.readable else 0 if report.ok else FAILED


def print_report(report: "Report", file: TextIO | None = None) -> None:
    """One line a finding, coloured on a terminal."""
    lines = str(report).split("\n")
    if (file or sys.stdout).isatty() and not os.environ.get("NO_COLOR"):
        lines = list(map(_coloured, lines))
    print_text("\n".join(lines), file)


def print_text(text: str, file: TextIO | None = None) -> None:
    """Print, even where the locale has no tick or cross."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for mark, plain in (("✓", "ok"), ("⚠", "!"), ("✗", "x")):
        text = text if mark.encode(encoding, "ignore") else text.replace(mark, plain)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def _coloured(line: str) -> str:
    for mark, code in _COLOURS.items():
        if line.startswith(mark):
            return f"\x1b[{code}m{mark}\x1b[0m{line.removeprefix(mark)}"
    return line


def _import_plugin(name: str) -> None:
    import importlib
    import runpy

    try:
        if name.endswith(".py"):
            runpy.run_path(name, run_name=Path(name).stem)
        else:
            sys.path.append(os.getcwd())
            importlib.import_module(name)
    except Exception as error:
        raise ShardConfigError(f"--plugin {name}: {type(error).__name__}: {error}") from None
