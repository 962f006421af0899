"""Replicas that are up and do not serve, and rows that only look like that. On the fake."""

import asyncio
import logging
import math
import random

import numpy as np
import pytest

import shardgym as sg
from shardgym.backends.base import Backend
from tests.envs import by_index, config, kinds, numbered, shard

SANDBOX = "http://sandbox/health"
GATE = {"services": [{"name": "sandbox", "url": SANDBOX}], "poll_interval_seconds": 5}


class Sickly(Backend):
    """A row can make a replica fail every row for the rest of its life."""

    sick = False

    async def run(self, row, route):
        self.sick |= self.context.replica in row.get("infect", ())
        await asyncio.sleep(0.01 if self.sick else 1)
        if self.sick or row.get("bad"):
            raise OSError("too many open files")
        return {"reward": 1.0}


def sickly(cluster, replicas):
    shards = [{"name": "env", "backend": f"{__name__}:Sickly", "replicas": replicas}]
    return sg.build_sharded_gym_actors(config(*shards, max_in_flight=8), cluster=cluster)


def restarts(gym):
    return [status.restarts for status in gym.status()]


def test_a_replica_whose_rows_all_fail_beside_a_well_peer_is_restarted_with_one_warning(cluster, caplog):
    with sickly(cluster, 2) as gym, caplog.at_level(logging.WARNING):
        list(gym.run_rollouts([{"infect": [1]}] * 2))
        outcomes = list(gym.run_rollouts(numbered(2000)))
        assert restarts(gym) == [0, 1]
        assert sum(not out.ok for out in outcomes) < 100
        assert kinds(gym.run_rollouts(numbered(32))) == ["ok"] * 32
    assert len([record for record in caplog.records if "too many open files" in record.getMessage()]) == 1


def test_a_lone_replica_that_fails_rows_which_it_used_to_serve_is_restarted(cluster):
    with sickly(cluster, 1) as gym:
        assert kinds(gym.run_rollouts(numbered(8))) == ["ok"] * 8
        list(gym.run_rollouts([{"infect": [0]}]))
        for _ in range(5):
            outcomes = list(gym.run_rollouts(numbered(8)))
            cluster.advance(10)
        assert (kinds(outcomes), restarts(gym)) == (["ok"] * 8, [1])


PATTERNS = {
    "all": lambda n, dice: True,
    "every other": lambda n, dice: n % 2,
    "runs": lambda n, dice: n // 100 % 2,
    "short runs": lambda n, dice: n // 8 % 2,
    "most": lambda n, dice: dice.random() < 0.9,
}


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_bad_rows_restart_nothing(cluster, replicas, pattern):
    dice = random.Random(0)
    rows = [{"n": n, "bad": PATTERNS[pattern](n, dice)} for n in range(1000)]
    with sickly(cluster, replicas) as gym:
        assert kinds(gym.run_rollouts(numbered(8))) == ["ok"] * 8
        assert kinds(gym.run_rollouts(rows)) == ["error" if row["bad"] else "ok" for row in rows]
        assert restarts(gym) == [0] * replicas


def gated(cluster, down_from, down_until):
    """Its rows give reward 0, without a sign, if the sandbox is down when they end."""

    def is_down():
        return down_from <= cluster.now < down_until

    async def run(row):
        await asyncio.sleep(row["sleep"])
        return {"reward": float(not is_down())}

    cluster.serve(SANDBOX, lambda now: (503 if is_down() else 200, {}))
    cluster.host("env", run=run)
    cfg = config(shard(), external_service_readiness=GATE, max_in_flight=2)
    return sg.build_sharded_gym_actors(cfg, cluster=cluster)


def test_rows_that_overlap_an_outage_of_a_service_fail_and_later_ones_wait(cluster):
    with gated(cluster, 21, 60) as gym:
        outcomes = list(gym.run_rollouts(numbered(60, sleep=1), timeout=100))
        assert restarts(gym) == [0]
    assert {out.value["reward"] for out in outcomes if out.ok} == {1.0}
    failures = [out.failure for out in outcomes if not out.ok]
    assert 0 < len(failures) <= 4
    assert all(each.kind == "crashed" and "sandbox answered HTTP 503" in each.message for each in failures)


def test_rows_wait_for_a_service_only_within_their_deadline(cluster):
    with gated(cluster, 20, math.inf) as gym:
        cluster.advance(40)
        assert gym.status()[0].phase == "waiting for services"
        began = cluster.now
        outcomes = list(gym.run_rollouts(numbered(4, sleep=1), timeout=30))
        assert cluster.now - began == pytest.approx(30, abs=1)
    assert {out.failure.type_name for out in outcomes} == {"ServiceDown"}


@pytest.mark.parametrize("kind", ["SyncEnv", "AsyncEnv"])
def test_a_reward_that_is_no_number_is_masked_with_its_result(cluster, kind):
    bad = [math.nan, math.inf, -math.inf, None, np.float32("nan"), np.array(np.inf)]
    results = [{"reward": reward} for reward in [*bad, 0, [1.0, math.nan], np.zeros(2)]] + [{}]
    with sg.build_sharded_gym_actors(config(shard(kind=kind)), cluster=cluster) as gym:
        outcomes = by_index(gym.run_rollouts([{"do": "echo", **result} for result in results]))
    assert kinds(outcomes) == ["masked"] * 6 + ["ok"] * 4
    assert outcomes[1].failure.result == {"do": "echo", "reward": math.inf}
