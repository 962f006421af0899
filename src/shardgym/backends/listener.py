"""A worker's one port. A caller's key tells which service it may use, and its socket is handed to that."""

import asyncio
import contextlib
import errno
import hmac
import secrets
import socket
from collections.abc import Callable
from typing import cast

from shardgym.backends.addresses import LOOPBACK, is_loopback
from shardgym.backends.base import StartError
from shardgym.backends.wire import SECRET_BYTES, Endpoint, Inbox, packet, tune

# Callers that have not shown a key. Beyond this many, the one that has waited longest is dropped.
_MOST_STRANGERS = 1024


class Listener:
    """It takes no port until a service is offered, and serves other hosts only after `open_port`."""

    def __init__(self, host: str, ports: range) -> None:
        self.services: dict[Endpoint, Callable[[socket.socket], None]] = {}
        self.strangers: dict[asyncio.Transport, None] = {}
        self._host = host
        self._ports = ports
        self._address: tuple[str, int] | None = None
        self._bound: list[socket.socket] = []  # These do not listen yet.
        self._servers: list[asyncio.Server] = []

    async def offer(self, serve: Callable[[socket.socket], None], *, is_open: bool = True) -> Endpoint:
        """`serve` gets the socket of each caller who shows the key. Raises `StartError` if there is no port.

        Unless it `is_open`, its callers go by `Endpoint.nearby`.
        """
        if self._address is None:
            self._bound = _bind(self._host, self._ports)
            host, port = self._bound[0].getsockname()[:2]
            self._address = host, port
            await self._listen(self._bound.pop())
        if is_open:
            await self.open_port()
        host, port = self._address
        endpoint = Endpoint(host, port, secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES))
        self.services[endpoint] = serve
        return endpoint

    async def open_port(self) -> None:
        """Listen on the node's address too."""
        if self._bound:
            self._bound[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            await self._listen(self._bound.pop())

    async def _listen(self, own: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(self.greet, sock=own, backlog=_MOST_STRANGERS))

    def greet(self) -> asyncio.BaseProtocol:
        return _Greeting(self)

    def close(self) -> None:
        self.services.clear()
        while self._servers:
            self._servers.pop().close()
        while self._bound:
            self._bound.pop().close()
        for stranger in list(self.strangers):
            stranger.abort()


class _Greeting(asyncio.BufferedProtocol):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._inbox = Inbox()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._listener.strangers[self._transport] = None
        for stranger in list(self._listener.strangers)[:-_MOST_STRANGERS]:
            stranger.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.strangers.pop(self._transport, None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox.space()

    def buffer_updated(self, nbytes: int) -> None:
        with contextlib.suppress(OSError):
            if (message := self._inbox.advance(nbytes)) is None:
                return
            for endpoint, serve in self._listener.services.items():
                if hmac.compare_digest(message[0], endpoint.key):
                    own = self._transport.get_extra_info("socket")
                    tune(own)
                    self._transport.write(packet(endpoint.proof))
                    serve(own.dup())
        self._transport.abort()


def _bind(host: str, ports: range) -> list[socket.socket]:
    """Take the highest free port of the replica's slice, which leaves the low ones to the envs.

    The last socket is on loopback, and listens. One before it holds the same port on the node's address.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in reversed(ports or [0]):
        try:
            if is_loopback(host):
                return [socket.create_server((host, port), family=family)]
            with contextlib.ExitStack() as on_failure:
                outer = on_failure.enter_context(socket.socket(family))
                outer.setsockopt(
                    socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
                )  # For a port that a last life has used.
                outer.bind((host, port))
                outer.setsockopt(
                    socket.SOL_SOCKET, socket.SO_REUSEADDR, 0
                )  # Or another could bind it meanwhile.
                inner = socket.create_server((LOOPBACK, outer.getsockname()[1]))
                on_failure.pop_all()
                return [outer, inner]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartError(
                    f"Cannot listen on {host}, port {port}: {error}. Check the node's address, and the shard's "
                    "port_range_low and port_range_high."
                ) from None
    raise StartError(
        f"Every port of this replica's slice ({ports.start}-{ports.stop - 1}) is taken on {host}. "
        "Widen or move the shard's port_range_low and port_range_high."
    )
