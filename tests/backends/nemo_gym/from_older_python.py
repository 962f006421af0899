"""A trainer on a Python that is too old for NeMo Gym. Only `make test-oldest` names this file to pytest."""

import sys

import pytest

import shardgym as sg
from tests.checks.configs import assert_finds
from tests.envs import by_index
from tests.gym_support import ScriptedPolicy, directed, gym_config, gym_shard
from tests.support import HAS_GYM, ROOT, need

SERVER_VENV = ROOT / ".venv-test"


@pytest.fixture(autouse=True)
def two_pythons():
    assert sys.version_info < (3, 13) and not HAS_GYM
    need(any(SERVER_VENV.glob("lib/python3.13/site-packages/nemo_gym")), "no venv has NeMo Gym")


def test_mcqa_runs_from_a_newer_server_venv(ray_cluster):
    row = {
        "responses_create_params": {"input": [{"role": "user", "content": "A: 4 or B: 5?"}]},
        "options": [{"A": "4"}, {"B": "5"}],
        "expected_answer": "B",
    }
    cfg = gym_config(gym_shard("quiz", "mcqa"), server_venv=str(SERVER_VENV))
    with (
        ScriptedPolicy([row]) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        outcomes = by_index(gym.run_rollouts([row, directed(row, "wrong")], timeout=60))
    assert [out.value["reward"] for out in outcomes] == [1.0, 0.0]


def test_check_names_the_server_that_needs_the_clusters_python():
    cfg = gym_config(gym_shard("quiz", "mcqa"), gym_shard("code", "code_gen"), server_venv=str(SERVER_VENV))
    report = sg.preflight(cfg)
    assert_finds(
        report,
        "gym",
        "fatal",
        r"^shard 'code': code_gen: joins Ray.*cluster's Python 3\.11.*has Python 3\.13",
    )
    assert "mcqa" not in str(report["gym"])
