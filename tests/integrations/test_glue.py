"""The lines for trainers that have no adapter. Stand-ins take the trainers' place, so this tests only our side."""

import asyncio
import sys
from types import SimpleNamespace

import shardgym as sg
from shardgym.testing import FakeCluster
from tests.docs.snippets import SNIPPETS


class Number:
    def verify(self, row, completion):
        return {"reward": float(completion) * row["weight"]}


def test_the_lines_for_slime():
    shard = {"name": "number", "backend": "python", "entrypoint": f"{__name__}:Number"}
    samples = [SimpleNamespace(metadata={"weight": 2}, response=text, remove_sample=False) for text in "1x2"]
    exec(SNIPPETS["migrating-python-1"].text, names := {})
    with sg.build_sharded_gym_actors({"shards": [shard]}, cluster=FakeCluster()) as gym:
        names["shards"] = lambda: gym
        assert asyncio.run(names["reward"](None, samples)) == [2.0, 3.0, 4.0]
    assert [sample.remove_sample for sample in samples] == [False, True, False]


def test_the_lines_for_xtuner(monkeypatch):
    stand_in = SimpleNamespace(Status=SimpleNamespace(FAILED="failed"), BaseJudger=object)
    for module in ("xtuner.v1.data_proto.rl_data", "xtuner.v1.rl.judger"):
        monkeypatch.setitem(sys.modules, module, stand_in)
    exec(SNIPPETS["migrating-python-2"].text, names := {})
    good, bad = (SimpleNamespace(response=text, reward_model={"ground_truth": 4}) for text in "2x")
    with sg.WorkerPool(lambda pair: int(pair[0]) / pair[1], cluster=FakeCluster()) as pool:
        for state in (good, bad):
            asyncio.run(names["PoolJudger"](pool).judge(state))
    assert good.reward == {"score": 0.5} and bad.status == "failed" and not hasattr(bad, "reward")
