"""Posting a sentry for this process."""

import ctypes
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence

from shardgym.process import marks
from shardgym.process.child import module_command

_getpeername = ctypes.CDLL(None).getpeername
_ADDRESS_BYTES = 128


def _post(duty: str, numbers: Sequence[int], pass_fds: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        module_command(
            sys.executable, "shardgym.process.sentry", duty, os.getpid(), *numbers, flags=("-I", "-S")
        ),
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def hang_up_at_death(paths: Collection[str]) -> subprocess.Popen[bytes]:
    """End our connections to these Unix sockets when we die, although a fork of ours holds them.

    Killing the returned process calls that off. Raises `OSError`.
    """
    wanted = set(map(os.fsencode, paths))
    fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _unix_peer(fd) in wanted]
    return _post("sockets", fds, fds)


def _unix_peer(fd: int) -> bytes | None:
    # Not by a `socket` object, which under a default timeout would make another's descriptor non-blocking.
    address, size = ctypes.create_string_buffer(_ADDRESS_BYTES), ctypes.c_uint32(_ADDRESS_BYTES)
    if _getpeername(fd, address, ctypes.byref(size)):
        return None
    is_unix = int.from_bytes(address.raw[:2], sys.byteorder) == socket.AF_UNIX
    return address.raw[2:].partition(b"\0")[0] if is_unix else None


def kill_marked_at_death() -> marks.Mark:
    """When we die, end all that wear the returned mark. Raises `OSError`."""
    mark = marks.new_mark()
    _post("marked", mark).wait()
    return mark


def kill_descendants_at_death() -> None:
    """When we die, end all that we start from now on, wherever it has moved. Raises `OSError`."""
    marks.wear(kill_marked_at_death())
