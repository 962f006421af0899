"""An OpenAI-compatible policy server that needs no model. Its tokens are the bytes of its text.

It knows the answers to the rows that it is given. A prompt can also direct it: `[[wrong]]`, `[[hang]]`,
`[[status:500]]`, `[[say:TEXT]]`, or `[[retokenize]]`, which changes the tokens of earlier turns.
"""

import asyncio
import contextlib
import importlib.metadata
import json
import re
import threading
from collections.abc import Iterable
from typing import Any, Self

from aiohttp import web

Row = dict[str, Any]
_DIRECTIVE = re.compile(r" ?\[\[(\w+)(?::(.*?))?\]\]", re.DOTALL)


def example_rows(server: str) -> list[Row]:
    """The example rows that the nemo-gym wheel ships for a resources server, routed to its agent."""
    wheel = importlib.metadata.distribution("nemo-gym")
    text = wheel.locate_file(f"resources_servers/{server}/data/example.jsonl").read_text()
    return [
        {**json.loads(line), "agent_ref": {"name": f"{server}_simple_agent"}} for line in text.splitlines()
    ]


def directed(row: Row, directive: str) -> Row:
    """A copy of a row whose prompt ends with a directive, such as `wrong`."""
    *earlier, last = row["responses_create_params"]["input"]
    messages = [*earlier, {**last, "content": f"{last['content']} [[{directive}]]"}]
    return {**row, "responses_create_params": {**row["responses_create_params"], "input": messages}}


def _prompt(messages: list[Row]) -> str:
    parts = [message["content"] for message in messages if message.get("role") in ("system", "user")]
    return "\n".join(p if isinstance(p, str) else "".join(piece["text"] for piece in p) for p in parts)


def _prompt_ids(messages: list[Row], anew: bool) -> list[int]:
    """The start of the prompt. After a turn of the policy: that turn's tokens, and the text of what followed it."""
    turns = [index for index, message in enumerate(messages) if message.get("generation_token_ids")]
    if anew or not turns:
        return list(_prompt(messages).encode()[:64])
    last, *later = messages[turns[-1] :]
    added = "".join(str(message["content"]) for message in later)
    return [*last["prompt_token_ids"], *last["generation_token_ids"], *added.encode()]


def _call(name: str, number: int, **arguments: Any) -> Row:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"{name}-{number}", "type": "function", "function": function}


class ScriptedPolicy:
    """Serves on a port of `host`, from a thread, for as long as its `with` block.

    An answer takes `seconds`, and `hanging` requests wait for theirs. While `status` is set, each gets that instead.
    """

    def __init__(
        self, rows: Iterable[Row] = (), port: int = 0, seconds: float = 0, host: str = "127.0.0.1"
    ) -> None:
        self.requests = self.hanging = 0
        self.seconds = seconds
        self.status: int | None = None
        self.url = ""
        self.host, self.port = host, port
        self._aborted = asyncio.Event()
        self._known = {_prompt(row["responses_create_params"]["input"]): row for row in rows}

    def abort(self) -> None:
        """End the requests that are under way, as vLLM's `/pause` does."""
        aborted, self._aborted = self._aborted, asyncio.Event()
        self._loop.call_soon_threadsafe(aborted.set)

    async def _is_aborted_within(self, seconds: float | None) -> bool:
        aborted = self._aborted
        self.hanging += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(aborted.wait(), seconds)
            return aborted.is_set()
        finally:
            self.hanging -= 1

    def reply(self, row: Row, messages: list[Row], directives: dict[str, str]) -> Row:
        """The assistant's next message."""
        wrong = "wrong" in directives
        if "say" in directives:
            return {"content": directives["say"]}
        if "expected_synonyms" not in row:
            right = row.get("expected_answer", "A")
            return {"content": f"\\boxed{{{('B' if right == 'A' else 'A') if wrong else right}}}"}
        outputs = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
        if not outputs:
            words = enumerate(row["expected_synonyms"])
            return {"tool_calls": [_call("get_synonym_value", n, synonym=word) for n, word in words]}
        if "synonym_value" in outputs[-1]:
            values = [output["synonym_value"] + wrong for output in outputs]
            return {"tool_calls": [_call("extract_synonym_values", 0, synonym_values=values)]}
        return {"content": "Done."}

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        prompt = _prompt(body["messages"])
        directives = dict(_DIRECTIVE.findall(prompt))
        self.requests += 1
        if status := self.status or directives.get("status"):
            return web.json_response({"error": "scripted failure"}, status=int(status))
        answer = {"id": "scripted", "object": "chat.completion", "created": 0, "model": body["model"]}
        seconds = None if "hang" in directives else self.seconds
        if seconds != 0 and await self._is_aborted_within(seconds):
            cut = {"index": 0, "message": {"role": "assistant", "content": "The"}, "finish_reason": "abort"}
            return web.json_response({**answer, "choices": [cut]})
        row = self._known.get(_DIRECTIVE.sub("", prompt), {})
        message = {"role": "assistant", "content": None, **self.reply(row, body["messages"], directives)}
        if body.get("logprobs"):
            tokens = list((message["content"] or json.dumps(message["tool_calls"])).encode())
            message["prompt_token_ids"] = _prompt_ids(body["messages"], "retokenize" in directives)
            message["generation_token_ids"] = tokens
            message["generation_log_probs"] = [-0.5] * len(tokens)
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return web.json_response({**answer, "choices": [choice]})

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "scripted", "object": "model"}]})

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)]

    async def _open(self) -> None:
        app = web.Application(client_max_size=2**26)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{self.host}:{self.port}/v1"

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._open())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(10)
        self._loop.close()
