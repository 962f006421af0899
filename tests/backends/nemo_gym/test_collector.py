"""What Gym's rollout collector does to a row, on real NeMo Gym."""

import json
import pickle
from collections import Counter

import pytest
from aiohttp import web

import shardgym as sg
from tests.checks.configs import agent, ref, resources
from tests.envs import by_index, kinds
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard, model_server
from tests.support import python

pytestmark = pytest.mark.nemo

SESSIONS = (
    "resources_servers/example_single_tool_call/configs/example_single_tool_call_single_agent_turn.yaml"
)


class Policy(ScriptedPolicy):
    """It answers a GenRM's question too, with each response's text as its score."""

    temperatures = frozenset()
    next_answer = "Done."

    async def _complete(self, request):
        body = await request.json()
        self.temperatures |= {body.get("temperature")}
        if "response_1" in (pair := body.get("metadata") or {}):
            if "99" in (pair["response_1"], pair["response_2"]):
                return web.json_response({"message": "Over the maximum context length."}, status=400)
            scores = {"score_1": int(pair["response_1"]), "score_2": int(pair["response_2"]), "ranking": 3}
            choice = {"index": 0, "finish_reason": "stop"}
            choice["message"] = {"role": "assistant", "content": json.dumps(scores)}
            answer = {"id": "1", "object": "chat.completion", "created": 0, "model": "j", "choices": [choice]}
            return web.json_response(answer)
        if "max_tokens" in body:  # Rows of one group must have one prompt, so this says what to answer.
            self.next_answer = body["max_tokens"]
        return await super()._complete(request)

    def reply(self, row, messages, directives):
        return super().reply(row, messages, directives if row else {"say": str(self.next_answer)})


def genrm(url):
    settings = {
        "entrypoint": "app.py",
        "domain": "rlhf",
        "genrm_model_server": ref("judge"),
        "genrm_responses_create_params": {"input": []},
        "num_rollouts_per_prompt": 4,
    }
    return {
        "judge": model_server(base_url=url),
        "genrm": {"resources_servers": {"genrm_compare": settings}},
        "genrm_agent": agent("genrm"),
    }


def picks(*numbers):
    """Rows with one prompt, to which the policy answers with these numbers."""
    prompt = [{"role": "user", "content": "Pick a number."}]
    return [{"responses_create_params": {"input": prompt, "max_output_tokens": n}} for n in numbers]


def test_rows_are_numbered_so_that_genrm_and_sessions_work(ray_cluster):
    with Policy() as policy:
        shard = gym_shard("all", overrides=genrm(policy.url))
        shard["config_paths"].append(SESSIONS)
        with sg.build_sharded_gym_actors(gym_config(shard), base_urls=[policy.url], model_name="m") as gym:
            options = {"route": "genrm_agent", "group_size": 4, "timeout": 60}
            rows = picks(1, 2, 3, 4, 5, 3, 2, 1)
            with pickle.loads(pickle.dumps(gym)) as copy:
                results = [
                    out.value
                    for holder in (gym, copy, gym)
                    for out in by_index(holder.run_rollouts(rows, **options))
                ]
            assert [result["reward"] for result in results] == [1, 2, 3, 4, 5, 3, 2, 1] * 3
            assert [result["_ng_rollout_index"] for result in results] == [0, 1, 2, 3] * 6
            assert list(Counter(result["_ng_task_index"] for result in results).values()) == [4] * 6

            own = [{**row, "_ng_task_index": 7} for row in picks(4, 3, 2, 1)]
            broken = [directed(own[0], "status:400"), *own[1:]]
            failures = [out.failure for out in by_index(gym.run_rollouts(broken, **options))]
            assert [each.http_status or each.type_name for each in failures] == [400] + [
                "IncompleteGroup"
            ] * 3
            again = [out.value for out in by_index(gym.run_rollouts(own, **options))]
            assert [(each["reward"], each["_ng_task_index"]) for each in again] == [
                (n, 7) for n in (4, 3, 2, 1)
            ]
            for outcome in gym.run_rollouts(picks(1, 2, 3, 99), **options):
                assert outcome.failure.http_status == 400 and "context length" in outcome.failure.message
            (alone,) = gym.run_rollouts(picks(1), route="genrm_agent")
            assert "Pass group_size=4" in alone.failure.message

            weather = [{**row, "agent_ref": None} for row in example_rows("example_single_tool_call")]
            outcomes = gym.run_rollouts(
                weather * 2, route="example_single_tool_call_session_agent", timeout=60
            )
            assert kinds(outcomes) == ["ok"] * 10


HARNESS = """
from fastapi import Request
from responses_api_agents.simple_agent.app import SimpleAgent

class Harness(SimpleAgent):
    '''Like a CLI agent, it returns no token ids. It also tells which header its own server was called with.'''

    ray_enabled = False

    def setup_webserver(self):
        app = super().setup_webserver()
        app.get("/header")(self.header)
        app.router.routes[:] = [route for route in app.router.routes if route.path != "/run"]
        app.post("/run")(self.run_without_tokens)
        return app

    async def header(self, request: Request):
        return request.headers.get("x-shardgym-row")

    async def run_without_tokens(self, request: Request, body: SimpleAgent.run.__annotations__["body"]):
        result = (await self.run(request, body)).model_dump(mode="json")
        for item in result["response"]["output"]:
            del item["prompt_token_ids"], item["generation_token_ids"], item["generation_log_probs"]
        answer = await self.server_client.get(server_name=self.config.name, url_path="/header")
        return {**result, "header": await answer.json()}

Harness.run_webserver()
"""


@pytest.mark.parametrize("launch", ["auto", "stock"])
def test_captures_and_the_collectors_settings_apply(ray_cluster, write, tmp_path, monkeypatch, launch):
    write("responses_api_agents/harness/app.py", HARNESS)
    write("responses_api_agents/harness/requirements.txt", "")
    monkeypatch.chdir(tmp_path)
    overrides = {
        "quiz": resources(allowed_agents=["harness"]),
        "harness": {
            "responses_api_agents": {"harness": agent("quiz")["responses_api_agents"]["simple_agent"]}
        },
        "simple": agent("quiz"),
    }
    cfg = gym_config(
        gym_shard("quiz", overrides=overrides),
        server_launch=launch,
        agent_map={"mcqa_simple_agent": "harness"},
        responses_create_params={"temperature": 0.25},
        token_id_capture={"enabled": True, "all_agents": True, "dir": str(tmp_path / "tokens")},
        observability_enabled=True,
        model_call_capture_dir=str(tmp_path / "calls"),
    )
    (row, *_) = example_rows("mcqa")
    rows = [row, row, {**row, "agent_ref": {"name": "simple"}}]
    with (
        Policy([row]) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        *served, refused = by_index(gym.run_rollouts(rows, timeout=60))
    assert refused.failure.kind == "unroutable" and "allowed_agents" in refused.failure.message
    assert policy.temperatures == {0.25}
    assert {out.value["header"] for out in served} == {"1", "2"}  # Numbered as they reach the replica.
    for result in (out.value for out in served):
        assert (result["reward"], result["agent_ref"]["name"]) == (1.0, "harness")
        assert len(result["ng_model_call_capture"]["calls"]) == result["_ng_token_capture"]["n_calls"] == 1
        tokens = result["response"]["output"][-1]["generation_token_ids"]
        assert bytes(tokens).decode() == f"\\boxed{{{row['expected_answer']}}}"


def test_each_setting_of_gyms_collector_is_applied_ignored_with_a_warning_or_harmless(tmp_path):
    script = """
from nemo_gym.rollout_collection import RolloutCollectionConfig
from shardgym.backends.nemo_gym.collector_settings import APPLIED, HARMLESS, IGNORED
print(sorted(RolloutCollectionConfig.model_fields.keys() - {*APPLIED, *IGNORED, *HARMLESS}))
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout.strip() == "[]", done.stderr
