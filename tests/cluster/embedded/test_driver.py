"""Drivers in unusual surroundings, each with an embedded cluster."""

import os
import subprocess
import sys

import pytest

from tests.cluster.test_owner_death import kill_a_driver_with_forks

pytestmark = pytest.mark.ray

UNDER_UV = """
import os, subprocess, sys
import ray, shardgym as sg
from tests.envs import config

def joins_in_place(_):
    script = "import ray; ray.init(); print(ray.get_runtime_context().runtime_env)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()

with sg.build_sharded_gym_actors(
    config(nemo_gym_log_dir="logs"), postprocess=lambda row, result: (os.getcwd(), joins_in_place(row))
) as gym:
    (outcome,) = gym.run_rollouts([{}])
    assert outcome.value == (os.getcwd(), "{}"), outcome
    assert not ray.get_runtime_context().runtime_env
    joiner = "import os, ray, shardgym as sg; sg.CPUResourceManager().log_initial_snapshot();"
    joiner += "assert not ray.get_runtime_context().runtime_env"
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    subprocess.run([sys.executable, "-c", joiner], env=env, check=True)
"""


def test_a_killed_driver_takes_its_embedded_cluster_along_although_its_fork_lives():
    kill_a_driver_with_forks({})


def test_under_uv_run_all_runs_in_place_and_a_relative_log_folder_stays(tmp_path):
    with (tmp_path / "checkpoint.bin").open("wb") as file:
        file.truncate(600 * 2**20)
    (tmp_path / "driver.py").write_text(UNDER_UV)
    uv = [sys.executable, "-m", "uv", "run", "--offline", "--no-project", "--python", sys.executable]
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run(
        [*uv, "driver.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "logs/env/worker.log").exists()
