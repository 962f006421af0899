"""The gateway's HTTP server: it ties each request to its row, and passes the answer back."""

import asyncio
import functools
import hmac
import socket
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

import aiohttp
from aiohttp import web

from shardgym.backends.models import JUDGING, ROW_HEADER, refusal_text
from shardgym.outcome import Failure
from shardgym.shards.gateway.client import Answer, Call, Client
from shardgym.shards.gateway.conversations import Conversations, keys_of
from shardgym.shards.gateway.exchange import Exchange
from shardgym.shards.gateway.setbacks import Setback, is_aborted, is_full_context
from shardgym.shards.gateway.traces import MOST_TEXT_CHARACTERS, Trace, refusal_failure
from shardgym.shards.gateway.upstream import Upstream, Url

if TYPE_CHECKING:
    from shardgym.shards.gateway.gateway import Gateway

# Longer than any client keeps an idle connection, so that we never close one that is being used again.
_IDLE_SECONDS = 3630.0
# Enough of a stream's last piece to find a word that was cut in two.
_OVERLAP_BYTES = 64


class Server:
    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._clients: dict[Upstream, Client] = {}
        self._conversations = Conversations()
        self._http = web.Server(
            self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=_IDLE_SECONDS
        )
        self._listening: asyncio.Server | None = None

    async def listen(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._listening = await loop.create_server(self._http, sock=listener, backlog=socket.SOMAXCONN)

    async def close(self) -> None:
        if self._listening is not None:
            self._listening.close()
        for connection in self._http.connections:
            connection.force_close()
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def _client(self, upstream: Upstream) -> Client:
        if upstream not in self._clients:
            client = self._clients[upstream] = Client(upstream)
            self._gateway.tasks.spawn(_watch_for_silence(client))
        return self._clients[upstream]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        gateway = self._gateway
        root, name, path = [*request.raw_path[1:].split("/", 2), "", ""][:3]
        is_ours = hmac.compare_digest(root.encode(errors="replace"), gateway.secret.encode())
        if not is_ours or (upstream := gateway.upstreams.get(unquote(name))) is None:
            return _error(404, "The model gateway has no such model.")
        number, last_begun = request.headers.get(ROW_HEADER, ""), gateway.rows.last_begun()
        judging, number = number.endswith(JUDGING), number.removesuffix(JUDGING)
        call = Call(request.method, f"/{path}", request.headers, await request.content.read())
        row = int(number) if number.isdecimal() else 0
        trace = gateway.trace(row)
        keys = keys_of(call.body) if trace is None and len(upstream.urls) > 1 else ()
        name = upstream.model.name
        home = self._conversations.home(keys) if trace is None else trace.homes.get(name)
        clock = asyncio.get_running_loop().time
        exchange = Exchange(self._client(upstream), call, home, began := clock(), judging)
        outage = functools.partial(_outage_of, exchange)
        upstream.requests += 1
        if trace is None:
            gateway.unnamed[exchange] = (upstream, last_begun, began, outage)
        else:
            trace.waits[exchange] = outage
            exchange.place = trace.requests = trace.requests + 1
        try:
            try:
                answer = await exchange.run()
            except asyncio.CancelledError:
                self._note_abandoned(exchange, trace, judging, began, last_begun)
                raise
            except ValueError as error:  # A URL or a header that HTTP does not allow.
                answer = Setback("unreachable", exchange.url.address if exchange.url else "", str(error))
            if isinstance(answer, Setback):
                upstream.count(True, clock() - began)
                failure = _given_up(exchange, answer)
                if trace is not None:
                    trace.given_up = failure
                    gateway.rows.fail([row], failure)
                elif upstream.answered_at < began:  # Else it is this one request, and no outage.
                    gateway.fail_unaccounted(upstream, last_begun, failure)
                return _refuse(
                    upstream, answer.status or 503, answer.cause if answer.status else failure.message
                )
            self._conversations.settle(keys, exchange.url)
            response, failed = await self._reply(request, exchange, answer, trace, judging)
            upstream.count(failed, clock() - began)
            return response
        finally:
            if trace is None:
                del gateway.unnamed[exchange]
            else:
                del trace.waits[exchange]
                trace.model_seconds += clock() - began

    def _note_abandoned(
        self, exchange: Exchange, trace: Trace | None, judging: bool, began: float, last_begun: int
    ) -> None:
        """The client has a time limit of its own, and may go on to score what it did not get."""
        gateway, upstream = self._gateway, exchange.client.upstream
        cause = _pause_of(upstream) or _outage_of(exchange)
        if trace is not None:
            trace.abandoned = asyncio.get_running_loop().time(), exchange.describe()
            if cause is not None:
                trace.note(upstream.model.name, exchange.call.body, judging, cause)
        elif not gateway.rows.are_being_dropped():
            upstream.count(True, asyncio.get_running_loop().time() - began)
            if cause is not None and (upstream.paused or upstream.answered_at < began):
                gateway.fail_unaccounted(upstream, last_begun, cause)

    async def _reply(
        self, request: web.BaseRequest, exchange: Exchange, answer: Answer, trace: Trace | None, judging: bool
    ) -> tuple[web.StreamResponse, bool]:
        """The response, and whether the request has failed."""
        upstream, call = exchange.client.upstream, exchange.call
        name, refusal = upstream.model.name, None
        response: web.StreamResponse
        if answer.rest is not None:
            response, refusal = await _stream(request, exchange, answer, answer.rest)
        else:
            response = web.Response(status=answer.status, headers=answer.headers, body=answer.body)
        if answer.status >= 400:
            full = is_full_context(answer.status, answer.body)
            later_turn = len(keys_of(call.body)) > 1 if trace is None else name in trace.homes
            if full and later_turn and upstream.model.is_policy and not judging:  # A long episode's end.
                return response, False
            text = answer.body.decode(errors="replace")
            refusal = refusal_failure(name, answer.status, text)
            # An agent may know what to do about a full context. If not, the trace fails its row.
            if upstream.model.is_gyms and not (full and trace is not None):
                response = _refuse(upstream, answer.status, text)
        if trace is not None and call.method == "POST" and not call.path.endswith("/tokenize"):
            trace.note(name, call.body, judging, refusal)
            if refusal is None and exchange.url is not None:
                trace.homes[name] = exchange.url
        return response, refusal is not None


async def _stream(
    request: web.BaseRequest, exchange: Exchange, answer: Answer, rest: aiohttp.ClientResponse
) -> tuple[web.StreamResponse, Failure | None]:
    """A stream that has begun cannot be repeated. If it fails we cut it, so that it never looks whole."""
    response = web.StreamResponse(status=answer.status, headers=answer.headers)
    piece, overlap = answer.body, b""
    try:
        await response.prepare(request)
        while piece and not is_aborted(exchange.call.path, overlap + piece):
            await response.write(piece)
            overlap = (overlap + piece)[-_OVERLAP_BYTES:]
            piece = await rest.content.readany()
        if not piece:
            return response, None
        cause = "aborted the request"
    except (aiohttp.ClientError, OSError):
        cause = "broke off"
    finally:
        rest.release()
    if request.transport is not None:
        request.transport.close()
    name = exchange.client.upstream.model.name
    return response, Failure("crashed", f"{name} {cause} in the middle of a stream.", "EndpointDown")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def _refuse(upstream: Upstream, status: int, text: str) -> web.Response:
    if upstream.model.is_gyms:
        return web.Response(status=424, text=refusal_text(upstream.model.name, status, text))
    return web.Response(status=status, text=text)


def _failure(upstream: Upstream, setback: Setback, ending: str) -> Failure:
    brief = replace(setback, cause=setback.cause[:MOST_TEXT_CHARACTERS])
    return Failure(
        "crashed", f"{brief.describe(upstream.model.name)}{ending}", "EndpointDown", None, setback.status
    )


def _outage_of(exchange: Exchange) -> Failure | None:
    setback = exchange.held_up_by
    ending = ", and the row's time ran out. Check that server."
    return None if setback is None else _failure(exchange.client.upstream, setback, ending)


def _pause_of(upstream: Upstream) -> Failure | None:
    message = f"A request to {upstream.model.name} was given up while the policy was paused. Raise its client's limit."
    return Failure("crashed", message, "EndpointDown") if upstream.paused else None


def _given_up(exchange: Exchange, setback: Setback) -> Failure:
    upstream = exchange.client.upstream
    ending = (
        f", and did not recover within endpoint_timeout ({upstream.endpoint_timeout:g} s). Check that server."
    )
    return _failure(upstream, setback, ending)


async def _watch_for_silence(client: Client) -> None:
    """A frozen server takes requests and answers none. A slow one may look the same, so this only moves them."""
    upstream, clock = client.upstream, asyncio.get_running_loop().time
    half = upstream.endpoint_timeout / 2

    async def ask(url: Url) -> None:
        asked_at = clock()
        url.silent = not await client.is_awake(url, half) and url.heard_at <= asked_at
        if not url.silent:
            url.heard_at = clock()
        elif any(other.is_well for other in upstream.urls):
            url.call_off(all_of_them=False)

    while True:
        await asyncio.sleep(half / 4)
        if len(upstream.urls) > 1 and not upstream.paused:
            quiet = (
                url for url in upstream.urls if url.silent or (url.attempts and clock() - url.heard_at > half)
            )
            await asyncio.gather(*map(ask, quiet))
