"""A pool's supervision, on the fake cluster."""

import gc
import weakref

import psutil
import pytest

import shardgym as sg
from shardgym.testing import FakeCluster
from tests.envs import AsyncEnv, by_index, kinds, numbered


def restarts(pool):
    return [worker.restarts for worker in pool.status()]


def test_a_hang_and_a_crash_each_cost_one_item_and_one_worker(cluster):
    with sg.WorkerPool(AsyncEnv, 2, timeout=600, cluster=cluster) as pool:
        outcomes = pool.map([{"sleep": 1e6}, {"do": "crash"}, *numbered(10, sleep=1)])
        assert kinds(outcomes) == ["timeout", "crashed"] + ["ok"] * 10
        assert 600 <= outcomes[0].seconds < 601 and "SIGSEGV" in outcomes[1].failure.message
        cluster.advance(1)
        assert sum(restarts(pool)) == 2


@pytest.mark.parametrize(("fault", "seconds"), [("kill_worker", 1), ("kill_actor", 1), ("freeze_actor", 32)])
def test_a_loss_fails_the_running_item_alone(cluster, fault, seconds):
    with sg.WorkerPool(AsyncEnv, 1, timeout=600, cluster=cluster) as pool:
        began = cluster.now
        cluster.after(5, lambda: getattr(cluster, fault)("AsyncEnv"))
        assert kinds(pool.map([{"sleep": 500}, *numbered(3)])) == ["crashed", "ok", "ok", "ok"]
        assert cluster.now - began < 5 + seconds and restarts(pool) == [1]


def test_the_items_of_a_batch_that_a_lost_actor_held_run_again(cluster):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        pool.map(numbered(50, sleep=0.01))
        cluster.after(0.1, lambda: cluster.kill_actor("AsyncEnv"))
        outcomes = pool.map(numbered(100, sleep=0.01))
    assert kinds(outcomes) == ["ok"] * 100 and {outcome.attempts for outcome in outcomes} == {1, 2}


def test_a_pool_on_the_fake_leaves_no_file_open(cluster):
    gc.collect()
    before = psutil.Process().num_fds()
    sg.WorkerPool(abs, 10, cluster=cluster).shutdown()
    gc.collect()
    assert psutil.Process().num_fds() < before + 10


def test_ctrl_c_in_submit_does_not_keep_the_pool_alive(cluster):
    def interrupt(row):
        raise KeyboardInterrupt

    pool = sg.WorkerPool(abs, cluster=cluster)
    supervisor, pool._engine.queue.put = pool._engine, interrupt
    with pytest.raises(KeyboardInterrupt):
        pool.submit(1)
    pool.shutdown()
    pool = weakref.ref(pool)
    gc.collect()
    assert pool() is None and not supervisor.ledger.open_rows()


def test_what_cannot_be_iterated_is_refused_at_the_call(cluster):
    with sg.WorkerPool(abs, cluster=cluster) as pool, pytest.raises(TypeError, match="not iterable"):
        pool.imap_unordered(3)


def test_a_worker_moves_off_a_lost_node():
    cluster = FakeCluster([{"CPU": 1}] * 3)
    with sg.WorkerPool(AsyncEnv, 2, cluster=cluster) as pool:
        lost = pool.status()[0].node_id
        cluster.after(5, lambda: cluster.kill_node(lost))
        assert sorted(kinds(pool.map(numbered(30, sleep=2)))) == ["crashed"] + ["ok"] * 29
        assert {worker.node_id for worker in pool.status()} == set(cluster.node_ids) - {lost}
    assert cluster.is_empty()


def test_items_fail_while_no_worker_starts_and_run_once_one_does(cluster):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool:
        cluster.fail_start("AsyncEnv", OSError("the licence server is away"), times=8)
        _, stranded = by_index(pool.map([{"do": "crash"}, {}]))
        assert "licence server" in stranded.failure.message and pool.status()[0].state == "down"
        cluster.advance(60)
        assert kinds(pool.map([{}])) == ["ok"]


def test_a_slow_start_ends_at_its_deadline(cluster):
    cluster.delay_start("AsyncEnv", 1e6)
    with pytest.raises(sg.WorkerStartError, match=r"start_timeout \(300 s\)"):
        sg.WorkerPool(AsyncEnv, 2, cluster=cluster)
    assert 300 < cluster.now < 302


def test_waits_for_a_leased_worker_end_at_their_deadline(cluster):
    with sg.WorkerPool(AsyncEnv, 1, cluster=cluster) as pool, pool.lease() as worker:
        with pytest.raises(sg.PoolTimeoutError, match="600 s"), pool.lease():
            pass
        assert "never started" in pool.submit({}).result().failure.message
        assert 1200 <= cluster.now < 1210 and worker.run({"n": 1}).value["reward"] == 1


def test_a_pool_that_can_never_fit_is_refused_and_one_that_waits_gets_its_room():
    cluster = FakeCluster([{"CPU": 2}])
    with pytest.raises(sg.CPUCapacityError, match="can never fit"):
        sg.WorkerPool(AsyncEnv, 3, cluster=cluster)
    cluster.occupy(cluster.node_ids[0], cpus=1, seconds=200)
    with pytest.raises(sg.PoolTimeoutError, match="not ready in 180 s"):
        sg.WorkerPool(AsyncEnv, 2, cluster=cluster)
    assert cluster.is_empty()
    with sg.WorkerPool.from_config(AsyncEnv, sg.CPUResourcesConfig(num_workers=2), cluster=cluster) as pool:
        assert kinds(pool.map([{}])) == ["ok"] and 200 < cluster.now < 205


def test_a_pool_waits_for_an_autoscaler():
    cluster = FakeCluster([{"CPU": 1}], autoscaling=True)
    cluster.after(100, lambda: cluster.add_node({"CPU": 8}))
    with sg.WorkerPool(AsyncEnv, 4, cluster=cluster) as pool:
        assert len(pool.status()) == 4 and 100 < cluster.now < 105
