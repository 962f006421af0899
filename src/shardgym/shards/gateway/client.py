"""The gateway's HTTP client: one attempt at one URL."""

import asyncio
import contextlib
import math
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

import aiohttp
from multidict import CIMultiDict

from shardgym.backends.models import ID_HEADER, KEY_STAND_IN, ROW_HEADER
from shardgym.redaction import MASK, find_secrets
from shardgym.shards.gateway.setbacks import CONNECT_SECONDS, Setback
from shardgym.shards.gateway.upstream import Upstream, Url

# Each hop frames and encodes the body for itself.
_HOP_HEADERS = frozenset(
    "accept-encoding connection content-encoding content-length date expect host keep-alive server te "
    f"trailer transfer-encoding upgrade {ROW_HEADER} {ID_HEADER}".split()
)
# Under the 5 s after which uvicorn, and so vLLM, closes an idle connection.
_IDLE_SECONDS = 4.0
_KEEPALIVE_PROBES = 3
_WANTS_STREAM = re.compile(rb'"stream"\s*:\s*true')
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Call:
    """A client's request. `path` has its query, and is relative to the model."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class Answer:
    """For a stream, `body` is only its start, and `rest` has to be closed."""

    status: int
    headers: CIMultiDict[str]
    body: bytes
    rest: aiohttp.ClientResponse | None = None


class PausedError(Exception):
    """A pause began while the connection was being made."""


class _Connector(aiohttp.TCPConnector):
    def __init__(self, upstream: Upstream) -> None:
        super().__init__(limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=self._open_socket)
        self._upstream = upstream

    def _open_socket(self, address: Any) -> socket.socket:
        """A host that vanishes sends no reset. The kernel finds that out, however long a generation takes."""
        sock = socket.socket(*address[:3])
        seconds = min(math.ceil(self._upstream.endpoint_timeout / (_KEEPALIVE_PROBES + 1)), 3600)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            sock.setsockopt(socket.IPPROTO_TCP, option, seconds)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds * (_KEEPALIVE_PROBES + 1))
        return sock

    async def connect(self, *args: Any, **options: Any) -> Any:
        connection = await super().connect(*args, **options)
        if self._upstream.paused:
            connection.close()
            raise PausedError
        return connection


class Client:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._session = aiohttp.ClientSession(
            connector=_Connector(upstream),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Content-Type",),
        )

    async def close(self) -> None:
        await self._session.close()

    def _with_key(self, headers: Mapping[str, str]) -> CIMultiDict[str]:
        passed = _end_to_end(headers)
        if (key := self.upstream.model.api_key) is None:
            return passed
        if any(KEY_STAND_IN in value for value in passed.values()):
            return CIMultiDict((name, value.replace(KEY_STAND_IN, key)) for name, value in passed.items())
        passed["Authorization"] = f"Bearer {key}"
        return passed

    def _without_key(self, answer: Answer) -> Answer:
        """A refusal may quote the key, and our clients log what they get."""
        if answer.status < 400:
            return answer
        for key in find_secrets({"api_key": self.upstream.model.api_key}):
            answer = replace(answer, body=answer.body.replace(key.encode(), MASK.encode()))
        return answer

    async def send(self, url: Url, call: Call) -> Answer | Setback:
        """The answer, whatever its status, or why none came. Raises `PausedError`."""
        headers = self._with_key(call.headers)
        try:
            response = await self._session.request(
                call.method, url.resolve(call.path), headers=headers, data=call.body or None
            )
            if response.status == 202 and (request_id := response.headers.get("NVCF-REQID")):
                response.release()
                response = await self._poll(_status_url(url, request_id), headers)
            return self._without_key(await _read(response, call))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = type(getattr(error, "os_error", error)).__name__
            return Setback("unreachable", url.address, cause + self.upstream.hint(url.address))
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, OSError) as error:
            name = "TimeoutError" if isinstance(error.__cause__, TimeoutError) else "ConnectionResetError"
            return Setback("down", url.address, name)
        except aiohttp.ClientError as error:
            return Setback("down", url.address, type(error).__name__)

    async def _poll(self, address: str, headers: CIMultiDict[str]) -> aiohttp.ClientResponse:
        """Until NVCF has the result. The client's own going, as at its row's deadline, bounds this."""
        while (response := await self._session.get(address, headers=headers)).status == 202:
            response.release()
            await asyncio.sleep(_POLL_SECONDS)
        return response

    async def is_awake(self, url: Url, seconds: float) -> bool:
        """Whether it answers anything, even a refusal."""
        with contextlib.suppress(TimeoutError, PausedError):
            async with asyncio.timeout(seconds):
                answer = await self.send(url, Call("GET", "/v1/models", {}, b""))
            if isinstance(answer, Answer) and answer.rest is not None:
                answer.rest.close()
            return isinstance(answer, Answer)
        return self.upstream.paused


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in _HOP_HEADERS)


def _status_url(url: Url, request_id: str) -> str:
    """NVIDIA's API catalog has `/v1/status/ID`, and a function that is called directly `/pexec/status/ID`."""
    root, direct, _ = url.address.partition("/pexec/functions/")
    return f"{root}{'/pexec' * bool(direct)}/status/{quote(request_id, safe='')}"


async def _read(response: aiohttp.ClientResponse, call: Call) -> Answer:
    """A whole answer can be judged before any of it is passed on, so only a stream is not waited for."""
    try:
        whole = response.content_length is not None or (
            response.content_type == "application/json" and not _WANTS_STREAM.search(call.body)
        )
        if whole or response.status != 200:
            return Answer(response.status, _end_to_end(response.headers), await response.read())
        return Answer(200, _end_to_end(response.headers), await response.content.readany(), response)
    except BaseException:
        response.close()
        raise
