"""Services on a group of their own, on the real scheduler. The `slurm` fixture sees that no process is left."""

import re
import shutil
import sys

import pytest
import yaml

from tests.support import ROOT

pytestmark = pytest.mark.slurm

SMOKE = ["python", "-m", "shardgym.smoke", "shards.yaml", "--data", "rows.jsonl"]
# Slurm signals processes one by one. With `wait`, the shell could end with its child, before its own signal.
SERVING = "trap 'touch stopped; exit' TERM; setsid sleep 999 & touch up; while :; do sleep 0.1; done"


@pytest.fixture
def example(project):
    shutil.copytree(ROOT / "examples/slurm/judges", project, dirs_exist_ok=True)
    return yaml.safe_load((project / "job.yaml").read_text())


def test_the_examples_shard_is_judged_by_both_judges_through_the_balancer(slurm, project, example):
    done = slurm.run(
        sys.executable, "-m", "shardgym", "slurm", "job.yaml", "--wait", "--", *SMOKE, cwd=project
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 1 of 1 nodes" in done.stdout
    assert re.search(r"essays/0\W+\w{8}\W+[\d.]+ s\W+4\W+0\.75", done.stdout), done.stdout
    logs = {log.stem: log.read_text() for log in project.glob("logs/*/service-judge/*.log")}
    assert {node: text.splitlines()[0] for node, text in logs.items()} == {
        "n1": "Judging on 127.0.0.1 with GPUs 0,1",
        "n2": "Judging on 127.0.0.2 with GPUs 0,1",
    }
    assert all('"POST /v1/chat/completions HTTP/1.1" 200' in text for text in logs.values())
    assert slurm.outside_attempts() == 0


def test_a_judge_that_never_gets_ready_fails_the_gate_and_so_the_job(slurm, project, example):
    judge = example["services"][0]
    judge["command"] = f"[ $SLURMD_NODENAME = n2 ] && {{ {SERVING}; }}; {judge['command']}"
    shards = project / "shards.yaml"
    shards.write_text(shards.read_text().replace("timeout_seconds: 300", "timeout_seconds: 1"))
    done = slurm.launch(example, "--wait", "--", *SMOKE, cwd=project)

    assert done.returncode == 1
    assert "1 of 2 healthy backends" in done.stdout, done.stdout
    assert (project / "stopped").exists()


def job_whose_judge_on_n2(action):
    command = f"[ $SLURMD_NODENAME = n1 ] && {{ {SERVING}; }}; until [ -e up ]; do sleep 0.1; done; {action}"
    return {
        "job_name": "dying",
        "time": "5",
        "groups": [
            {"name": "judges", "nodes": 2, "gpus_per_node": 2, "ray": False},
            {"name": "gym", "nodes": 1},
        ],
        "services": [{"name": "judge", "group": "judges", "gpus": 1, "command": command}],
    }


def test_a_judge_that_fails_on_one_node_ends_the_job_and_the_other_is_asked_to_stop(slurm, project):
    job = job_whose_judge_on_n2("setsid sleep 999 & echo CUDA is out of memory; exit 3")
    done = slurm.launch(job, "--wait", "--", "sleep", "999", cwd=project)

    assert done.returncode == 1
    assert "shardgym on n2: service-judge ended with exit code 3" in done.stdout
    assert "service-judge/n2.log:\nCUDA is out of memory" in done.stdout
    assert (project / "stopped").exists()


def test_a_judges_task_that_is_killed_on_one_node_ends_the_job_and_the_judges_children(slurm, project):
    """This Slurm tracks processes by their parents, so it would not find the orphans."""
    job = job_whose_judge_on_n2("sleep 999 & env -i setsid sleep 999 & kill -9 $PPID; wait")
    done = slurm.launch(job, "--wait", "--", "sleep", "999", cwd=project)

    assert done.returncode == 1
    assert "step service-judge ended with exit code 137" in done.stdout, done.stdout
    assert "n2: task 1: Killed" in done.stdout
