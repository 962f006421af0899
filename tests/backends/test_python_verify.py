"""A Python environment's `verify`: what counts as its score, and where it runs."""

import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import shardgym as sg
from tests.envs import config, kinds

NAN = float("nan")


class Echo:
    def run(self, row):
        return row["result"]

    def verify(self, row, completion):
        return completion


class AsyncEcho:
    async def run(self, row):
        return row["result"]

    async def verify(self, row, completion):
        return completion


def host(name, cluster):
    shard = {"name": "env", "backend": "python", "entrypoint": f"{__name__}:{name}"}
    return sg.build_sharded_gym_actors(config(shard), cluster=cluster)


@pytest.mark.parametrize("name", ["Echo", "AsyncEcho"])
def test_only_a_number_is_a_score(cluster, name):
    good = [0, True, np.float32(0.5), {"reward": np.int64(1)}, SimpleNamespace(reward=1.0)]
    masked = [None, NAN, {"reward": None}, {"mask_sample": True}, SimpleNamespace(reward=NAN)]
    bad = ["Error: judge down", "1", {"error": "x"}, {"reward": "oops"}, {"reward": [NAN]}, [1.0], np.ones(1)]
    with host(name, cluster) as gym:
        assert [out.value for out in gym.verify([{}] * len(good), good)] == good
        assert kinds(gym.verify([{}] * len(masked), masked)) == ["masked"] * len(masked)
        failures = [out.failure for out in gym.verify([{}] * len(bad), bad)]
        assert {(failure.kind, failure.type_name) for failure in failures} == {("error", "InvalidReward")}
        assert failures[0].result == "Error: judge down"
        assert kinds(gym.run_rollouts([{"result": each} for each in bad])) == ["ok"] * len(bad)


class Mixed:
    def __init__(self):
        self.began, self.ran = threading.Event(), threading.Event()

    async def run(self, row):
        await asyncio.to_thread(self.began.wait, 5)
        self.ran.set()
        return {"reward": 1.0}

    def verify(self, row, completion):
        self.completion = completion
        if completion == "wait for a rollout":
            self.began.set()
            return self.ran.wait(5)
        time.sleep(0.01)
        return asyncio.run(asyncio.sleep(0, next(iter(self.completion))))


def test_a_sync_verify_beside_an_async_run_is_off_the_loop_and_takes_rows_in_turn(cluster):
    with host("Mixed", cluster) as gym:
        assert [out.value for out in gym.verify([{}] * 4, [[n] for n in range(4)])] == [0, 1, 2, 3]
        assert kinds(gym.verify([{}], [[]])) == ["error"]
        rollout = gym.submit({})
        assert gym.verify([{}], ["wait for a rollout"])[0].value is True
        assert rollout.result().rewards == [1.0]
