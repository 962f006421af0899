"""What crosses between a vector env and a worker.

They talk over a socket of their own, as one Ray call takes longer than stepping a slice of cheap envs. Each
request gets one reply before the next is sent. The first two messages are plain secrets, which Ray has
delivered, and neither side unpickles anything until it has seen the other's.
"""

import struct
from dataclasses import dataclass, field
from typing import Any

from shardgym.outcome import Failure

SECRET_BYTES = 32
LOST_FLAG = "replica_lost"
# The size of the body, and for a request the seconds that it may take.
_HEADER = struct.Struct("<Qd")


@dataclass(frozen=True)
class Endpoint:
    """Where one life of a replica listens. The caller sends `key`, and the worker answers with `proof`."""

    host: str
    port: int
    key: bytes = field(repr=False)
    proof: bytes = field(repr=False)


@dataclass(frozen=True)
class Offer:
    """What a replica publishes in its catalog."""

    env_id: str
    num_envs: int
    rollout_timeout: float
    health_timeout: float
    endpoint: Endpoint


@dataclass(frozen=True)
class Order:
    """The slice that a vector env asks a replica for.

    For a replica that replaces a lost one, `attributes` are the pickled values of each `set_attr` so far, and
    `last` has the last observations, and which episodes had ended with them.
    """

    indices: range
    autoreset_mode: str
    wrappers: bytes
    attributes: dict[str, bytes]
    last: tuple[Any, Any] | None


@dataclass(frozen=True)
class Description:
    """A slice's envs. Equal spaces may be one object."""

    observation_spaces: list[Any]
    action_spaces: list[Any]
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass(frozen=True)
class Raised:
    """The reply to a request that raised. `pickled` is the exception itself, if it can travel."""

    failure: Failure
    env_index: int | None
    pickled: bytes | None


def spread(num_envs: int, replicas: int) -> list[range]:
    """Each replica's env indices. The first replicas take one more each if the split is uneven."""
    size, left_over = divmod(num_envs, replicas)
    starts = [replica * size + min(replica, left_over) for replica in range(replicas + 1)]
    return list(map(range, starts, starts[1:]))


def packet(body: bytes, seconds: float = 0.0) -> bytes:
    return _HEADER.pack(len(body), seconds) + body


class Inbox:
    """Receives one message at a time, straight into a buffer that is used again.

    Until it is `trusted` it takes no more than a secret, so a stranger cannot make it allocate.
    """

    def __init__(self) -> None:
        self.trusted = False
        self._buffer = memoryview(bytearray(4096))
        self._filled = 0

    def space(self) -> memoryview:
        """Where to put the next bytes."""
        return self._buffer[self._filled :]

    def advance(self, count: int) -> tuple[memoryview, float] | None:
        """The body and its seconds, if these bytes complete it. Raises `ConnectionError` for nonsense."""
        self._filled += count
        if self._filled < _HEADER.size:
            return None
        size, seconds = _HEADER.unpack_from(self._buffer)
        end = _HEADER.size + size
        if self._filled > end or not (self.trusted or size == SECRET_BYTES):
            raise ConnectionError("the other side does not speak this protocol")
        if self._filled == end:
            self._filled = 0
            return self._buffer[_HEADER.size : end], seconds
        if end > len(self._buffer):
            larger = memoryview(bytearray(end + end // 8))
            larger[: self._filled] = self._buffer[: self._filled]
            self._buffer = larger
        return None
