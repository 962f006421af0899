"""The worker's requests to its replica's Gym servers. None is ever sent twice."""

import asyncio
import json
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.backends.models import ROW_HEADER
from shardgym.backends.nemo_gym import protocol
from shardgym.outcome import Failure
from shardgym.row_values import jsonable

try:
    from orjson import loads
except ImportError:  # It comes with NeMo Gym, which may be in another venv.
    from json import loads  # type: ignore[assignment]

# A broken request may be the first sign of a dead server. This long, we wait to be able to name it.
_DEATH_NOTICE_SECONDS = 2.0


class Client:
    def __init__(self) -> None:
        import aiohttp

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
        headers = {"Content-Type": "application/json", ROW_HEADER: str(number)}
        if cookies:
            headers["Cookie"] = "; ".join(cookies.values())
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
        if response.status >= 300:
            if response.status >= 500:
                await asyncio.sleep(_DEATH_NOTICE_SECONDS / 10)
            raise RowFailedError(protocol.http_failure(server, response.status, answer))
        if cookies is not None and not (answer and response.content_type.endswith("json")):
            return answer.decode(errors="replace")  # A tool may answer in plain text.
        return loads(answer)
