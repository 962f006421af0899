"""Real NeMo Gym servers that are up and do not serve, and ones that only look like that."""

import logging
import os
import signal

import pytest
from aiohttp import web

import shardgym as sg
from tests.checks.configs import agent
from tests.envs import by_index, kinds
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard, server_pid
from tests.support import all_gone, eventually, restarted

pytestmark = [pytest.mark.nemo, pytest.mark.usefixtures("ray_cluster")]

HEALTH_TIMEOUT = 2
VERIFIER = """
import time
from nemo_gym.base_resources_server import SimpleResourcesServer

class Server(SimpleResourcesServer):
    ray_enabled = False

    async def verify(self, body: dict):
        while body.get("spin"):
            pass
        time.sleep(body.get("block", 0))
        return {**body, "reward": 1.0}

Server.run_webserver()
"""


def own_verifier(write, monkeypatch, replicas):
    monkeypatch.chdir(write("resources_servers/own/app.py", VERIFIER).parents[2])
    write("resources_servers/own/requirements.txt", "")
    overrides = {"own": {"resources_servers": {"own": {"entrypoint": "app.py", "domain": "other"}}}}
    shard = gym_shard("own", overrides={**overrides, "own_agent": agent("own")}, replicas=replicas)
    return gym_config(shard, health_timeout=HEALTH_TIMEOUT, rollout_timeout=60)


def row(**keys):
    return {"responses_create_params": {"input": [{"role": "user", "content": "Hello."}]}, **keys}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_spinning_verifier_is_restarted_and_a_busy_one_or_a_slow_policy_is_not(write, monkeypatch):
    cfg = own_verifier(write, monkeypatch, replicas=1)
    with (
        ScriptedPolicy() as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        verifier = server_pid(gym.status()[0], "own")
        assert kinds(gym.run_rollouts([row(block=4 * HEALTH_TIMEOUT), row()])) == ["ok"] * 2
        for _ in range(3):
            assert kinds(gym.run_rollouts([directed(row(), "hang")] * 8, timeout=1)) == ["timeout"] * 8
        assert server_pid(gym.status()[0], "own") == verifier

        assert kinds(gym.run_rollouts([row(spin=True)], timeout=2)) == ["timeout"]
        assert kinds(gym.run_rollouts([row()] * 8)) == ["ok"] * 8
        assert all_gone([verifier])


def test_a_replica_with_a_stopped_server_gets_no_rows_one_warning_and_a_restart(write, monkeypatch, caplog):
    cfg = own_verifier(write, monkeypatch, replicas=2)
    with (
        ScriptedPolicy() as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        stopped = server_pid(gym.status()[1], "own")
        caplog.clear()
        os.kill(stopped, signal.SIGSTOP)
        eventually(lambda: gym.status()[1].detail or gym.status()[1].restarts)
        assert [(out.ok, out.attempts) for out in gym.run_rollouts([row()] * 16)] == [(True, 1)] * 16
        restarted(gym, replica=1)
        assert {(out.ok, out.replica) for out in gym.run_rollouts([row()] * 16)} == {(True, 0), (True, 1)}
        assert all_gone([stopped]) and gym.status()[0].restarts == 0
    (warning,) = warnings(caplog)
    assert "own/1" in warning and "Server own has been stopped" in warning


class Sandbox(ScriptedPolicy):
    """It accepts every proof."""

    def routes(self):
        async def answer(request):
            return web.json_response({"process_status": "completed", "stdout": "", "stderr": ""})

        return [web.post("/execute", answer), web.get("/health", answer)]


def test_a_sandbox_that_dies_gives_no_reward_and_later_rows_wait_for_it():
    rows = [directed(example_rows("math_formal_lean")[0], "say:```lean4\nby simp\n```")] * 4
    sandbox = Sandbox().__enter__()
    overrides = {
        "math_formal_lean": {"resources_servers": {"math_formal_lean": {"sandbox_port": sandbox.port}}}
    }
    service = {"name": "sandbox", "url": f"http://127.0.0.1:{sandbox.port}/health"}
    cfg = gym_config(
        gym_shard("lean", "math_formal_lean", overrides=overrides),
        external_service_readiness={"services": [service], "poll_interval_seconds": 2, "timeout_seconds": 60},
    )
    with (
        ScriptedPolicy() as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        assert [out.value["reward"] for out in gym.run_rollouts(rows, timeout=60)] == [1.0] * 4
        sandbox.__exit__()
        for outcome in gym.run_rollouts(rows, timeout=3):
            assert outcome.failure.type_name == "ServiceDown"
            assert "sandbox cannot be reached" in outcome.failure.message
        eventually(lambda: gym.status()[0].phase == "waiting for services")
        with Sandbox(port=sandbox.port):
            assert [out.value["reward"] for out in by_index(gym.run_rollouts(rows, timeout=60))] == [1.0] * 4
