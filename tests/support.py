"""Helpers that several test files use."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
HAS_GYM = importlib.util.find_spec("nemo_gym") is not None


def need(available, reason):
    """Skip loudly on a developer's machine, and fail in CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"NOT RUN: {reason}")


def eventually(condition, seconds=30.0):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(pid):
    """The ids of a process and all its descendants."""
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def all_gone(pids, seconds=10.0):
    return eventually(lambda: not any(map(alive, pids)), seconds)


def live_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def python(*args, env=None, cwd=ROOT, timeout=200):
    """Run this interpreter to its end, and capture what it prints."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
