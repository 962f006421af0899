"""A model server that each request directs, and an environment that asks it through the gateway."""

import asyncio
import os
from collections import Counter

import aiohttp
from aiohttp import web

from examples.nemo_gym.scripted_policy import ScriptedPolicy


def chat(*texts, **keys):
    """A row that asks the policy, with the user and the assistant taking turns."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"body": {"model": "m", "messages": messages}, **keys}


def scripted(name, *answers, **keys):
    """A row whose request gets these answers in turn, each `(status, headers, text)`. The last one stays."""
    return {"path": "/script", "body": {"name": name, "answers": answers}, **keys}


class ModelServer(ScriptedPolicy):
    def __init__(self, **options):
        super().__init__(**options)
        self.tries = Counter()
        self.times = []
        self.streams = 0

    def routes(self):
        return [
            *super().routes(),
            web.post("/v1/script", self._script),
            web.get("/v1/status/{id}", self._status),
            web.post("/v1/stream", self._stream),
            web.route("*", "/{path:.*}", self._echo),
        ]

    async def _script(self, request):
        body = await request.json()
        self.times.append(self._loop.time())
        self.tries[body["name"]] += 1
        status, headers, text = body["answers"][min(self.tries[body["name"]], len(body["answers"])) - 1]
        return web.Response(status=status, headers=headers, text=text)

    async def _status(self, request):
        self.tries[name := request.match_info["id"]] += 1
        return web.Response(status=202 if self.tries[name] < 3 else 200, text=f"the result of {name}")

    async def _stream(self, request):
        """One piece at once. The rest comes, with the ending that was asked for, after `abort()`."""
        ending = (await request.json())["ending"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.streams += 1
        await response.write(b"data: first\n\n")
        await self._is_aborted_within(None)
        if ending == "break":
            request.transport.abort()
        else:
            await response.write(f'data: {{"finish_reason": "{ending}"}}\n\n'.encode())
        return response

    async def _echo(self, request):
        seen = {"method": request.method, "path": request.path_qs, "bytes": len(await request.read())}
        return web.json_response({**seen, "key": request.headers.get("Authorization")})


class ModelEnv:
    """Its result is the answer. It raises for a bad status, unless the row says to swallow that."""

    def __init__(self):
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def run(self, row):
        await asyncio.sleep(row.get("sleep", 0))
        base = os.environ[f"SHARDGYM_{row.get('model', 'policy').upper()}_URL"]
        url = row["url"].format(base=base, root=base.removesuffix("/v1")) if "url" in row else None
        url = url or base + row.get("path", "/chat/completions")
        try:
            async with asyncio.timeout(row.get("patience")):
                return await self._ask(url, row)
        except TimeoutError:
            if row.get("swallow"):
                return {"reward": 0.0}
            raise

    async def _ask(self, url, row):
        async with self.session.request(row.get("method", "POST"), url, json=row.get("body")) as response:
            if row.get("first piece"):
                return {"text": (await response.content.readany()).decode()}
            text = await response.text()
        if not row.get("swallow"):
            response.raise_for_status()
        return {"reward": 1.0, "status": response.status, "text": text}

    async def close(self):
        await self.session.close()
