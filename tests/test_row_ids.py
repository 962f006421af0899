"""Outcomes' ids, and what timeouts say on the fake."""

import pickle
import random
import re
import threading

import shardgym as sg
from tests.envs import config, numbered, shard
from tests.pools.on_the_fake import copy_of
from tests.waiting import either, line_of

AWAITING = config(shard(entrypoint="tests.waiting:Awaiting"), max_in_flight=1)


def test_no_two_outcomes_share_an_id_and_a_failure_has_its_outcomes(cluster):
    outcomes = []
    rows = [{"way": None}, {"way": "raise"}, {"way": threading.Lock()}]
    with sg.build_sharded_gym_actors(AWAITING, cluster=cluster) as gym, copy_of(gym) as copy:
        for holder in (gym, gym, copy):
            random.seed(0)
            outcomes += holder.run_rollouts(rows)
            outcomes += [each for group in holder.run_groups(rows, repeats=3) for each in group.outcomes]
            outcomes += holder.submit(rows[1], repeats=2).result().outcomes
            with holder.episode({}) as episode:
                outcomes += [episode.reset(), *(episode.step(row["way"]) for row in rows)]
    with sg.WorkerPool(either, workers=1, cluster=cluster) as pool, pool.lease() as worker:
        outcomes += [worker.run(row["way"]) for row in rows]
    with sg.WorkerPool(either, workers=1, cluster=cluster) as pool:
        outcomes += pool.map(row["way"] for row in rows)
        outcomes += [pool.submit(row["way"]).result() for row in rows]
    assert len({outcome.id for outcome in outcomes}) == len(outcomes) == 63
    for outcome in outcomes:
        assert (
            re.fullmatch("[0-9a-f]{16}", outcome.id) and pickle.loads(pickle.dumps(outcome)).id == outcome.id
        )
        assert outcome.ok or str(outcome.failure).endswith(f" [{outcome.id}]")


def test_a_retry_keeps_the_id(cluster, monkeypatch):
    logged = []
    monkeypatch.setattr(
        "shardgym.testing.fake_worker.FakeWorker.log_failure", lambda _, key, *rest: logged.append(key)
    )
    with sg.build_sharded_gym_actors(config(), cluster=cluster) as gym:
        (outcome,) = gym.run_rollouts(numbered(1, do="crash"), retries=1)
    assert outcome.attempts == 2 and logged == [int(outcome.id, 16)] * 2


def test_an_outcome_made_by_hand_or_by_an_earlier_release_has_none():
    old = sg.Outcome(3, None, sg.Failure("error", "bad"), "math", 0, "route", 1.5, 2)
    assert old.id is None
    del old._key, vars(old.failure)["id"]
    loaded = pickle.loads(pickle.dumps(old))
    assert (loaded.id, loaded.failure.id, str(loaded.failure)) == (None, None, "error: bad")


def test_a_timeout_says_its_line_at_no_cost_in_time(cluster):
    with sg.build_sharded_gym_actors(AWAITING, cluster=cluster) as gym:
        began = cluster.now
        (outcome,) = gym.run_rollouts([{"way": "gather"}], timeout=10)
        assert f"It was at {line_of('gather')}_child. Raise" in outcome.failure.message
        assert cluster.now - began < 10.1
    with sg.WorkerPool(either, workers=1, timeout=10, cluster=cluster) as pool:
        assert line_of("await") in pool.submit({"async": "await"}).result().failure.message


def test_a_deadline_says_whether_the_row_had_reached_a_replica(cluster):
    with sg.build_sharded_gym_actors(AWAITING, cluster=cluster) as gym:
        outcomes = sorted(gym.run_rollouts([{"way": "await"}] * 2, deadline=5), key=lambda each: each.index)
    sent, queued = (outcome.failure.message for outcome in outcomes)
    assert "It was on its replica" in sent and "still waiting for a replica" in queued
