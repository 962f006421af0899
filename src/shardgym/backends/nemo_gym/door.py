"""The guard in front of each Gym server, none of which asks who calls.

A caller is ours if the kernel says that our user, or root, holds its socket, or if it shows a key. The key goes
at the start of the path, as a URL is all that Gym gives to a Ray task or a sandbox.
A server loads this file by its path, so it imports the standard library alone.
"""

import contextlib
import functools
import hmac
import ipaddress
import json
import logging
import os
import re
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

logger = logging.getLogger(__name__)

KEY_PREFIX = "/shardgym-key-"
REFUSAL = (
    "This server belongs to a shardgym job, and serves only its user on this host and callers with its key. "
    "Take the URL from Gym's config, or set server_key in the Gym block and send that as the API key."
)
_KEY_IN_TEXT = re.compile(rf"(?<={KEY_PREFIX})[\w-]+")
_KEY_IN_PATH = re.compile(rf"{KEY_PREFIX}[\w-]+(?=/|$)")
_MOST_STRANGERS_NAMED = 32

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_QUESTION = struct.Struct("=IHHII BBxxI 36s Iq")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12x II")

Address = Sequence[Any]


def user_of(client: Address, server: Address) -> int | None:
    """Who holds the client's end of a TCP connection; None if that is not on this host. Raises `OSError`."""
    source, target = _ip(client), _ip(server)
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    ends = struct.pack("!HH16s16s", client[1], server[1], source.packed, target.packed)
    header = (_QUESTION.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_QUESTION.pack(*header, family, socket.IPPROTO_TCP, 2**32 - 1, ends, 0, -1))
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, state, user, inode = _ANSWER.unpack_from(answer.ljust(_ANSWER.size, b"\0"))
    # With no such connection, the kernel offers a listener on that port. It calls a closed socket root's.
    return user if kind == _SOCK_DIAG_BY_FAMILY and state != _TCP_LISTEN and inode else None


def _ip(address: Address) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    found = ipaddress.ip_address(address[0])
    return getattr(found, "ipv4_mapped", None) or found


@functools.cache
def knows_users() -> bool:
    """A sandboxed kernel, such as gVisor, does not tell."""
    with (
        contextlib.suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 5) as client,
    ):
        return user_of(client.getsockname(), server.getsockname()) == os.geteuid()
    return False


def is_own_user(client: Address | None, server: Address | None) -> bool:
    """Where the kernel does not tell, any caller on this host is. Raises `OSError`."""
    if not client or not server:
        return False
    if knows_users():
        return user_of(client, server) in (os.geteuid(), 0)
    return _ip(client).is_loopback or _ip(client) == _ip(server)


class Door:
    """An ASGI app around another. With no `keys`, only our user on this host gets in."""

    def __init__(self, app: Any, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._strangers: set[str] = set()
        if not knows_users():
            logger.warning("This kernel does not tell who calls, so every user of this host is served.")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["path"].startswith(KEY_PREFIX):
            prefix = "/" + scope["path"].split("/", 2)[1]
            if self._fits(prefix.removeprefix(KEY_PREFIX).encode(errors="replace")):
                path, raw = (
                    scope["path"].removeprefix(prefix),
                    scope["raw_path"].removeprefix(prefix.encode()),
                )
                # An agent may join the user's keyed URL to the keyed path that it has from the config.
                while more := _KEY_IN_PATH.match(path):
                    path, raw = path.removeprefix(more[0]), raw.removeprefix(more[0].encode())
                inner = {**scope, "path": path or "/", "raw_path": raw or b"/"}
                await self._app(inner, receive, functools.partial(_keep_key, scope, prefix, send))
            else:
                await self._refuse(scope, send)
        elif is_own_user(scope.get("client"), scope.get("server")) or any(
            self._fits(value.removeprefix(b"Bearer "))
            for name, value in scope["headers"]
            if name in (b"authorization", b"x-api-key")
        ):
            await self._app(scope, receive, send)
        else:
            await self._refuse(scope, send)

    def _fits(self, shown: bytes) -> bool:
        return any(hmac.compare_digest(shown, key) for key in self._keys)

    async def _refuse(self, scope: Any, send: Any) -> None:
        who = (scope.get("client") or ["an unknown address"])[0]
        is_probe = scope["path"] == KEY_PREFIX
        if not is_probe and who not in self._strangers and len(self._strangers) < _MOST_STRANGERS_NAMED:
            self._strangers.add(who)
            logger.warning("Refused a request from %s. %s", who, REFUSAL)
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        body = json.dumps({"error": {"message": REFUSAL, "code": 401}}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 401, "headers": headers})
        await send({"type": "http.response.body", "body": body})


async def _keep_key(scope: Any, prefix: str, send: Any, message: Any) -> None:
    """A redirect within this server, as from `/mcp` to `/mcp/`, must not lose the key."""

    def with_key(location: bytes) -> bytes:
        url, own = urlsplit(location), dict(scope["headers"]).get(b"host")
        if url.netloc not in (b"", own) or not url.path.startswith(b"/"):
            return location
        return url._replace(path=prefix.encode() + url.path).geturl()

    if 300 <= message.get("status", 0) < 400:
        headers = message.get("headers", ())
        message = {**message, "headers": [(n, with_key(v) if n == b"location" else v) for n, v in headers]}
    await send(message)


def hide_in_output(secrets: Sequence[str]) -> None:
    """Gym prints the URL of each request that fails, and ours hold keys."""

    def write(original: Any, text: str) -> Any:
        for secret in secrets:
            text = text.replace(secret, "***")
        return original(_KEY_IN_TEXT.sub("***", text))

    for stream in (sys.stdout, sys.stderr):
        stream.write = functools.partial(write, stream.write)  # type: ignore[method-assign]
