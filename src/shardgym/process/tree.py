"""A process's descendants: adopting them, finding them and ending them."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, even one that called `setsid`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def children(pid: int) -> list[int]:
    """The direct children of a process; none if it is gone."""
    found: list[int] = []
    if os.path.exists("/proc/thread-self/children"):
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                    found += map(int, file.read().split())
        return found
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(name))
    return found


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for child in found:
        found += children(child)
    return found


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or with a negative `pid` a group, that may be gone already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _kill_tree(pid: int) -> None:
    for victim in (pid, *descendants(pid)):
        send_signal(victim, signal.SIGKILL)


def kill_started_by(thread: int, seconds: float) -> None:
    """Kill the children that a thread of ours has started in the last `seconds`, and their descendants."""
    since = int((time.clock_gettime(time.CLOCK_BOOTTIME) - seconds) * os.sysconf("SC_CLK_TCK"))
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/children") as file:
        for pid in map(int, file.read().split()):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[19]) >= since:
                    _kill_tree(pid)


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill and reap our children. After `adopt_orphans` that reaches every descendant."""
    pause_seconds = 0.0002
    while doomed := [pid for pid in children(os.getpid()) if pid not in spare]:
        for pid in doomed:
            _kill_tree(pid)
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, 0.1)
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
