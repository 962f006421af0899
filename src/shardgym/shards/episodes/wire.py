"""What crosses between a holder of episodes and a worker. All that is ready together goes as one message.

A holder sends lists of `Request`, and has at most one call of an episode under way. The worker sends `Batch`.
"""

import asyncio
import hmac
import pickle
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from shardgym.backends.wire import Inbox, packet
from shardgym.outcome import Failure

OPEN, RESET, STEP, CALL, VERIFY, CLOSE = "open", "reset", "step", "call", "verify", "close"
# The episode's id, the verb, the pickle of its arguments, and the key of its outcome, or 0 if it has none.
# For `OPEN` the arguments are the row's pickle, the route and the timeout.
Request = tuple[int, str, Any, int]

# What an answer says of its episode: it goes on; it is over; or there was no room to open it.
LIVES, ENDED, FULL = range(3)
# The episode's id, one of the above, and the call's failure, its result's pickle and its seconds.
Answer = tuple[int, int, Failure | None, bytes | None, float]

# A worker that has a holder's calls tells it so this often.
BEAT_SECONDS = 0.5
# One that has a call past its deadline, and has been silent for this long, is frozen.
SILENT_SECONDS = 3.0
# Keepalive covers only a connection with nothing to send. This is its match for one that has.
_UNACKNOWLEDGED_MS = 60_000


class Batch(NamedTuple):
    """`load` counts the episodes of all holders, and `opens` the requests to open one that came from this one."""

    answers: list[Answer]
    load: int
    most: int
    opens: int


class Channel(asyncio.BufferedProtocol):
    """One end of a connection. With a `proof`, the other end has to show that first.

    `on_part` is called when bytes have come that complete no message.
    """

    def __init__(
        self,
        on_message: Callable[[Any], None],
        on_lost: Callable[[str], None],
        proof: bytes | None = None,
        on_part: Callable[[], None] = lambda: None,
    ) -> None:
        self.transport: asyncio.Transport | None = None
        self._heard = False
        self._on_message = on_message
        self._on_lost = on_lost
        self._on_part = on_part
        self._proof = proof or b""
        self._inbox = Inbox(trusted=proof is None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if (own := transport.get_extra_info("socket")).family != socket.AF_UNIX:
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.transport is not None:
            self.transport = None
            self._on_lost(str(exc or "the other end closed it"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        self._heard = True
        while self.transport is not None and (message := self._inbox.advance(nbytes)) is not None:
            nbytes = 0
            if self._inbox.trusted:
                self._on_message(pickle.loads(message[0]))
            elif hmac.compare_digest(message[0], self._proof):
                self._inbox.trusted = True
            else:
                raise ConnectionError("a stranger answered")
        if nbytes:
            self._on_part()

    def fileno(self) -> int:
        """As a socket's: -1 unless it is open."""
        return self.transport.get_extra_info("socket").fileno() if self.transport else -1

    def take_heard(self) -> bool:
        """Whether bytes have come since the last time."""
        heard, self._heard = self._heard, False
        return heard

    def send(self, message: object) -> None:
        if self.transport is not None and not self.transport.is_closing():
            self.transport.write(packet(pickle.dumps(message, 5)))

    def close(self) -> None:
        """Without a word to `on_lost`."""
        transport, self.transport = self.transport, None
        if transport is not None:
            transport.abort()
