"""`verify` on real NeMo Gym, on one replica that was given no policy."""

import json

import pytest
from aiohttp import web

import shardgym as sg
from tests.backends.nemo_gym.recorded import recordings
from tests.backends.nemo_gym.test_collector import Policy, genrm, picks
from tests.checks.configs import agent, ref
from tests.gym_support import ScriptedPolicy, example_rows, gym_config, gym_shard, servers_of
from tests.support import eventually, live_groups

pytestmark = pytest.mark.nemo

# The value ends the name of its agent.
RECORDED = {
    "calendar": "simple_agent",
    "citation_if": "simple_agent",
    "example_multi_step": "simple_agent",
    "example_single_tool_call": "simple_agent",  # Has a /seed_session of its own.
    "example_tool_call_multireward": "simple_agent",
    "math_with_code": "simple_agent",  # Frees its session.
    "mcqa": "simple_agent",
    "single_step_tool_use_with_argument_comparison": "agent",
    "xlam_fc": "simple_agent",
}
# Right answers that the verifiers of the time could not read, and gave 0: `\boxed{\sqrt{2}}` and `\boxed{C: ...}`.
SINCE_MENDED = {"math_with_code": 4, "mcqa": 2}
STATEFUL = {"example_session_state_mgmt": "simple_agent", "example_multi_turn_gymnasium": "agent"}
OTHERS = ["workplace_assistant", "equivalence_llm_judge"]


class Judge(ScriptedPolicy):
    async def _complete(self, request):
        if "[[refuse]]" in await request.text():
            return web.json_response({"error": "Not today."}, status=400)
        return await super()._complete(request)

    def reply(self, row, messages, directives):
        return {"content": "[[A=B]]"}


@pytest.fixture(scope="module")
def ray_cluster(shared_cluster):
    with Policy() as comparer:
        overrides = genrm(comparer.url) | {"own_agent": agent("mcqa", model_server=ref("judge"))}
        shard = gym_shard("all", *RECORDED, *STATEFUL, *OTHERS, overrides=overrides)
        cfg = gym_config(shard, endpoint_timeout=1, rollout_timeout=60)
        with sg.build_sharded_gym_actors(cfg) as gym:
            yield gym
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def gym(ray_cluster):
    return ray_cluster


def rewards(outcomes):
    return [out.value["reward"] for out in outcomes]


@pytest.mark.parametrize("server", RECORDED)
def test_recorded_responses_get_their_recorded_rewards(gym, server):
    recorded = recordings(server, f"{server}_{RECORDED[server]}")
    expected = [1.0 if SINCE_MENDED.get(server) == n else each.reward for n, each in enumerate(recorded)]
    outcomes = gym.verify([each.row for each in recorded], [each.response for each in recorded])
    assert rewards(outcomes) == expected and len(expected) == 5 and any(expected)


def test_text_messages_and_objects_score_alike_and_what_is_none_of_them_fails_alone(gym):
    from openai.types.responses import Response

    row = example_rows("mcqa")[0]
    right = f"\\boxed{{{row['expected_answer']}}}"
    (first,) = gym.verify([row], [right])
    whole = [*row["responses_create_params"]["input"], {"role": "assistant", "content": right}]
    forms = [whole, whole[-1:], first.value["response"], Response.model_validate(first.value["response"])]
    *scored, broken, bad_item = gym.verify(
        [row] * 9, [*forms, "", "\\boxed{Z}", f"<think>{right}</think>Pass.", [7], [{"type": "poem"}]]
    )
    assert rewards([first, *scored]) == [1, 1, 1, 1, 1, 0, 0, 0]
    assert broken.failure.type_name == "InvalidCompletion" and bad_item.failure.http_status == 422
    (promptless,) = gym.verify([{"expected_answer": "A"}], [right], route="mcqa_simple_agent")
    assert "responses_create_params" in promptless.failure.message


def test_a_chat_templates_tool_calls_are_scored_by_a_verifier_that_only_frees_its_session(gym):
    row = example_rows("workplace_assistant")[0]
    calls = [
        {"type": "function", "function": {"name": call["name"], "arguments": json.loads(call["arguments"])}}
        for call in row["ground_truth"]
    ]
    done = [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Done."}]
    assert rewards(gym.verify([row, row], [done, "I did it."])) == [1, 0]


@pytest.mark.parametrize("server", STATEFUL)
def test_a_verifier_of_state_says_to_use_an_episode(gym, server):
    recorded = recordings(server, f"{server}_{STATEFUL[server]}")
    outcomes = gym.verify([each.row for each in recorded], [each.response for each in recorded])
    assert [(out.failure.kind, out.failure.type_name) for out in outcomes] == [("error", "NotSupported")] * 5
    assert all("gym.episode(row)" in out.failure.message for out in outcomes)


def test_a_verifier_of_groups_gets_whole_groups(gym):
    rows, options = picks(1) * 8, {"route": "genrm_agent", "group_size": 4}
    assert rewards(gym.verify(rows, list("12345321"), **options)) == [1, 2, 3, 4, 5, 3, 2, 1]
    outcomes = gym.verify(rows, ["1", "2", None, "4", "1", "2", "3", "99"], **options)
    assert [out.failure.type_name for out in outcomes[1:3]] == ["IncompleteGroup", "InvalidCompletion"]
    assert [(out.failure.kind, out.failure.http_status) for out in outcomes[4:]] == [("masked", 400)] * 4
    (alone,) = gym.verify(rows[:1], ["1"], route="genrm_agent")
    assert "Pass group_size=4" in alone.failure.message


def test_only_an_agent_with_a_model_of_its_own_is_launched_and_takes_rollouts(gym):
    assert [name for name in servers_of(gym.status()[0]) if name.endswith("agent")] == ["own_agent"]
    row = example_rows("mcqa")[0]
    (refused,) = gym.run_rollouts([row])
    assert refused.failure.type_name == "NotSupported" and "pass base_urls=" in refused.failure.message
    assert rewards(gym.run_rollouts([{**row, "agent_ref": {"name": "own_agent"}}])) == [0]


def test_a_verifier_that_judges_with_the_policy_fails_until_there_is_one(gym):
    rows = example_rows("equivalence_llm_judge")[:1] * 2
    for outcome in gym.verify(rows, ["Darwin"] * 2):
        assert outcome.failure.kind == "crashed" and "base_urls or set_policy" in outcome.failure.message
    with Judge() as judge:
        gym.set_policy([judge.url])
        scored, refused = gym.verify(rows, ["Darwin", "[[refuse]]"])
    assert scored.value["reward"] == 1
    assert (refused.failure.kind, refused.failure.http_status) == ("masked", 400)
