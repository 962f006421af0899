"""Logical paths. The submit host may reach a shared folder through a link whose target only it has."""

import os
from pathlib import PurePosixPath

from shardgym.errors import ShardConfigError


def logical_workdir(given: str | None) -> str:
    """The job's `workdir`, else `SLURM_WORKDIR`, else `$PWD`, with no link resolved."""
    chosen = os.path.expanduser(given or os.environ.get("SLURM_WORKDIR", "").strip())
    return _tidy(chosen if os.path.isabs(chosen) else os.path.join(_logical_cwd(), chosen))


def _logical_cwd() -> str:
    try:
        physical = os.getcwd()
    except FileNotFoundError:
        raise ShardConfigError("The current folder has been deleted. Change to one that exists.") from None
    pwd = os.environ.get("PWD", "")
    # A program that changes folder and then starts us leaves PWD behind.
    return pwd if os.path.isabs(pwd) and os.path.realpath(pwd) == physical else physical


def under(workdir: str, path: str) -> str:
    """A path of the job file, counted from the working directory."""
    return _tidy(os.path.join(workdir, os.path.expanduser(path)))


def through(workdir: str, path: str) -> str:
    """A physical path, respelt through the same link that `workdir` passes, if it lies behind that link."""
    logical = PurePosixPath(workdir)
    if PurePosixPath(path).is_relative_to(logical):
        return path
    for folder in (logical, *logical.parents):
        if PurePosixPath(path).is_relative_to(physical := os.path.realpath(folder)):
            return str(folder / PurePosixPath(path).relative_to(physical))
    return path


def _tidy(path: str) -> str:
    # `..` goes up the logical path, as the shell's `cd` does.
    return "/" + os.path.normpath(path).lstrip("/")
