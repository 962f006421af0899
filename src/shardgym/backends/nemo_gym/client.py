"""The worker's requests to its replica's Gym servers. None is ever sent twice."""

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from shardgym.backends.base import RowFailedError
from shardgym.backends.models import ID_HEADER, ROW_HEADER
from shardgym.backends.nemo_gym import protocol
from shardgym.backends.nemo_gym.door import KEY_PREFIX
from shardgym.backends.nemo_gym.patches import WAITS_PATH
from shardgym.backends.row_tags import TAG, RowTag
from shardgym.outcome import Failure
from shardgym.row_values import jsonable

try:
    from orjson import loads
except ImportError:  # It comes with NeMo Gym, which may be in another venv.
    from json import loads  # type: ignore[assignment]

# A broken request may be the first sign of a dead server. This long, we wait to be able to name it.
_DEATH_NOTICE_SECONDS = 2.0
_KEY_IN_PATH = re.compile(rf"{KEY_PREFIX}[\w-]+")


@dataclass(eq=False)
class _Request:
    """One that a row waits for, as its timeout tells of it."""

    client: "Client"
    server: str
    url: str
    row_id: str
    began: float

    def describe(self) -> str:
        seconds = asyncio.get_running_loop().time() - self.began
        return f"It had waited {seconds:.1f} s for the environment, at {self._step(self.url, self.server)}."

    async def inquire(self) -> str:
        """An agent knows which of its own requests it waits for."""
        root = urlsplit(self.url)._replace(path=WAITS_PATH).geturl()
        async with self.client.session.post(root, headers={ID_HEADER: self.row_id}) as response:
            waits = await response.json() if response.ok else None
        if not waits:
            return self.describe()
        url, seconds = waits[0]
        inner, outer = self._step(url, "a server"), self._step(self.url, self.server)
        return f"It had waited {seconds:.1f} s for the environment, at {inner}, within {outer}."

    def _step(self, url: str, otherwise: str) -> str:
        parts = urlsplit(url)
        names = (name for name, root in self.client.urls.items() if urlsplit(root).port == parts.port)
        return f"{_KEY_IN_PATH.sub('', parts.path)} of {next(names, otherwise)}"


class Client:
    """`urls` are the servers', by name."""

    def __init__(self, urls: Mapping[str, str] = {}) -> None:
        import aiohttp

        self.urls = urls
        self._errors = aiohttp.ClientError
        # A shared cookie jar would give all episodes one session on the resources server.
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def post(
        self, server: str, url: str, body: Any, number: int, cookies: dict[str, str] | None = None
    ) -> Any:
        """The answer to a request for the row of this number. It updates `cookies`. Raises `RowFailedError`.

        Cancelling this closes the connection, and each Gym server passes that on, up to the policy.
        """
        data = json.dumps(body, default=jsonable).encode()
        tag = TAG.get() or RowTag()
        headers = {"Content-Type": "application/json", ROW_HEADER: str(number), ID_HEADER: tag.id}
        if cookies:
            headers["Cookie"] = "; ".join(cookies.values())
        request = _Request(self, server, url, tag.id, asyncio.get_running_loop().time())
        tag.waits += (request,)
        try:
            async with self.session.post(url, data=data, headers=headers, allow_redirects=False) as response:
                if cookies is not None:
                    pairs = (line.partition(";")[0] for line in response.headers.getall("Set-Cookie", ()))
                    cookies.update({pair.partition("=")[0]: pair for pair in pairs})
                answer = await response.read()
        except self._errors as error:
            await asyncio.sleep(_DEATH_NOTICE_SECONDS)
            message = f"The connection to server {server} broke: {error}"
            raise RowFailedError(Failure("crashed", message, type(error).__name__)) from None
        finally:
            tag.waits = tuple(each for each in tag.waits if each is not request)
        if response.status >= 300:
            if response.status >= 500:
                await asyncio.sleep(_DEATH_NOTICE_SECONDS / 10)
            raise RowFailedError(protocol.http_failure(server, response.status, answer))
        if cookies is not None and not (answer and response.content_type.endswith("json")):
            return answer.decode(errors="replace")  # A tool may answer in plain text.
        return loads(answer)
