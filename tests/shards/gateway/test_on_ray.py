"""The gateway on real Ray, between a Python environment and real HTTP servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import shardgym as sg
from tests.envs import by_index, config, kinds
from tests.shards.gateway.models import ModelServer, chat, scripted
from tests.support import ROOT, eventually, live_groups, restarted

ENDPOINT_TIMEOUT = 3


@pytest.fixture(scope="module")
def judge():
    with ModelServer() as judge:
        yield judge


@pytest.fixture(scope="module")
def ray_cluster(shared_cluster, judge):
    """One replica for all these tests."""
    judges = {"judge": {"base_urls": [judge.url], "api_key": "key-of-the-judge"}}
    shard = {"name": "env", "backend": "python", "entrypoint": "tests.shards.gateway.models:ModelEnv"}
    keys = {"endpoint_timeout": ENDPOINT_TIMEOUT, "max_in_flight": 256, "policy_api_key": "key-of-the-policy"}
    with ModelServer() as first:
        judges["twin"] = {"base_urls": [first.url]}
        cfg = config({**shard, "judges": judges}, rollout_timeout=60, health_timeout=3, **keys)
        gym = sg.build_sharded_gym_actors(cfg, base_urls=[first.url])
    with gym:
        yield gym
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def gym(ray_cluster):
    return ray_cluster


@pytest.fixture
def policy(gym):
    with ModelServer() as policy:
        gym.set_policy([policy.url])
        yield policy


def one(gym, row, **options):
    (outcome,) = gym.run_rollouts([row], **options)
    return outcome


def questions(count):
    return [chat(f"question {n}") for n in range(count)]


def metric(gym, name):
    return gym.metrics().get(f"env/models/policy/{name}", 0)


def test_any_request_passes_with_the_real_key(gym, policy):
    rows = [
        {"method": "GET", "path": "/anything?a=b%20c"},
        {"url": "{root}/tokenize", "body": "x" * 5_000_000},
        {"model": "judge", "method": "PUT", "path": "/x"},
    ]
    assert [tuple(json.loads(out.value["text"]).values()) for out in by_index(gym.run_rollouts(rows))] == [
        ("GET", "/v1/anything?a=b%20c", 0, "Bearer key-of-the-policy"),
        ("POST", "/tokenize", 5_000_002, "Bearer key-of-the-policy"),
        ("PUT", "/v1/x", 0, "Bearer key-of-the-judge"),
    ]


def test_a_judge_with_the_policys_urls_moves_with_it(gym, policy):
    assert one(gym, chat("q", model="twin")).ok and policy.requests == 1


def test_a_request_without_the_gateways_secret_gets_no_key(gym, policy):
    assert one(gym, {"url": "{root}/../../policy/v1/x"}).failure.http_status == 404


def test_a_refusal_reaches_the_environment_as_it_is_and_is_not_repeated(gym, policy):
    answer = one(gym, scripted("a", (400, {}, "max_tokens must be 1 or more"), swallow=True)).value
    assert (answer["status"], answer["text"], policy.tries["a"]) == (400, "max_tokens must be 1 or more", 1)
    assert one(gym, scripted("b", (429, {}, "insufficient_quota"))).failure.http_status == 429
    assert one(gym, scripted("c", (500, {}, "oops"))).failure.http_status == 500
    assert (policy.tries["b"], policy.tries["c"]) == (1, 3)


def test_a_key_that_a_refusal_quotes_does_not_reach_the_environment(gym, policy):
    answer = one(gym, scripted("a", (401, {}, "Bad key: key-of-the-policy"), swallow=True)).value
    assert answer["text"] == "Bad key: ***"


def test_retry_after_is_waited_for_past_endpoint_timeout_and_nvcf_is_polled(gym, judge):
    rows = [
        scripted(
            "busy", (429, {"Retry-After": str(ENDPOINT_TIMEOUT + 1)}, ""), (200, {}, "4"), model="judge"
        ),
        scripted("slow", (202, {"NVCF-REQID": "r1"}, ""), model="judge"),
    ]
    assert [out.value["text"] for out in by_index(gym.run_rollouts(rows))] == ["4", "the result of r1"]
    assert (judge.tries["busy"], judge.tries["slow"]) == (2, 1)
    assert judge.times[-1] - judge.times[0] >= ENDPOINT_TIMEOUT + 1


def test_all_requests_run_at_once_and_aborted_ones_are_sent_again(gym, policy, begin):
    before = gym.metrics()
    policy.seconds = 1000
    outcomes = begin(questions(250))
    eventually(lambda: policy.hanging == 250)
    policy.seconds = 0
    policy.abort()
    assert all('"stop"' in out.value["text"] for out in outcomes.result())
    for name, more in {"requests": 250, "repeats": 250, "failures": 0}.items():
        assert metric(gym, name) - before.get(f"env/models/policy/{name}", 0) == more
    assert metric(gym, "latency_mean_seconds") > 0


def test_a_short_outage_costs_no_row(gym, policy, begin):
    policy.status = 503
    outcomes = begin(questions(96))
    eventually(lambda: policy.requests > 96)
    policy.status = None
    assert kinds(outcomes.result()) == ["ok"] * 96


def test_a_long_outage_fails_rows_with_its_status_even_if_they_swallow_it_and_spares_the_queue(gym, policy):
    policy.status = 503
    outcomes = []
    for outcome in gym.run_rollouts([chat("q", swallow=True)] * 600):
        outcomes.append(outcome)
        policy.status = None
    failures = [out.failure for out in outcomes if not out.ok]
    assert 0 < len(failures) <= 256
    assert {(each.kind, each.http_status) for each in failures} == {("crashed", 503)}
    assert "scripted failure" in failures[0].message and "endpoint_timeout" in failures[0].message
    assert {out.value["status"] for out in outcomes if out.ok} == {200}


def test_a_deadline_that_passes_in_an_outage_names_the_outage(gym, policy):
    policy.status = 503
    failure = one(gym, chat("q"), timeout=1).failure
    assert (failure.kind, failure.http_status) == ("crashed", 503)


def test_a_client_that_gives_up_in_an_outage_or_a_pause_gives_no_reward(gym, policy, begin):
    policy.status = 503
    failure = one(gym, chat("q", patience=0.5, swallow=True)).failure
    assert (failure.kind, failure.http_status) == ("crashed", 503)
    policy.status, policy.seconds = None, 1000
    outcomes = begin([chat("q", patience=3, swallow=True)])
    eventually(lambda: policy.hanging == 1)
    with gym.paused():
        assert "paused" in outcomes.result()[0].failure.message


def test_a_client_that_gives_up_on_a_slow_policy_costs_no_restart(gym, policy):
    (before,) = gym.status()
    rows = [chat(f"question {n}", patience=0.5) for n in range(8)]
    assert kinds(gym.run_rollouts(rows)) == ["ok"] * 8
    policy.seconds = 1000
    for _ in range(8):
        assert kinds(gym.run_rollouts(rows)) == ["error"] * 8
    assert gym.status()[0].restarts == before.restarts


def test_a_row_that_is_cancelled_in_a_pause_costs_no_other(gym, policy, begin):
    policy.seconds = 1000
    kept = begin(questions(2))
    stream = gym.run_rollouts([{"method": "GET", "path": "/x"}, chat("q")])
    next(stream)
    eventually(lambda: policy.hanging == 3)
    with gym.paused():
        stream.close()
        eventually(lambda: policy.hanging == 2)
        policy.seconds = 0
        policy.abort()
    assert kinds(kept.result()) == ["ok"] * 2


def test_rows_move_off_a_dead_url_and_return_to_it(gym, policy, begin):
    with ModelServer(seconds=1000) as dying:
        gym.set_policy([dying.url, policy.url])
        outcomes = begin(questions(20))
        eventually(lambda: dying.hanging)
    assert kinds(outcomes.result()) == ["ok"] * 20 == kinds(gym.run_rollouts(questions(20)))
    assert (policy.requests, metric(gym, "urls_down")) == (40, 1)
    with ModelServer(port=dying.port) as back:
        eventually(lambda: kinds(gym.run_rollouts(questions(4))) == ["ok"] * 4 and back.requests)
        assert metric(gym, "urls_down") == 0


def test_rows_move_off_a_frozen_url(gym, policy):
    script = "from tests.shards.gateway.models import *\nwith ModelServer() as s: print(s.url, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, text=True, **pipes) as frozen:
        try:
            gym.set_policy([frozen.stdout.readline().strip(), policy.url])
            frozen.send_signal(signal.SIGSTOP)
            assert kinds(gym.run_rollouts(questions(8))) == ["ok"] * 8
        finally:
            frozen.kill()


def test_a_conversation_stays_on_one_url(gym, policy):
    with ModelServer() as other:
        gym.set_policy([policy.url, other.url])
        assert kinds(gym.run_rollouts(questions(2))) == ["ok"] * 2
        assert (policy.requests, other.requests) == (1, 1)
        for turns in range(1, 5):
            assert one(gym, chat("question 0", *["reply", "more"] * turns)).ok
        assert sorted([policy.requests, other.requests]) == [1, 5]


def test_a_stream_passes_piece_by_piece_and_leaving_it_ends_the_generation(gym, policy):
    row = {"path": "/stream", "body": {"stream": True, "ending": "stop"}, "first piece": True}
    assert one(gym, row).value["text"] == "data: first\n\n"
    eventually(lambda: policy.hanging == 0)


def test_a_stream_that_is_aborted_or_breaks_never_looks_whole(gym, policy, begin):
    endings = ["stop", "abort", "break"]
    outcomes = begin([{"path": "/stream", "body": {"stream": True, "ending": each}} for each in endings])
    eventually(lambda: policy.hanging == 3)
    policy.abort()
    assert kinds(outcomes.result()) == ["ok", "error", "error"] and policy.streams == 3


def test_a_timeout_cancels_the_generation(gym, policy):
    assert one(gym, chat("[[hang]]"), timeout=1).failure.kind == "timeout"
    assert policy.requests == 1
    eventually(lambda: policy.hanging == 0)


def test_a_pause_holds_requests_and_deadlines_while_the_policy_moves(gym, policy, judge, begin):
    policy.seconds = 1000
    running = begin([*questions(4), scripted("paused", (200, {}, ""), model="judge", sleep=1)], timeout=3)
    eventually(lambda: policy.hanging == 4)
    with ModelServer() as new:
        with gym.paused():
            policy.abort()
            late = begin(questions(4), timeout=3)
            time.sleep(ENDPOINT_TIMEOUT + 1)
            assert policy.requests == 4 and gym.status()[0].phase == "paused"
            eventually(lambda: judge.tries["paused"])
            gym.set_policy(new.url)
            assert new.requests == 0
        assert [out.ok for out in running.result() + late.result()] == [True] * 9
        assert (policy.requests, new.requests) == (4, 8)


def test_set_policy_moves_running_requests_and_outlasts_a_restart(gym, policy, begin):
    policy.seconds = 1000
    outcomes = begin(questions(4))
    eventually(lambda: policy.hanging == 4)
    with ModelServer() as new:
        gym.set_policy([new.url])
        assert kinds(outcomes.result()) == ["ok"] * 4
        (before,) = gym.status()
        os.kill(before.pid, signal.SIGKILL)
        restarted(gym, times=before.restarts + 1)
        assert one(gym, chat("q")).ok and new.requests == 5


def test_another_holders_pause_holds_our_rows_and_ends_when_it_dies(gym, policy, begin):
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        async def pause(self, gym):
            self.block = gym.paused()
            await self.block.__aenter__()
            return os.getpid()

    trainer = Trainer.remote()
    pid = ray.get(trainer.pause.remote(gym))
    outcomes = begin(questions(2), timeout=2)
    time.sleep(3)
    assert policy.requests == 0
    os.kill(pid, signal.SIGKILL)
    assert kinds(outcomes.result()) == ["ok"] * 2


def test_an_async_pause_ends_when_its_task_is_cancelled(gym, policy):
    async def update():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.5), gym.paused():
                await asyncio.sleep(1000)

    asyncio.run(update())
    assert one(gym, chat("q")).ok
