"""Claiming ports on this host, some time before they are bound."""

import contextlib
import resource
import socket

_WANTED_OPEN_FILES = 65535


def claim(name: str) -> socket.socket | None:
    """A lock that keeps our other processes on this host off what it names; None if one of them has it.

    It is an abstract socket: it has the same scope as a port, and ends when it is closed or its process is.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0shardgym-{name}")
    except OSError:
        lock.close()
        return None
    return lock


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def allow_many_sockets() -> None:
    """Raise this process's limit on open files, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_OPEN_FILES)), hard))
