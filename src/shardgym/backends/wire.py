"""Messages over a worker's own socket, which vector envs and episodes use.

One Ray call takes longer than stepping many cheap envs. The first two messages are plain secrets, which Ray has
delivered, and neither side unpickles anything until it has seen the other's.
"""

import contextlib
import os
import socket
import struct
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from shardgym.backends.addresses import LOOPBACK, is_loopback, is_this_host

SECRET_BYTES = 32
_FIRST_BYTES = 4096
# A larger buffer is kept only while the messages need it.
_MOST_KEPT_BYTES = 32 * 2**20
# The size of the body, and for a vector env's request the seconds that it may take.
_HEADER = struct.Struct("<Qd")
# A host that has died closes no socket. Its kernel's silence ends the connection after a minute.
_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    socket.TCP_KEEPIDLE: 20,
    socket.TCP_KEEPINTVL: 10,
    socket.TCP_KEEPCNT: 4,
}
_kept_from_forks: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Endpoint:
    """Where one worker offers one service. The caller sends `key`, and the worker answers with `proof`."""

    host: str
    port: int
    key: bytes = field(repr=False)
    proof: bytes = field(repr=False)

    def nearby(self) -> "Endpoint | None":
        """The same on loopback, if the worker is on this host. If not, its actor has to `open_port` first."""
        if is_loopback(self.host):
            return self
        return replace(self, host=LOOPBACK) if is_this_host(self.host) else None


def keep_from_forks(own: Any) -> None:
    """For anything with a `fileno`. A fork's copy, such as a data loader's, would keep a dead holder's envs open."""
    _kept_from_forks.add(own)


def _let_go_in_fork() -> None:
    for own in list(_kept_from_forks):
        with contextlib.suppress(OSError), open(os.devnull) as nothing:
            # Not closed: the socket's object may yet close its number, which another file would have by then.
            os.dup2(nothing.fileno(), own.fileno(), False)
    _kept_from_forks.clear()


os.register_at_fork(after_in_child=_let_go_in_fork)


def tune(own: Any) -> None:
    """Have a socket send at once, and notice a peer that has vanished."""
    if own.family != socket.AF_UNIX:  # As it is on the fake.
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            own.setsockopt(socket.IPPROTO_TCP, option, value)


def packet(body: bytes, seconds: float = 0.0) -> bytes:
    return _HEADER.pack(len(body), seconds) + body


class Inbox:
    """Receives messages straight into a buffer that is used again.

    Until it is `trusted` it takes no more than a secret, so a stranger cannot make it allocate.
    """

    def __init__(self, trusted: bool = False) -> None:
        self.trusted = trusted
        self._buffer = memoryview(bytearray(_FIRST_BYTES))
        self._taken = self._filled = self._needed = 0

    def space(self) -> memoryview:
        """Where to put the next bytes. This spoils the bodies that were given out."""
        rest = self._buffer[self._taken : self._filled]
        if self._needed > len(self._buffer):
            self._buffer = memoryview(bytearray(self._needed + self._needed // 8))
        elif self._taken and not rest and self._needed <= _MOST_KEPT_BYTES < len(self._buffer):
            self._buffer, self._needed = memoryview(bytearray(_FIRST_BYTES)), 0
        elif not self._taken:
            return self._buffer[self._filled :]
        self._buffer[: len(rest)] = rest
        self._taken, self._filled = 0, len(rest)
        return self._buffer[self._filled :]

    def advance(self, count: int = 0) -> tuple[memoryview, float] | None:
        """The next body and its seconds, if it is whole with these bytes. Raises `ConnectionError` for nonsense."""
        self._filled += count
        if (start := self._taken + _HEADER.size) > self._filled:
            return None
        size, seconds = _HEADER.unpack_from(self._buffer, self._taken)
        if not (self.trusted or size == SECRET_BYTES):
            raise ConnectionError("the other side does not speak this protocol")
        self._needed = _HEADER.size + size
        if start + size > self._filled:
            return None
        self._taken = start + size
        return self._buffer[start : self._taken], seconds
