"""Claiming ports on this host, some time before they are bound."""

import socket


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
