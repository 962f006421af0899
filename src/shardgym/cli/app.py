"""The `shardgym` command. Each subcommand is a function that returns its exit code."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

import cyclopts

import shardgym
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.terminal import for_a_terminal

FAILED = 1
BAD_USAGE = 2

_COMMANDS = {
    "smoke": "shardgym.cli.smoke:smoke",
    "run": "shardgym.cli.run:run",
    "show": "shardgym.cli.show:show",
    "status": "shardgym.cli.status:status",
    "logs": "shardgym.cli.logs:logs",
    "check": "shardgym.cli.check:check",
    "plan": "shardgym.cli.plan:plan",
    "split": "shardgym.cli.split:split",
    "slurm": "shardgym.cli.slurm:slurm",
}


class DryRunDone(Exception):
    """Ends a command with success, before it has sent a row."""


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 is success, 1 a failed check or run, 2 bad usage or config."""
    app = cyclopts.App(
        name="shardgym",
        help=shardgym.__doc__.partition("\n")[0],
        version=shardgym.__version__,
        result_action="return_value",
    )
    for name, target in _COMMANDS.items():
        app.command(target, name=name)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    try:
        return int(app(list(sys.argv[1:] if argv is None else argv), exit_on_error=False) or 0)
    except DryRunDone:
        return 0
    except cyclopts.CycloptsError:
        return BAD_USAGE
    except ShardGymError as error:
        print(for_a_terminal(f"{type(error).__name__}: {error}"), file=sys.stderr)
        return BAD_USAGE if isinstance(error, ShardConfigError) else FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
