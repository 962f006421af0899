"""In each Gym server: which row a request is for, by its id, and which requests the server has made for that row.

A server loads this file by its path, so it imports nothing of ours.
"""

import contextvars
import json
import re
import sys
import time
from typing import Any
from urllib.parse import quote

_ID = re.compile(rb"[0-9a-f]{16}")


class Tracer:
    """The id comes in `header`, and goes on to URLs with one of the `beginnings`. `waits_path` is ours to answer."""

    def __init__(self, header: str, beginnings: tuple[str, ...], waits_path: str) -> None:
        self._header = header
        self._beginnings = beginnings
        self._waits_path = waits_path
        self._id: contextvars.ContextVar[str] = contextvars.ContextVar("row_id", default="")
        self._waits: dict[object, tuple[str, str, float]] = {}  # Each one's id, URL and start, oldest first.

    def current_id(self) -> str:
        return self._id.get()

    def install(self) -> None:
        import aiohttp
        import fastapi

        serve, request = fastapi.FastAPI.__call__, aiohttp.ClientSession.request

        async def serve_traced(app: Any, scope: Any, receive: Any, send: Any) -> None:
            given = dict(scope.get("headers", ())).get(self._header.encode(), b"")
            # Also when there is none: a connection's next request may inherit the context of its last.
            self._id.set(row_id := given.decode() if _ID.fullmatch(given) else "")
            if not row_id or scope["type"] != "http":
                await serve(app, scope, receive, send)
            elif scope["path"] == self._waits_path:
                await self._tell_waits(row_id, send)
            else:
                await _note_failure(lambda watched: serve(app, scope, receive, watched), scope, send)

        def request_traced(session: Any, method: str, url: Any, **options: Any) -> Any:
            if not (row_id := self._id.get()) or not str(url).startswith(self._beginnings):
                return request(session, method, url, **options)
            options["headers"] = {**dict(options.get("headers") or ()), self._header: row_id}
            sending = request(session, method, url, **options)
            # Of the same type, as callers both await it and enter it.
            return type(sending)(self._await(sending, row_id, str(url)))

        fastapi.FastAPI.__call__ = serve_traced  # type: ignore[assignment,method-assign]
        aiohttp.ClientSession.request = request_traced  # type: ignore[assignment,method-assign]

    async def _await(self, sending: Any, row_id: str, url: str) -> Any:
        self._waits[token := object()] = row_id, url, time.monotonic()
        try:
            return await sending
        finally:
            del self._waits[token]

    async def _tell_waits(self, row_id: str, send: Any) -> None:
        now = time.monotonic()
        waits = [(url, now - began) for whose, url, began in list(self._waits.values()) if whose == row_id]
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(waits).encode()})


async def _note_failure(serve: Any, scope: Any, send: Any) -> None:
    """Print a line for a request that is refused, fails or is given up. Gym is silent about most of those."""
    status, began = 0, time.monotonic()

    async def watch(message: Any) -> None:
        nonlocal status
        status = message.get("status", status)
        await send(message)

    try:
        await serve(watch)
    finally:
        if not 0 < status < 400:
            ending = f"was answered with {status}" if status else "ended with no answer"
            sys.stderr.write(
                f"{scope['method']} {quote(scope['path'])} {ending} after {time.monotonic() - began:.3g} s\n"
            )
