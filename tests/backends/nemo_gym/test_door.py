"""Who gets through to a Gym server. `tests/hosts/test_door.py` has the callers on other hosts."""

import asyncio
import os
import socket

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import shardgym as sg
from shardgym.backends.nemo_gym import door
from shardgym.redaction import redact
from tests.gym_support import gym_config, gym_shard

pytestmark = pytest.mark.nemo

KEY = "0123456789abcdef"
STRANGER = ("192.0.2.7", 40000)  # Only a label: nothing is sent.


def ask(path, keys=(KEY,), client=STRANGER, **headers):
    served = []

    async def echo(request):
        served.append(request.url.path)
        return PlainTextResponse(request.scope["raw_path"])

    async def main():
        app = door.Door(Starlette(routes=[Route("/v1/chat/", echo)]), keys)
        transport = httpx.ASGITransport(app, client=client)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:5000") as caller:
            return await caller.get(path, headers=headers, follow_redirects=True)

    response = asyncio.run(main())
    assert bool(served) == (response.status_code == 200)
    return response


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/v1/chat/", {}),
        ("/v1/chat/", {"Authorization": "Bearer dummy"}),
        ("/v1/chat/", {"Authorization": "Bearer "}),
        ("/v1/chat/", {"X-Forwarded-For": "127.0.0.1"}),
        ("/shardgym-key-/v1/chat/", {}),
        (f"/shardgym-key-{KEY[:-1]}/v1/chat/", {}),
        (f"/shardgym-key-{KEY}0/v1/chat/", {}),
        ("/shardgym-key-é/v1/chat/", {}),
    ],
)
def test_a_caller_with_no_key_or_a_wrong_one_is_refused_and_told_why(path, headers):
    response = ask(path, **headers)
    assert response.status_code == 401 and "server_key" in response.json()["error"]["message"]


def test_the_key_opens_in_the_path_or_as_an_api_key_and_survives_a_redirect():
    assert ask(f"/shardgym-key-{KEY}/v1/chat/").text == "/v1/chat/"
    assert ask(f"/shardgym-key-{KEY}/v1/chat").text == "/v1/chat/"
    assert ask("/v1/chat/", Authorization=f"Bearer {KEY}").text == "/v1/chat/"
    assert ask("/v1/chat/", **{"x-api-key": KEY}).text == "/v1/chat/"
    assert ask("/shardgym-key-/v1/chat/", keys=()).status_code == 401


def test_of_keys_that_follow_each_other_the_first_counts():
    assert ask(f"/shardgym-key-{KEY}/shardgym-key-other/v1/chat").text == "/v1/chat/"
    assert ask(f"/shardgym-key-other/shardgym-key-{KEY}/v1/chat/").status_code == 401


def test_the_kernel_names_the_user_of_an_open_connection_only():
    with socket.create_server(("127.0.0.1", 0)) as server:
        there = server.getsockname()
        with socket.create_connection(there) as client:
            here = client.getsockname()
            assert door.user_of(here, there) == os.geteuid()
            assert door.user_of(("::ffff:127.0.0.1", here[1]), ("::ffff:127.0.0.1", there[1])) == os.geteuid()
        assert door.user_of(here, there) is None
        # A caller elsewhere whose port happens to be one on which we listen.
        assert door.user_of(there, ("127.0.0.1", 1)) is None


def test_where_the_kernel_does_not_tell_only_this_host_is_served(monkeypatch, caplog):
    monkeypatch.setattr(door, "knows_users", lambda: False)
    assert ask("/v1/chat/", client=("127.0.0.1", 40000)).status_code == 200
    assert ask("/v1/chat/").status_code == 401
    assert "every user of this host" in caplog.text


def test_errors_do_not_show_a_key():
    assert redact(f"at http://h:5001{door.KEY_PREFIX}{KEY}/v1") == "at http://h:5001/shardgym-key-***/v1"


@pytest.mark.usefixtures("ray_cluster")
def test_a_server_that_we_cannot_guard_may_not_be_opened(write, monkeypatch):
    script = """
import http.server, os, yaml
port = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])["own"]["resources_servers"]["own"]["port"]
http.server.HTTPServer(("127.0.0.1", port), http.server.BaseHTTPRequestHandler).serve_forever()
"""
    monkeypatch.chdir(write("resources_servers/own/app.py", script).parents[2])
    own = {"resources_servers": {"own": {"entrypoint": "app.py", "domain": "other", "host": "0.0.0.0"}}}
    with pytest.raises(sg.ShardSetupError, match=r"own would serve any host.*127\.0\.0\.1"):
        sg.build_sharded_gym_actors(gym_config(gym_shard("own", overrides={"own": own})))
