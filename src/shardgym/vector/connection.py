"""The sockets to a shard's workers, and one round of messages over them."""

import contextlib
import os
import select
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from shardgym.backends.wire import Endpoint, Inbox, keep_from_forks
from shardgym.outcome import Failure

# A dead node closes no socket, so a wait asks this often whether the replica has been given up.
_GLANCE_SECONDS = 0.2
_DIAL_SECONDS = 5.0


class Connection:
    """One replica's slice of envs, and the way to it.

    `settled` says that a request may be sent. It is false from the start of a round until its reply is in, so
    after an interrupt at any instant the stream is never read again.
    """

    def __init__(self, replica: int, indices: range) -> None:
        self.replica = replica
        self.indices = indices
        self.generation = -1
        self.session = uuid.uuid4().hex
        self.settled = False
        self.is_open = False
        self.inbox = Inbox()
        self.attributes: dict[str, bytes] = {}
        self.last: tuple[Any, Any] | None = None
        # The last is in use. Earlier ones keep the session alive until the last has taken it over.
        self._sockets: list[socket.socket] = []
        self._unsent = memoryview(b"")
        self._pid = os.getpid()

    def dial(self, endpoint: Endpoint, generation: int) -> None:
        """Raises `OSError`."""
        self.is_open = False
        self._sockets.append(socket.create_connection((endpoint.host, endpoint.port), _DIAL_SECONDS))
        keep_from_forks(self._sockets[-1])
        self._sockets[-1].setblocking(False)
        self._sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.generation, self.inbox = generation, Inbox()

    def mark_open(self) -> None:
        while len(self._sockets) > 1:
            self._sockets.pop(0).close()
        self.is_open = True

    def drop(self) -> None:
        """Give up the envs. Their replica closes them, if it lives."""
        self.is_open, self.session = False, uuid.uuid4().hex
        while self._sockets:
            with self._sockets.pop() as own, contextlib.suppress(OSError):
                # Closing is not enough while a fork, such as a data loader's, holds a copy.
                if os.getpid() == self._pid:
                    own.shutdown(socket.SHUT_RDWR)

    def begin(self, message: bytes) -> int:
        """Returns the descriptor to wait on."""
        self.settled, self._unsent = False, memoryview(message)
        return self._sockets[-1].fileno()

    def send(self) -> bool:
        """Send what fits, and say whether that was all. Raises `OSError`."""
        try:
            self._unsent = self._unsent[self._sockets[-1].send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            return False
        return not self._unsent

    def receive(self) -> memoryview | None:
        """The reply, once it is whole. It is good until the next round. Raises `OSError`."""
        try:
            count = self._sockets[-1].recv_into(self.inbox.space())
        except BlockingIOError:
            return None
        if not count:
            raise ConnectionError("the worker closed it")
        message = self.inbox.advance(count)
        if message is None:
            return None
        self.settled = True
        return message[0]


def exchange(
    messages: Mapping[Connection, bytes], seconds: float, is_current: Callable[[Connection], bool]
) -> dict[Connection, memoryview | Failure]:
    """Send each message, and wait for all replies. A connection that gives none has a failure instead."""
    results: dict[Connection, memoryview | Failure] = {}
    waiting: dict[int, Connection] = {}
    poller = select.poll()

    def end(fd: int, result: memoryview | Failure) -> None:
        results[waiting.pop(fd)] = result
        poller.unregister(fd)

    def advance(fd: int, events: int) -> None:
        try:
            if events & select.POLLOUT:
                if waiting[fd].send():
                    poller.modify(fd, select.POLLIN)
            elif (reply := waiting[fd].receive()) is not None:
                end(fd, reply)
        except OSError as error:
            if error.errno is None and type(error) is not ConnectionError:
                raise  # Not the socket's: the caller's own alarm may raise TimeoutError here.
            end(fd, Failure("crashed", f"The connection was lost: {error}."))

    for connection, message in messages.items():
        if is_current(connection):
            fd = connection.begin(message)
            waiting[fd] = connection
            poller.register(fd, select.POLLIN | select.POLLOUT)
            advance(fd, select.POLLOUT)
        else:
            results[connection] = Failure("crashed", "The replica went down.")
    now = time.monotonic()
    deadline, glance = now + seconds, now + _GLANCE_SECONDS
    while waiting:
        ready = poller.poll(max(min(deadline, glance) - now, 0) * 1000)
        for fd, events in ready:
            advance(fd, events)
        now = time.monotonic()
        if now >= deadline and not ready:
            for fd in list(waiting):
                end(fd, Failure("timeout", f"No answer within {seconds:g} s.", "TimeoutError"))
        elif now >= glance:
            glance = now + _GLANCE_SECONDS
            for fd in [fd for fd, connection in waiting.items() if not is_current(connection)]:
                end(fd, Failure("crashed", "The replica went down."))
    return results
