"""The limit on one row or result. On the fake it is scaled down."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest

import shardgym as sg
from shardgym import shipping
from shardgym.outcome import Failure
from tests.envs import by_index, kinds
from tests.pools.on_the_fake import copy_of
from tests.sized_envs import Sized, SyncSized, build

LIMIT = 2**20
OVER, UNDER = 2 * LIMIT, LIMIT - 1000
ROWS = [{"blob": bytes(OVER)}, {"result": OVER}, {"result": OVER, "reward": None}]
FITS = {"blob": bytes(UNDER), "result": UNDER}


@pytest.fixture
def scaled_down(monkeypatch):
    monkeypatch.setattr(shipping, "MOST_VALUE_BYTES", LIMIT)


def refused(outcome):
    """What was too large."""
    assert (outcome.failure.kind, outcome.failure.type_name) == ("error", "TooLargeError")
    words = r"The (.*) takes at least 3 MiB when pickled, and the limit is 1 MiB\. Put large data in a file"
    return re.match(words, outcome.failure.message)[1]


@pytest.mark.parametrize("kind", ["Sized", "SyncSized"])
def test_a_row_or_result_over_the_limit_fails_alone(cluster, scaled_down, kind):
    with build(cluster, kind) as gym:
        *over, fits = by_index(gym.run_rollouts([*ROWS, FITS], group_size=4))
        assert list(map(refused, over)) == ["row", "result", "result"] and fits.value["got"] == UNDER
        assert list(map(refused, gym.submit(ROWS[0], repeats=2).result().outcomes)) == ["row"] * 2
        assert refused(gym.verify([{}], ["x" * OVER])[0]) == "row"
        assert gym.status()[0].restarts == 0


def test_the_limit_is_on_what_postprocess_gives(cluster, scaled_down):
    with build(cluster, postprocess=lambda row, result: bytes(row["then"])) as gym:
        shrunk, grown = by_index(gym.run_rollouts([{"result": OVER, "then": 1}, {"then": OVER}]))
    assert shrunk.ok and refused(grown) == "result"


def test_an_episode_goes_on_after_a_call_over_the_limit(cluster, scaled_down):
    with build(cluster) as gym, gym.episode(FITS) as episode:
        assert refused(gym.episode(ROWS[0]).reset()) == "row" and episode.reset().ok
        calls = [episode.step(ROWS[0]), episode.step(ROWS[1]), episode.call("make", OVER)]
        assert list(map(refused, calls)) == ["call's input", "result", "result"]
        assert len(episode.step(FITS).value[0]) == UNDER


@pytest.mark.parametrize("holder", [lambda pool: pool, copy_of], ids=["owner", "copy"])
def test_a_pools_item_or_result_over_the_limit_fails_alone(cluster, scaled_down, holder):
    with sg.WorkerPool(Sized, 1, cluster=cluster) as owner, holder(owner) as pool:
        *over, fits = pool.map([*ROWS, FITS])
        assert list(map(refused, over)) == ["item", "result", "result"] and fits.value["got"] == UNDER
        assert refused(pool.submit(ROWS[0]).result()) == "item"
        with pool.lease() as worker:
            calls = [worker.run(ROWS[0]), worker.call("make", 1, bytes(OVER)), worker.call("make", OVER)]
            assert list(map(refused, calls)) == ["item", "call's input", "result"] and worker.run(FITS).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(64 * LIMIT),
        lambda: np.zeros((8 * 1024, 1024), order="F"),
        lambda: [bytes([n]) * (LIMIT // 4) for n in range(256)],
        lambda: [lambda: None, bytes(64 * LIMIT)],
    ],
    ids=["bytes", "array", "many parts", "with a closure"],
)
def test_a_value_is_refused_before_it_is_copied(scaled_down, make):
    value = make()
    tracemalloc.start()
    try:
        with pytest.raises(shipping.TooLargeError):
            shipping.dumps(value, "row")
        assert tracemalloc.get_traced_memory()[1] < 4 * LIMIT
    finally:
        tracemalloc.stop()
    assert pickle.loads(shipping.dumps([1], "row")) == [1]


def test_a_huge_failure_keeps_its_ends(cluster):
    with build(cluster) as gym:
        (outcome,) = gym.run_rollouts([{"raises": 10**6}])
    failure = outcome.failure
    assert re.fullmatch(r"first [word ]+\[4,9\d\d,\d+ characters left out\][word ]+last", failure.message)
    assert len(failure.traceback) < 100_000 and "sized_envs.py" in failure.traceback


def test_a_long_failure_is_cut_between_words_so_that_secrets_are_still_found():
    message = Failure.from_exception(ValueError("sk-0123456789 " * 10**5)).message
    assert {word for word in message.split() if re.fullmatch(r"[sk\d-]+", word)} == {"sk-0123456789"}


def at_the_limit():
    size = shipping.MOST_VALUE_BYTES - 1000
    return [{"blob": bytes(size), "result": size}, {"result": size + 2000}], size


def test_the_largest_item_and_result_fit_a_pool_with_its_default_memory():
    rows, size = at_the_limit()
    with sg.WorkerPool.local(SyncSized, 1) as pool:
        outcomes = pool.map(rows)
    assert kinds(outcomes) == ["ok", "error"] and "limit is 256 MiB" in outcomes[1].failure.message
    assert outcomes[0].value["got"] == len(outcomes[0].value["blob"]) == size


def test_the_largest_row_and_result_cross_real_ray(ray_cluster):
    rows, size = at_the_limit()
    with build(kind="SyncSized") as gym:
        outcomes = by_index(gym.run_rollouts(rows))
        assert kinds(outcomes) == ["ok", "error"] and gym.status()[0].restarts == 0
    assert outcomes[0].value["got"] == len(outcomes[0].value["blob"]) == size
