"""A pool whose hosts are cut off or slow, on the fake cluster."""

import logging
import math

import pytest

import shardgym as sg
from shardgym.cluster.protocol import ActorUnreachableError
from shardgym.pools.item import MOST_EXCUSED_LOSSES
from shardgym.pools.sharing import letters
from shardgym.pools.sharing.broker import Broker
from shardgym.runtime.calls import MOST_BATCH_BYTES
from shardgym.testing import FakeCluster
from tests.envs import AsyncEnv, kinds, numbered
from tests.pools.on_the_fake import copy_of, results, submit_all
from tests.sized_envs import Sized


def cut_again_and_again(cluster, node_id, seconds, times, gap_seconds):
    for number in range(times):
        cluster.after(2.5 + number * (seconds + gap_seconds), lambda: cluster.cut(node_id, seconds))


def test_short_cuts_cost_no_item_lease_or_worker(cluster):
    with sg.WorkerPool(AsyncEnv, 2, 600, pg_pack_strategy="STRICT_PACK", cluster=cluster) as pool:
        cut_again_and_again(cluster, pool.status()[0].node_id, 12, 4, 8)
        with pool.lease() as worker:
            outcomes = [*pool.map(numbered(10, sleep=4)), worker.run({"sleep": 30})]
            assert [worker.restarts for worker in pool.status()] == [0, 0]
    assert all(outcome.ok and outcome.attempts == 1 for outcome in outcomes)


@pytest.fixture
def impatient(monkeypatch):
    """A cut of 40 s is then one that a pool gives up on, and that the node survives."""
    monkeypatch.setattr("shardgym.pools.slot._ANSWER_SECONDS", 10)


def test_long_cuts_are_not_charged_to_the_item_that_they_strike(cluster, impatient, caplog):
    with sg.WorkerPool(AsyncEnv, 1, 600, cluster=cluster) as pool, caplog.at_level(logging.WARNING):
        host = pool.status()[0].host
        cut_again_and_again(cluster, host, 40, 5, 10)
        (outcome,) = pool.map([{"sleep": 100}])
        assert outcome.ok and outcome.attempts == 6 and pool.status()[0].state == "idle"
    assert f"Pool worker 0 on {host} was lost, and is replaced: The link to its host is cut" in caplog.text


def test_cuts_leave_an_item_its_tries_for_lost_workers(cluster, impatient):
    with sg.WorkerPool(AsyncEnv, 1, 600, cluster=cluster) as pool:
        cut_again_and_again(cluster, pool.status()[0].host, 40, 3, 10)
        # The first report comes after 20 ms. Until then the item is not known to have started.
        cluster.after(142.5, lambda: strike_as_it_begins(cluster, pool))
        (outcome,) = pool.map([{"sleep": 100}])
    assert outcome.ok and outcome.attempts == 5


def strike_as_it_begins(cluster, pool):
    if pool.status()[0].state == "busy":
        cluster.kill_actor("AsyncEnv")
    else:
        cluster.after(0.005, lambda: strike_as_it_begins(cluster, pool))


def test_a_call_that_ray_fails_once_the_link_is_back_is_a_cut_too(cluster):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        (host,) = cluster._world.actors.values()
        cluster.after(5, lambda: host.fail_calls(ActorUnreachableError("Connection reset by peer")))
        assert kinds(pool.map([{"sleep": 30}])) == ["ok"]


def test_an_item_whose_every_host_is_cut_off_does_not_run_for_ever(cluster, impatient):
    with sg.WorkerPool(AsyncEnv, 1, 600, cluster=cluster) as pool:
        cut_again_and_again(cluster, host := pool.status()[0].host, 40, MOST_EXCUSED_LOSSES + 1, 10)
        (outcome,) = pool.map([{"sleep": 100}])
        cluster.advance(60)
    assert outcome.failure.kind == "crashed" and f"on {host}" in outcome.failure.message
    assert outcome.attempts == MOST_EXCUSED_LOSSES + 1


def test_the_items_of_a_host_that_stays_cut_off_run_elsewhere():
    cluster = FakeCluster([{"CPU": 1}] * 3)
    with sg.WorkerPool(AsyncEnv, 2, cluster=cluster) as pool:
        lost = pool.status()[1].host
        cluster.after(5, lambda: cluster.cut(lost, math.inf))
        assert kinds(pool.map(numbered(100, sleep=2))) == ["ok"] * 100
        assert {worker.host for worker in pool.status()} == set(cluster.node_ids) - {lost}
    assert cluster.is_empty()


def test_a_worker_moves_on_to_a_node_that_has_come_back():
    cluster = FakeCluster([{"CPU": 1}] * 2)
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        for _ in range(4):
            cluster.kill_node(pool.status()[0].node_id)
            cluster.advance(60)
            cluster.add_node({"CPU": 1})
            assert kinds(pool.map([{}])) == ["ok"]
    assert cluster.is_empty()


def test_a_lease_that_is_cut_off_says_so(cluster, impatient):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        with pool.lease() as worker:
            cluster.cut(host := pool.status()[0].host, 40)
            failure = worker.run({}).failure
        assert (
            failure.kind == "crashed"
            and f"on {host} was lost. The link to its host is cut" in failure.message
        )
        assert kinds(pool.map([{}])) == ["ok"]


def test_no_number_of_deaths_ends_a_pool(cluster):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        for death in range(30):
            (cluster.kill_actor if death % 2 else cluster.kill_worker)("AsyncEnv")
            cluster.advance(10)
            assert kinds(pool.map([{}])) == ["ok"]
        assert pool.status()[0].restarts == 30


def test_a_failed_start_names_its_host(cluster):
    cluster.fail_start("AsyncEnv", ImportError("sympy"))
    with pytest.raises(sg.WorkerStartError, match=r"Pool worker 0 on node-\d did not start: .*sympy"):
        sg.WorkerPool(AsyncEnv, 1, cluster=cluster)


def test_a_transfer_that_takes_minutes_is_not_silence(cluster):
    with sg.WorkerPool(Sized, 1, 5, cluster=cluster) as pool:
        cluster.slow(pool.status()[0].node_id, 10_000)
        began = cluster.now
        outcomes = pool.map([{"blob": bytes(10**6), "result": 10**6}] * 2)
        assert cluster.now - began >= 400 and pool.status()[0].restarts == 0
    assert all(outcome.ok and outcome.attempts == 1 for outcome in outcomes)


def test_no_call_to_the_broker_carries_much_more_than_a_batch(cluster, monkeypatch):
    sizes, size = [], MOST_BATCH_BYTES // 4

    def weigh(name, letters_in):
        async def weighed(self, *args):
            answer = await method(self, *args)
            sizes.append(sum(map(letters.size_of, letters_in(args[-1], answer))))
            return answer

        method = getattr(Broker, name)
        monkeypatch.setattr(Broker, name, weighed)

    weigh("send_to_owner", lambda sent, _: sent)
    weigh("send_to_copies", lambda sent, _: [letter for mail in sent.values() for letter in mail])
    weigh("receive_from_owner", lambda _, got: got.letters if got else [])
    weigh("receive_from_copies", lambda _, got: [letter for mail in got.values() for letter in mail.letters])
    with sg.WorkerPool(Sized, 16, cluster=cluster) as owner:
        copies = [copy_of(owner) for _ in range(2)]
        rows = [{"blob": bytes(size), "result": size, "sleep": 1}] * 10
        for futures in submit_all(cluster, *((copy, rows) for copy in copies)):
            assert all(outcome.value["got"] == size for outcome in results(futures))
        for copy in copies:
            copy.shutdown()
    assert MOST_BATCH_BYTES <= max(sizes) < 1.3 * MOST_BATCH_BYTES
