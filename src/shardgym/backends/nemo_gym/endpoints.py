"""Watching the policy and judge URLs behind Gym's model servers, which retry a dead one for ever."""

import asyncio
import errno
import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from shardgym.backends.base import MODEL
from shardgym.backends.nemo_gym.inventory import Inventory

_CONNECT_TIMEOUT_SECONDS = 5.0


class Endpoints:
    def __init__(self, inventory: Inventory) -> None:
        self._urls = {
            s.name: s.endpoints for s in inventory.servers.values() if s.type == MODEL and s.endpoints
        }
        self._down_since: dict[str, float] = {}
        self._errors: dict[str, Exception] = {}

    @property
    def dropping(self) -> bool:
        """Whether a URL takes connections only to drop them, as a proxy with no backend does."""
        return any(isinstance(self._errors[url], ConnectionResetError) for url in self._down_since)

    async def probe(self, session: Any = None) -> None:
        """Connect once to each URL, and with an aiohttp session also send a request, which has no key.

        A busy server passes, and so does any answer.
        """
        urls = {url for urls in self._urls.values() for url in urls}
        await asyncio.gather(*(self._probe(url, session) for url in urls))

    async def _probe(self, url: str, session: Any) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                transport, _ = await loop.create_connection(asyncio.Protocol, parts.hostname or "", port)
            transport.close()
            if session is not None and await _drops_requests(session, url):
                raise ConnectionResetError
            self._down_since.pop(url, None)
        except ValueError:  # No URL that we can judge; Gym reports it with the first row.
            pass
        except OSError as error:
            self._down_since.setdefault(url, began)
            self._errors[url] = error

    def forget(self) -> None:
        self._down_since.clear()

    def dead_models(self, for_seconds: float) -> set[str]:
        """The model servers all of whose URLs have been down for this long."""
        now = asyncio.get_running_loop().time()
        down = {url for url, since in self._down_since.items() if now - since >= for_seconds}
        return {name for name, urls in self._urls.items() if down.issuperset(urls)}

    def worth_waiting(self) -> bool:
        """Whether a URL is down that may come up. As in Gym, an unknown host name is not waited for."""
        return any(not isinstance(self._errors[url], socket.gaierror) for url in self._down_since)

    def describe(self, models: Iterable[str] | None = None) -> str:
        """The URLs that are down, with their model servers; empty if none is."""
        return "; ".join(
            f"{name} cannot reach {url} ({type(self._errors[url]).__name__})"
            for name in sorted(self._urls if models is None else models)
            for url in self._urls[name]
            if url in self._down_since
        )


async def _drops_requests(session: Any, url: str) -> bool:
    import aiohttp

    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            (await session.get(f"{url.rstrip('/')}/models", allow_redirects=False)).close()
    except (aiohttp.ClientError, OSError) as error:
        reset = isinstance(error, ConnectionResetError) or getattr(error, "errno", None) == errno.ECONNRESET
        return reset or isinstance(error, aiohttp.ServerDisconnectedError)
    return False
