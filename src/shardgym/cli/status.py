"""`shardgym status`."""

import json as jsonlib
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shardgym.cli.app import FAILED
from shardgym.terminal import for_a_terminal

if TYPE_CHECKING:
    from shardgym.status.finding import Found

Address = Annotated[
    str | None,
    Parameter(help="A Ray head's HOST:PORT, or auto. Default: RAY_ADDRESS, else your embedded clusters."),
]
Switch = Annotated[bool, Parameter(negative=(), show_default=False)]

_WATCH_SECONDS = 1.0


def status(*, address: Address = None, watch: Switch = False, json: Switch = False) -> int:
    """Show the live jobs: their shards and pools, rows, failures and bottleneck.

    Parameters
    ----------
    watch
        Keep the view up to date, until Ctrl-C.
    json
        Print JSON. With --watch, one line each second.
    """
    from shardgym.cluster.visiting import resolved
    from shardgym.status.finding import find

    address = resolved(address)  # Once: `auto` stands for nothing after Ray has stopped.
    found = find(address)
    if watch and (found.jobs or not found.problems):  # A wrong address is not waited for.
        _watch(address, found, json)
    _print(found, json, indent=2)
    return 0 if found.jobs else FAILED


def _print(found: "Found", json: bool, indent: int | None) -> None:
    from rich.console import Console

    from shardgym.cli.status_view import render

    if json:
        print(jsonlib.dumps({"jobs": list(map(asdict, found.jobs))}, indent=indent), flush=True)
    elif found.jobs:
        console = Console()
        console.print(render(found.jobs, console.width), soft_wrap=True)
    for line in found.remarks():
        print(for_a_terminal(line), file=sys.stderr)


def _watch(address: str | None, found: "Found", json: bool) -> None:
    """It outlasts the jobs, and a head that is silent for a while."""
    from rich.console import Console
    from rich.live import Live

    from shardgym.cli.status_view import render
    from shardgym.status.finding import find

    console = Console()
    if json or not console.is_terminal or console.is_dumb_terminal:
        while True:
            _print(found, json, indent=None)
            if not json:
                print(flush=True)
            time.sleep(_WATCH_SECONDS)
            found = find(address)
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(render(found.jobs, console.width, console.height, found.remarks()), refresh=True)
            time.sleep(_WATCH_SECONDS)
            found = find(address)
