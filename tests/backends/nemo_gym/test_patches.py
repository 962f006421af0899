"""What each patch relies on. If one of these fails, NeMo Gym has changed: mend `patches.py`.

Each runs in a process of its own, as importing Gym changes the one that does it.
"""

from pathlib import Path

import pytest

from shardgym.backends.nemo_gym import patches
from tests.gym_support import POLICY_PATH, server_path
from tests.support import python

pytestmark = pytest.mark.nemo


def holds(script, *arguments, cwd, env=None):
    done = python(
        "-c", f"from shardgym.backends.nemo_gym import patches\n{script}", *arguments, cwd=cwd, env=env
    )
    assert done.returncode == 0, f"NeMo Gym no longer works as patches.py expects:\n{done.stderr}"


def test_lenient_parser(tmp_path):
    script = """
import sys
from nemo_gym import global_config
from nemo_gym.config_types import ServerRefNotFoundError
from omegaconf import OmegaConf

def parse(parser):
    options = global_config.GlobalConfigDictParserConfig(
        initial_global_config_dict=OmegaConf.create({"config_paths": sys.argv[1:]}),
        skip_load_from_cli=True, skip_load_from_dotenv=True, offline=True,
    )
    return parser.parse(options)

agent = parse(patches.lenient_parser()).mcqa_simple_agent.responses_api_agents.simple_agent
assert agent.model_server.name == "policy_model", "the dangling reference is not kept"
assert agent.host, "defaults are no longer filled in beside the check of references"
try:
    parse(global_config.GlobalConfigDictParser())
except ServerRefNotFoundError:
    pass
else:
    raise AssertionError("Gym lets a dangling reference pass, or the patch was not undone")
"""
    holds(script, server_path("mcqa"), cwd=tmp_path)


def test_cache_reads(tmp_path):
    script = """
import importlib.metadata, sys
patches.cache_reads()
from nemo_gym.global_config import GlobalConfigDictParser
from omegaconf import OmegaConf
from shardgym.backends.nemo_gym import resolving

(_, first), (_, second) = (GlobalConfigDictParser().load_extra_config_paths(sys.argv[1:]) for _ in range(2))
assert first[-1] is second[-1], "Gym no longer hands on what OmegaConf.load gives"
before = OmegaConf.to_container(first[-1])
policy = {"policy_base_url": "http://127.0.0.1:1/v1", "policy_api_key": "key", "policy_model_name": "m"}
resolving.take_inventory({"config_paths": sys.argv[1:], **policy})
assert OmegaConf.to_container(first[-1]) == before, "Gym changes a file that it has loaded, so none can be shared"
assert importlib.metadata.version.cache_info().hits, "Gym no longer asks for a version more than once"
"""
    holds(script, POLICY_PATH, server_path("mcqa"), cwd=tmp_path)


def test_defer_imports(tmp_path):
    """The warm parent lacks the libraries, and a server that needs them gets the same answers as without us."""
    script = """
import importlib, sys
from shardgym.backends.nemo_gym import in_gym
in_gym.preload(True)
libraries = {"pandas", "scipy", "wandb", "anthropic"}
assert not libraries & sys.modules.keys(), "Gym now imports them in another place"

def metrics():
    rows = [{"_ng_task_index": n // 3, "_ng_rollout_index": n % 3, "reward": n * n % 5} for n in range(12)]
    return importlib.import_module("nemo_gym.reward_profile").compute_aggregate_metrics(rows).model_dump_json()

deferred = metrics()
assert "mean/reward" in deferred and {"pandas", "scipy"} <= sys.modules.keys()
del sys.modules["nemo_gym.reward_profile"]
assert deferred == metrics()

def message():
    from nemo_gym.openai_utils import NeMoGymResponse

    converter = importlib.import_module("nemo_gym.anthropic_converter").AnthropicConverter()
    asked = converter.anthropic_request_to_responses({"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]})
    call = {"type": "function_call", "call_id": "c", "name": "wave", "arguments": "{}"}
    response = NeMoGymResponse(
        id="r", created_at=0, model="m", object="response", output=[call],
        parallel_tool_calls=False, tool_choice="auto", tools=[],
    )
    return asked.model_dump(), converter.responses_to_anthropic_response(response, "m") | {"id": None}

deferred = message()
assert deferred[1]["stop_reason"] == "tool_use" and "anthropic" in sys.modules
del sys.modules["nemo_gym.anthropic_converter"]
assert deferred == message()
"""
    holds(script, cwd=tmp_path)


def test_settle_in(tmp_path):
    """A fork that has settled in a folder must look like a process that imported Gym there."""
    script = """
import os, subprocess, sys
from pathlib import Path

LOOK = "sorted((k, str(v)) for k, v in vars(nemo_gym).items() if isinstance(v, Path)), str(Path.cwd()) in sys.path"
import nemo_gym
os.chdir(sys.argv[1])
patches.settle_in(Path.cwd())
fresh = f"import sys, nemo_gym; from pathlib import Path; print(({LOOK}))"
theirs = subprocess.check_output([sys.executable, "-c", fresh], text=True).strip()
assert str(eval(LOOK)) == theirs, (eval(LOOK), theirs)
"""
    (tmp_path / "server").mkdir()
    holds(script, tmp_path / "server", cwd=tmp_path)


def test_carry_rows(tmp_path):
    """Gym's own client must pass the header on, to our URLs only, and never from an earlier request."""
    script = """
import asyncio, json, os
import fastapi, httpx
from aiohttp import web
from nemo_gym import server_utils

async def main():
    async def echo(request):
        return web.json_response(request.headers.get("x-row"))

    runner = web.ServerRunner(web.Server(echo))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    root = f"http://127.0.0.1:{runner.addresses[0][1]}"
    os.environ[patches.CARRY_VARIABLE] = json.dumps(["x-row", ";judging", [f"{root}/ours/"]])
    patches.carry_rows()
    app = fastapi.FastAPI()

    @app.get("/")
    async def ask():
        return [await (await server_utils.request("GET", f"{root}/{to}/")).json() for to in ("ours", "other")]

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server")
    seen = [(await client.get("/", headers=headers)).json() for headers in ({"x-row": "7"}, {})]
    assert seen == [["7;judging", None], [";judging", None]], seen
    await server_utils.get_global_aiohttp_client().close()

os.environ["NEMO_GYM_CONFIG_DICT"] = "{}"
asyncio.run(main())
"""
    holds(script, cwd=tmp_path)


def test_add_session_routes(tmp_path):
    """As a server that is launched as Gym does gets them, and on the wheel's own classes."""
    script = """
import importlib
from unittest.mock import Mock
from fastapi.testclient import TestClient
from nemo_gym.server_utils import ServerClient

def serve(folder, name):
    kind = getattr(importlib.import_module(f"resources_servers.{folder}.app"), name)
    config = kind.model_fields["config"].annotation(host="", port=0, entrypoint="", name=folder)
    server = kind(config=config, server_client=Mock(ServerClient))
    client = TestClient(server.setup_webserver())
    return server, client, client.post(patches.OFFER_PATH).json()

*_, offer = serve("mcqa", "MCQAResourcesServer")
assert (offer["mode"], offer["reads"], offer["closes"]) == ("stateless", False, False), offer
*_, offer = serve("example_session_state_mgmt", "StatefulCounterResourcesServer")
assert (offer["reads"], offer["freed"]) == (True, False) and "/increment_counter" in offer["paths"], offer
server, client, offer = serve("example_multi_turn_gymnasium", "ExampleMultiTurnEnv")
assert offer["is_gymnasium"], offer
client.post("/reset", json={"responses_create_params": {"input": []}})
assert server.session_turns and client.post(patches.RELEASE_PATH).is_success and not server.session_turns
"""
    site = Path(patches.__file__).with_name("stock_site")
    holds(script, cwd=tmp_path, env={"PYTHONPATH": str(site), patches.RESOURCES_VARIABLE: "1"})
