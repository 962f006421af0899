"""What a row's requests to several models make of its outcome."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest

from shardgym.backends.models import ROW_HEADER, Model, model_url
from shardgym.runtime.tasks import Tasks
from shardgym.shards.gateway.gateway import Gateway
from shardgym.shards.messages import PolicyState
from tests.shards.gateway.models import ModelServer, scripted

ANSWER = (200, {}, "fine")
FULL = (400, {}, "This model's maximum context length is 512 tokens.")


async def failure_after(url, turns):
    tasks = Tasks(pytest.fail)
    gateway = Gateway(tasks, 3, PolicyState())
    gateway.rows = SimpleNamespace(is_running=lambda number: True, last_begun=lambda: 1)
    gateway.open()
    gateway.add([Model("policy", (url,), is_policy=True), Model("user", (url,))])
    async with aiohttp.ClientSession(headers={ROW_HEADER: "1"}) as session:
        for turn, (model, answer) in enumerate(turns):
            body = scripted(str(turn), answer)["body"]
            async with session.post(f"{model_url(gateway.url, model)}/script", json=body) as response:
                assert response.status == answer[0]
    await gateway.close()
    await tasks.stop()
    return gateway.review(1, "route", None, 1)[0]


@pytest.mark.parametrize(
    ("first", "full", "status"), [("policy", "policy", None), ("user", "policy", 400), ("user", "user", 400)]
)
def test_a_full_context_is_a_result_only_once_the_policy_has_had_a_turn(first, full, status):
    with ModelServer() as server:
        failure = asyncio.run(failure_after(server.url, [(first, ANSWER), (full, FULL)]))
    assert (failure and failure.http_status) == status
