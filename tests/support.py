"""Helpers that several test files use."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
HAS_GYM = importlib.util.find_spec("nemo_gym") is not None
SHARED_NODES = [{"CPU": 4}, {"CPU": 4, "labels": {"zone": "b"}}, {"CPU": 4, "GPU": 2}]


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


def all_gone(pids, seconds=30.0):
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


def port_is_free(port):
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert not low <= port <= high, "any outgoing connection may take an ephemeral port"
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def footprint(gym):
    """Every process of a ShardSet's replicas."""
    return [pid for status in gym.status() for pid in family(status.pid)]


def restarted(gym, replica=0, times=1):
    """The replica's status once it serves again."""

    def status():
        found = gym.status()[replica]
        return found if (found.state, found.restarts) == ("ready", times) else None

    return eventually(status, 90)
