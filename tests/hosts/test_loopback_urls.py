"""A URL on the driver's loopback, given to a replica on another host."""

import re
import sys

import pytest

import shardgym as sg
from tests.envs import config
from tests.gym_support import ScriptedPolicy, gym_config, gym_shard
from tests.shards.gateway.models import chat
from tests.support import eventually

HINT = "that is the loopback of node1, and the driver is on head.*an address that node1 can reach"
ENV = {
    "name": "env",
    "backend": "python",
    "entrypoint": "tests.shards.gateway.models:ModelEnv",
    "nodes": {"host": "node1"},
}


def hints(caplog):
    return [record.getMessage() for record in caplog.records if re.search(HINT, record.getMessage())]


@pytest.mark.nemo
def test_a_start_that_waits_for_the_policy_says_why_before_it_ends(hosts, caplog):
    cfg = gym_config(
        gym_shard("quiz", "mcqa", nodes={"host": "node1"}), model_endpoint_readiness_timeout_seconds=1
    )
    with (
        ScriptedPolicy() as policy,
        pytest.raises(sg.ShardSetupError, match=f"policy_model cannot reach.*{HINT}"),
    ):
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m")
    assert re.match(f"quiz/0: policy(_model)? cannot reach {policy.url}; ", hints(caplog)[0])


def test_so_does_one_that_waits_for_a_service(hosts, caplog):
    gate = {"services": [{"name": "box", "url": "http://localhost:9/health"}], "timeout_seconds": 1}
    with pytest.raises(sg.ShardSetupError, match=f"box cannot be reached.*{HINT}"):
        sg.build_sharded_gym_actors(config(ENV, external_service_readiness=gate))
    assert hints(caplog)[0].startswith("env/0: box cannot reach http://localhost:9/health; ")


def test_set_policy_hints_at_once_and_a_server_that_comes_up_there_is_used(hosts, caplog):
    with (
        ScriptedPolicy(host=hosts.address("head")) as reachable,
        ScriptedPolicy() as local,
        sg.build_sharded_gym_actors(config(ENV, endpoint_timeout=0.5), base_urls=[reachable.url]) as gym,
    ):
        assert next(gym.run_rollouts([chat("Hello.")])).ok and not hints(caplog)
        gym.set_policy([local.url])
        eventually(lambda: hints(caplog) and re.search(HINT, gym.status()[0].detail))
        assert re.search(HINT, next(gym.run_rollouts([chat("Hello.")])).failure.message)

        script = f"from tests.gym_support import *\nwith ScriptedPolicy(port={local.port}): input()"
        with hosts.popen("node1", sys.executable, "-c", script, stdin=-1) as late:
            eventually(lambda: not gym.status()[0].detail)
            assert next(gym.run_rollouts([chat("Hello.")])).ok
            late.communicate("\n")
        assert len(hints(caplog)) == 1 and not local.requests
