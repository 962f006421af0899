"""Queue time in outcomes, and `metrics()`, for a pool's owner and for a copy alike."""

import threading

import pytest
from pytest import approx

import shardgym as sg
from tests.envs import AsyncEnv, numbered
from tests.pools.on_the_fake import copy_of, results, submit_all, time_stands_still
from tests.support import eventually


@pytest.fixture(params=["owner", "copy"])
def pool(request, cluster):
    owner = sg.WorkerPool(AsyncEnv, 1, timeout=100, cluster=cluster)
    with owner, owner if request.param == "owner" else copy_of(owner) as pool:
        cluster.advance(1)
        yield pool


@pytest.mark.parametrize(("count", "seconds"), [(6, 10), (300, 0.01)], ids=["alone", "in batches"])
def test_an_item_has_waited_for_those_before_it(cluster, pool, count, seconds):
    (futures,) = submit_all(cluster, (pool, numbered(count, sleep=seconds)))
    assert [out.queued_seconds for out in results(futures)] == approx([n * seconds for n in range(count)])


def test_an_item_that_never_starts_has_waited_until_it_failed(pool):
    with pool.lease() as worker:
        (outcome,) = pool.map([{}])
        assert outcome.failure.kind == "timeout" and outcome.queued_seconds == approx(600, abs=2)
        assert worker.run({}).queued_seconds == 0


def test_metrics_count_the_outcomes_of_maps_and_submissions(cluster, pool):
    assert pool.metrics()["items"] == 0
    (futures,) = submit_all(cluster, (pool, [{"sleep": 2}, {"sleep": 1e6}, {"sleep": 4}]))
    results(futures)
    pool.map([{"do": "raise"}, {"do": "echo", "reward": None}])
    pool.submit(threading.Lock()).result()
    metrics = pool.metrics()
    failures = {key: count for key, count in metrics.items() if key.startswith("failures") and count}
    assert failures == {"failures": 4, "failures/timeout": 1, "failures/error": 2, "failures/masked": 1}
    assert [metrics[key] for key in ("items", "queue_depth", "restarts", "ready_workers")] == [6, 0, 1, 1]
    assert metrics["latency_p50_seconds"] == approx(4) and metrics["queued_max_seconds"] == approx(102, abs=1)


def test_metrics_give_the_depth_of_the_queue_without_what_was_cancelled(cluster, pool):
    with time_stands_still(cluster):
        futures = [pool.submit(item) for item in numbered(10, sleep=1)]
        assert futures[1].cancel() and futures[9].cancel()
        eventually(lambda: [pool.metrics()[key] for key in ("queue_depth", "busy_workers")] == [7, 1])
    results(futures[2:9])
    assert pool.metrics()["queue_depth"] == 0
