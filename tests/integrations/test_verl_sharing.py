"""The one pool of a job, on real Ray. Plain actors and drivers stand in for verl's."""

import asyncio
import contextlib
import os
import subprocess
import sys
from subprocess import PIPE

import pytest
import ray
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.integrations.verl import compute_score
from tests.support import all_gone, eventually, family, live_groups

SCORER = """
    import os, pathlib, time

    async def where(data_source, solution_str, ground_truth, extra_info, weights, bonus, timeout):
        if solution_str and not os.path.exists(solution_str):
            pathlib.Path(solution_str).touch()
            time.sleep(3600)
        return {"score": weights.right + bonus + timeout, "pid": os.getpid()}
"""
DRIVER = r"""
import asyncio, logging, sys, ray
from shardgym.integrations.verl import compute_score

ray.init(sys.argv[1], namespace="same", logging_level=logging.ERROR, log_to_driver=False)
print(asyncio.run(compute_score("math", r"\boxed{0.5}", r"\frac12", workers=1))["score"], flush=True)
input()
"""


@ray.remote(num_cpus=0)
class RewardActor:
    async def score(self, kwargs, text=""):
        return await compute_score("source", text, "truth", {}, **kwargs)


def holder_names():
    names = ray.util.list_named_actors(all_namespaces=True)
    return [each for each in names if each["name"].startswith("shardgym-verl")]


def processes_of(name):
    def pids(holder):
        return [os.getpid(), *(status.host_pid for status in holder.take().status())]

    roots = ray.get(ray.get_actor(**name).__ray_call__.remote(pids), timeout=60)
    return [pid for root in roots for pid in family(root)]


def test_a_sample_outlives_the_actor_that_started_the_pool_and_nothing_outlives_the_last(
    ray_cluster, write, tmp_path
):
    kwargs = {"scorer": f"{write('rewards.py', SCORER)}:where", "workers": 1, "timeout": 200, "bonus": 2}
    kwargs |= {"weights": OmegaConf.create({"right": 1}), "scorer_kwargs": {"timeout": 4}}
    first, second = RewardActor.remote(), RewardActor.remote()
    before = ray.get(first.score.remote(kwargs), timeout=100)
    assert ray.get(second.score.remote(kwargs), timeout=100) == before and before["score"] == 7

    running = second.score.remote(kwargs, str(tmp_path / "begun"))
    eventually((tmp_path / "begun").exists)
    ray.kill(first)
    assert ray.get(running, timeout=100)["score"] == 7
    all_gone([before["pid"]])
    assert len(live_groups()) == 1

    [name] = holder_names()
    started = processes_of(name)
    [group] = live_groups()
    ray.kill(second)
    all_gone(started)
    # Ray keeps it until the job ends, and this job is the tests'.
    ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


def test_two_jobs_have_a_pool_each_which_ends_with_an_exit_and_with_a_kill(ray_cluster):
    command = [sys.executable, "-c", DRIVER, ray_cluster.address]
    with contextlib.ExitStack() as stack:
        jobs = []
        for _ in range(2):
            jobs.append(stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)))
            stack.callback(jobs[-1].kill)
        assert [job.stdout.readline() for job in jobs] == ["1.0\n", "1.0\n"]
        assert len(holder_names()) == len(live_groups()) == 2
        started = [pid for name in holder_names() for pid in processes_of(name)]

        jobs[0].kill()
        jobs[1].communicate("\n", timeout=60)
        assert jobs[1].returncode == 0
    all_gone(started)
    eventually(lambda: not holder_names() and not live_groups())


def test_a_pool_that_can_never_fit_is_an_error_and_never_a_reward(ray_cluster):
    actor = RewardActor.remote()
    for _ in range(2):
        with pytest.raises(sg.CPUCapacityError, match="reward_kwargs .* did not start"):
            ray.get(
                actor.score.remote({"workers": 99, "on_failure": {"error": 0, "crashed": 0}}), timeout=100
            )
    ray.kill(actor)
    eventually(lambda: not holder_names())


def test_outside_ray_none_is_started(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(sg.ShardConfigError, match="not connected to Ray"):
        asyncio.run(compute_score("math", "1", "1", workers=3))
