"""A process's descendants: adopting them, finding them and ending them."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A zombie cannot be reaped while one of its threads is stuck, as on a frozen disk.
_UNREAPABLE_SECONDS = 1.0
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, even one that called `setsid`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def everyone() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _stat(pid: int) -> list[bytes]:
    """The fields after the process's name; none if it is gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()
    return []


def birth(pid: int) -> int | None:
    """When it started, in ticks since boot, which tells it from a later holder of its id. None if it is dead."""
    fields = _stat(pid)
    return int(fields[19]) if fields and fields[0] not in b"ZX" else None


def children(pid: int) -> list[int]:
    """The direct children of a process; none if it is gone."""
    found: list[int] = []
    if os.path.exists("/proc/thread-self/children"):
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                    found += map(int, file.read().split())
        return found
    return [other for other in everyone() if _stat(other)[1:2] == [b"%d" % pid]]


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
            if (born := birth(pid)) is not None and born >= since:
                _kill_tree(pid)


def kill_children(spare: Collection[int] = ()) -> None:
    """Kill and reap our children. After `adopt_orphans` that reaches every descendant."""
    pause_seconds, alive_at = 0.0002, time.monotonic()
    while doomed := [pid for pid in children(os.getpid()) if pid not in spare]:
        if any(birth(each) is not None for pid in doomed for each in (pid, *descendants(pid))):
            alive_at = time.monotonic()
        elif time.monotonic() - alive_at > _UNREAPABLE_SECONDS:
            return
        for pid in doomed:
            _kill_tree(pid)
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, 0.1)
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
