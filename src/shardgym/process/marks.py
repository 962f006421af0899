"""A mark that every descendant of a process carries, by which they are found once that process is gone.

It is a random value of a resource limit that Linux does not enforce, or that is never reached. Unlike a parent, a
session, an environment variable or a descriptor, that survives all that a daemon does.
"""

import contextlib
import os
import resource
import signal
import time
from typing import NamedTuple

from shardgym.process import tree

_RLIMIT_LOCKS = 10


class Mark(NamedTuple):
    limit: int
    value: int


def new_mark() -> Mark:
    """Raises `OSError` if no limit has room for one."""
    for limit in (_RLIMIT_LOCKS, resource.RLIMIT_RTTIME):
        if resource.getrlimit(limit)[1] == resource.RLIM_INFINITY:
            return Mark(limit, 2**62 + int.from_bytes(os.urandom(7)))
    raise OSError("the hard limits on file locks and on real time (ulimit -Hx, -HR) are both set")


def wear(mark: Mark) -> None:
    resource.setrlimit(mark.limit, (mark.value, resource.RLIM_INFINITY))


def kill_marked(mark: Mark) -> None:
    """Until none is left that we may kill, as one may fork while it is killed."""
    pause_seconds = 0.001
    while sum(_kill(pid) for pid in tree.everyone() if _wears(pid, mark) and tree.birth(pid) is not None):
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 2, 1.0)


def _kill(pid: int) -> bool:
    """False if that is not allowed."""
    try:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def _wears(pid: int, mark: Mark) -> bool:
    with contextlib.suppress(OSError):
        try:
            return resource.prlimit(pid, mark.limit)[0] == mark.value
        except PermissionError:  # Another user's, which in a container even root may not ask about.
            with open(f"/proc/{pid}/limits", "rb") as limits:
                return b"%d" % mark.value in limits.read().split()
    return False
