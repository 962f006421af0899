"""Real NeMo Gym, when its policy and its judges refuse, abort, fail and move."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from aiohttp import web

import shardgym as sg
from tests.gym_support import (
    ScriptedPolicy,
    example_rows,
    gym_config,
    gym_shard,
    model_server,
    server_pid,
)
from tests.support import eventually, live_groups, restarted
from tests.waiting import log_of

pytestmark = pytest.mark.nemo

ENDPOINT_TIMEOUT = 3
# vLLM's words.
NO_TOKENS = "max_tokens must be at least 1, got 0."
TOO_LONG = "This model's maximum context length is 512 tokens. However, your request has 900 input tokens."


class Model(ScriptedPolicy):
    """`interject(body)` may give a response of its own. As a judge, it finds every answer right."""

    def __init__(self, **options):
        super().__init__(example_rows("mcqa") + example_rows("example_multi_step"), **options)
        self.interject = lambda body: None
        self.keys = set()

    def routes(self):
        return [*super().routes(), web.get("/v1/status/{id}", self._status)]

    def reply(self, row, messages, directives):
        return super().reply(row, messages, directives if row else {"say": "[[A=B]]"})

    async def _complete(self, request):
        self.keys.add(request.headers["Authorization"])
        response = self.interject(await request.json())
        if response is not None and response.status == 202:
            self._result = await super()._complete(request)
        return await super()._complete(request) if response is None else response

    async def _status(self, request):
        return self._result


def refusal(text):
    return web.json_response({"error": {"message": text, "type": "BadRequestError", "code": 400}}, status=400)


@pytest.fixture(scope="module")
def endpoint_file(tmp_path_factory):
    return tmp_path_factory.mktemp("judge") / "endpoint"


@pytest.fixture(scope="module")
def ray_cluster(shared_cluster, endpoint_file):
    """One replica for all these tests."""
    judged = {"equivalence_llm_judge": {"judge_model_server": {"name": "judge"}}}
    overrides = {
        "judge": model_server(base_url="http://127.0.0.1:9/v1", endpoint_file=str(endpoint_file)),
        "equivalence_llm_judge": {"resources_servers": judged},
    }
    shard = gym_shard("all", "mcqa", "example_multi_step", "equivalence_llm_judge", overrides=overrides)
    cfg = gym_config(
        shard, endpoint_timeout=ENDPOINT_TIMEOUT, rollout_timeout=60, max_in_flight=32, max_restarts=9
    )
    with Model() as first:
        endpoint_file.write_text(first.url)
        gym = sg.build_sharded_gym_actors(cfg, base_urls=[first.url], model_name="m")
    with gym:
        yield gym
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def gym(ray_cluster):
    return ray_cluster


@pytest.fixture
def policy(gym):
    with Model() as policy:
        gym.set_policy([policy.url])
        yield policy


@pytest.fixture
def judge(policy, endpoint_file):
    with Model() as judge:
        endpoint_file.write_text(f"{judge.url}\n")
        yield judge


@pytest.fixture
def quiz():
    return example_rows("mcqa")


@pytest.fixture
def judged():
    return example_rows("equivalence_llm_judge")[:1]


def rewards(outcomes):
    return [out.value["reward"] for out in outcomes]


@pytest.mark.parametrize("text", [NO_TOKENS, TOO_LONG])
def test_a_first_request_that_is_refused_is_a_failure_with_the_servers_words(gym, policy, quiz, text):
    policy.interject = lambda body: refusal(text)
    for outcome in gym.run_rollouts([quiz[0], example_rows("example_multi_step")[0]]):
        assert (outcome.failure.kind, outcome.failure.http_status) == ("error", 400)
        assert text in outcome.failure.message


def test_a_context_that_fills_up_later_is_an_ordinary_result_and_another_refusal_is_not(gym, policy):
    row = example_rows("example_multi_step")[0]
    outcomes = []
    for text in (TOO_LONG, "The tool's result is malformed."):
        policy.interject = lambda body, text=text: (
            refusal(text) if body["messages"][-1]["role"] == "tool" else None
        )
        outcomes += gym.run_rollouts([row])
    truncated, refused = outcomes
    assert (
        truncated.value["reward"] == 0 and truncated.value["response"]["output"][0]["type"] == "function_call"
    )
    assert refused.failure.http_status == 400


def test_a_timeout_names_the_policy_the_judge_or_the_server_that_it_waited_for(
    gym, policy, judge, quiz, judged
):
    (status,) = gym.status()

    def waited_for(outcomes):
        (outcome,) = outcomes
        assert outcome.failure.kind == "timeout"
        eventually(lambda: outcome.failure.message in log_of(status.log_dir, outcome.id))
        return re.search(r"It had waited \d\.\d s for (.*)\. Raise", outcome.failure.message)[1]

    eventually(lambda: next(gym.run_rollouts(judged)).ok and judge.requests)
    assert next(gym.run_rollouts(quiz[:1])).ok
    judge.seconds = 1000
    request = f"at its model request 2, POST {judge.url}/chat/completions"
    assert waited_for(gym.run_rollouts(judged, timeout=1)) == f"the judge judge, {request}"
    policy.seconds = 1000
    request = f"at its model request 1, POST {policy.url}/chat/completions"
    assert waited_for(gym.run_rollouts(quiz[:1], timeout=1)) == f"the policy, {request}"
    verifier = server_pid(status, "mcqa")
    policy.seconds, policy.interject = 0, lambda body: os.kill(verifier, signal.SIGSTOP)
    try:
        assert waited_for(gym.run_rollouts(quiz[:1], timeout=1)) == (
            "the environment, at /verify of mcqa, within /run of mcqa_simple_agent"
        )
    finally:
        os.kill(verifier, signal.SIGCONT)


def test_each_server_that_fails_a_row_logs_its_id(gym, policy, quiz):
    (status,) = gym.status()
    (passed,), (failed,) = gym.run_rollouts(quiz[:1]), gym.run_rollouts([{**quiz[0], "options": 7}])
    assert passed.ok and failed.failure.kind == "error"
    eventually(lambda: "/verify was answered with 422" in log_of(status.log_dir, failed.id, "mcqa.log"))
    eventually(
        lambda: "/run was answered with 500" in log_of(status.log_dir, failed.id, "mcqa_simple_agent.log")
    )
    assert not any(log_of(status.log_dir, passed.id, name) for name in os.listdir(status.log_dir))


def test_an_aborted_request_is_sent_again_and_a_short_outage_costs_no_row(policy, quiz, begin):
    policy.seconds = 1000
    outcomes = begin(quiz * 8)
    eventually(lambda: policy.hanging == 32)
    policy.seconds, policy.status = 0, 503
    policy.abort()
    eventually(lambda: policy.requests > 96)
    policy.status = None
    assert rewards(outcomes.result()) == [1.0] * 40


def test_a_long_outage_fails_only_the_rows_in_flight_with_its_status(gym, policy, quiz):
    policy.status = 503
    outcomes = []
    for outcome in gym.run_rollouts(quiz * 20):
        outcomes.append(outcome)
        policy.status = None
    failures = [out.failure for out in outcomes if not out.ok]
    assert 0 < len(failures) <= 32
    assert {(each.kind, each.http_status) for each in failures} == {("crashed", 503)}
    assert set(rewards(out for out in outcomes if out.ok)) == {1.0}


def test_rows_move_off_a_dead_url_and_return_to_it(gym, policy, quiz, begin):
    with Model(seconds=1000) as dying:
        gym.set_policy([dying.url, policy.url])
        outcomes = begin(quiz * 4)
        eventually(lambda: dying.hanging)
    assert rewards(outcomes.result()) == [1.0] * 20
    with Model(port=dying.port) as back:
        eventually(lambda: rewards(gym.run_rollouts(quiz)) == [1.0] * 5 and back.requests)


def test_no_relay_is_launched(gym):
    logs = Path(gym.status()[0].log_dir).glob("mcqa*.log")
    assert {log.stem for log in logs} == {"mcqa", "mcqa_simple_agent"}


def test_an_episode_stays_on_one_url(gym, policy):
    with Model() as other:
        gym.set_policy([policy.url, other.url])
        assert rewards(gym.run_rollouts(example_rows("example_multi_step")[:1])) == [1.0]
        assert sorted([policy.requests, other.requests]) == [0, 3]


def test_episodes_outlast_a_weight_update_that_is_longer_than_their_deadline(gym, policy, begin):
    policy.seconds = 1000
    outcomes = begin(example_rows("example_multi_step"), timeout=5)
    eventually(lambda: policy.hanging == 5)
    with Model() as new:
        with gym.paused():
            policy.abort()
            time.sleep(5.5)
            gym.set_policy(new.url)
        assert rewards(outcomes.result()) == [1.0] * 5
        assert (policy.requests, new.requests) == (5, 15)


def test_a_judges_retry_after_is_waited_for_and_nvcf_is_polled(gym, judge, judged):
    answers = [
        web.Response(status=202, headers={"NVCF-REQID": "r1"}),
        web.Response(status=429, headers={"Retry-After": "1"}),
    ]
    judge.interject = lambda body: answers.pop()
    assert rewards(gym.run_rollouts(judged)) == [1.0]
    assert (answers, judge.keys) == ([], {"Bearer key-of-the-judge"})


def test_a_judge_that_refuses_masks_the_row_and_a_dead_one_is_named(gym, policy, endpoint_file, judged):
    with Model() as judge:
        endpoint_file.write_text(judge.url)
        judge.interject = lambda body: refusal(TOO_LONG)
        (masked,) = gym.run_rollouts(judged)
    failure = masked.failure
    assert (failure.kind, failure.type_name, failure.http_status) == ("masked", "judge_failed", 400)
    assert TOO_LONG in failure.message and failure.result["response"]["output"]
    (dead,) = gym.run_rollouts(judged)
    assert dead.failure.kind == "crashed" and f"judge cannot reach {judge.url}" in dead.failure.message


def test_the_endpoint_file_is_followed_by_running_rows_and_after_a_restart(
    gym, judge, endpoint_file, judged, begin
):
    judge.seconds = 1000
    outcomes = begin(judged * 2)
    eventually(lambda: judge.hanging == 2)
    with Model() as new:
        endpoint_file.write_bytes(f"{new.url}/\r\n".encode("utf-8-sig"))
        assert rewards(outcomes.result()) == [1.0] * 2
        (before,) = gym.status()
        os.kill(before.worker_pid, signal.SIGKILL)
        restarted(gym, times=before.restarts + 1)
        assert rewards(gym.run_rollouts(judged)) == [1.0] and new.requests == 3


@pytest.mark.parametrize("server", ["mcqa", "policy_model", "head_server"])
def test_a_killed_server_is_forked_again_beside_the_others(gym, policy, quiz, begin, server):
    (before,) = gym.status()
    agent = server_pid(before, "mcqa_simple_agent")
    policy.seconds = 1000
    outcomes = begin(quiz, retries=1)
    eventually(lambda: policy.hanging == 5)
    policy.seconds = 0
    os.kill(server_pid(before, server), signal.SIGKILL)
    assert [(out.value["reward"], out.attempts) for out in outcomes.result()] == [(1.0, 2)] * 5
    assert server_pid(restarted(gym, times=before.restarts + 1), "mcqa_simple_agent") == agent
    eventually(lambda: policy.hanging == 0)
