"""Copies of a pool, on the fake cluster."""

import asyncio
import gc
import itertools
import pickle
from concurrent import futures as concurrent

import pytest
from pytest import approx

import shardgym as sg
from shardgym.cluster.protocol import ActorLostError
from shardgym.pools.sharing.broker import Broker
from shardgym.runtime.beacon import Beacon
from shardgym.testing import FakeCluster
from tests.envs import AsyncEnv, kinds, numbered
from tests.pools.on_the_fake import copy_of, results, seen_after, submit_all, time_stands_still
from tests.runtime import test_stream_contract as streams
from tests.support import eventually

HANG = {"sleep": 1e6}


@pytest.fixture
def start(cluster):
    """An owner and connected copies."""
    pools = []

    def start(workers, copies=1, **options):
        pools.append(owner := sg.WorkerPool(AsyncEnv, workers, 1000, cluster=cluster, **options))
        pools.extend(copy_of(owner) for _ in range(copies))
        cluster.advance(1)
        return pools

    yield start
    for pool in reversed(pools):
        pool.shutdown()


def live_actors(cluster, factory):
    return [a for a in cluster._world.actors.values() if a.spec.factory is factory and a.error is None]


def fall_silent(copy):
    """On the loop: as when the copy's process dies, or holds the GIL."""
    copy._engine._tasks.cancel()


def speak_again(copy):
    copy._engine._tasks.keep_running(copy._engine._serve)


def states(pool):
    return [worker.state for worker in pool.status()]


def end_of(outcome):
    return outcome.queued_seconds + outcome.seconds


class TestStreamsOfACopy(streams.Contract):
    NAME = "pool on the fake"

    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls):
        with streams.start(cls.NAME) as engine, copy_of(engine.owner) as copy:
            yield streams.Engine(
                cls.NAME, copy, copy.imap_unordered, copy.aimap_unordered, engine.loop_thread
            )


def test_a_copy_runs_items_in_every_form_and_under_their_limits(start):
    _, copy = start(2)
    assert kinds(copy.map([HANG, {"do": "crash"}, {"do": "raise"}, {}], timeout=5)) == [
        "timeout",
        "crashed",
        "error",
        "ok",
    ]
    assert copy.submit(HANG).result().seconds == approx(1000, abs=1)
    assert asyncio.run(copy.asubmit({"n": 3})).value["reward"] == 3
    assert kinds(asyncio.run(copy.amap(numbered(50)))) == ["ok"] * 50


def test_a_copy_sees_the_workers_as_they_are_now(cluster, start):
    owner, copy = start(2)
    owner.map([{"do": "crash"}])
    cluster.advance(1)
    assert copy.status() == owner.status() and sum(worker.restarts for worker in copy.status()) == 1


def test_a_copys_future_can_be_cancelled_until_its_item_starts(cluster, start, tmp_path):
    _, copy = start(1, init_kwargs={"folder": str(tmp_path)})
    with time_stands_still(cluster):
        futures = [copy.submit(item) for item in numbered(4, sleep=10)]
        cancelled = seen_after(cluster, 5, lambda: [futures[n].cancel() for n in (0, 1, 3)])
    assert not concurrent.wait(futures).not_done
    assert cancelled == [[False, True, True]]
    assert {path.name for path in tmp_path.glob("began-*")} == {"began-0", "began-2"}


def test_leaving_a_copys_loop_drops_what_it_has_queued_with_the_owner(cluster, start, tmp_path):
    owner, copy = start(1, init_kwargs={"folder": str(tmp_path)})
    copy.map([{}] * 100)  # From here on it sends far ahead.
    stream = copy.imap_unordered(numbered(1000, sleep=10))
    next(stream)
    stream.close()
    cluster.advance(100)
    assert len(list(tmp_path.glob("began-[0-9]*"))) == 2 and states(owner) == ["idle"]


def test_a_lone_holder_gets_every_worker(cluster, start):
    for pool in start(4, copies=2):
        (futures,) = submit_all(cluster, (pool, numbered(40, sleep=1)))
        assert max(map(end_of, results(futures))) == approx(10)


@pytest.mark.parametrize("hog", [0, 1], ids=["the owner", "a copy"])
@pytest.mark.parametrize("workers", [1, 4])
def test_a_long_queue_does_not_hold_up_a_short_one(cluster, start, workers, hog):
    pools = start(workers)
    short = seen_after(cluster, 20.5, lambda: [pools[1 - hog].submit(item) for item in numbered(8, sleep=1)])
    (long,) = submit_all(cluster, (pools[hog], numbered(400, sleep=1)))
    assert max(map(end_of, results(long))) == approx(408 / workers)
    assert max(map(end_of, results(short[0]))) <= 1 + 8 * 2 / workers


@pytest.mark.parametrize("workers", [1, 2, 6])
def test_holders_get_equal_time_whatever_their_items_cost(cluster, start, workers):
    costs = [0.02, 0.25, 1]
    pools = start(workers, copies=2)
    work = [(pool, numbered(round(10 * workers / s), sleep=s)) for pool, s in zip(pools, costs, strict=True)]
    for futures in submit_all(cluster, *work):
        used = sum(out.seconds for out in results(futures) if end_of(out) <= 24)
        assert used == approx(8 * workers, rel=0.15)


def test_holders_take_turns_at_leases(cluster, start):
    owner, copy = start(1)
    order = []

    async def hold(name, pool):
        async with pool.lease(wait_timeout=1e6) as worker:  # Time races on until the holder's first call.
            order.append(name)
            assert (await worker.arun({"sleep": 5})).ok

    async def main():
        with owner.lease(), time_stands_still(cluster):
            holds = [asyncio.create_task(hold(*who)) for who in [("owner", owner)] * 3 + [("copy", copy)] * 3]
            await asyncio.sleep(0)
            copy.status()  # The owner has heard all that came before this.
        await asyncio.gather(*holds)

    asyncio.run(main())
    assert order == ["copy", "owner"] * 3


def test_a_copys_lease_keeps_its_state_until_its_worker_ends(start):
    owner, copy = start(1)
    with copy.lease() as worker:
        assert worker.call("__setattr__", "port", 7).ok and worker.run({}).value["port"] == 7
        with pytest.raises(sg.PoolTimeoutError, match="all 1 are leased"), copy.lease(wait_timeout=3):
            pass
        assert [worker.run(HANG, timeout=1).failure.kind, worker.run({}).failure.kind] == [
            "timeout",
            "crashed",
        ]
    assert owner.submit({}).result().value["port"] is None


def test_calls_that_wait_on_a_lease_do_not_hold_up_the_copys_items(cluster, start):
    _, copy = start(2)

    async def main():
        async with copy.lease() as worker:
            with time_stands_still(cluster):
                calls = [asyncio.create_task(worker.arun({"sleep": 100})) for _ in range(10)]
                await asyncio.sleep(0)
                copy.status()  # The calls have gone to the owner.
                future = copy.submit({})
            assert future.result().queued_seconds == 0
            assert kinds(await asyncio.gather(*calls)) == ["ok"] * 10

    asyncio.run(main())


def test_a_copy_can_be_passed_on_and_outlived(start):
    _, first = start(1)
    with copy_of(first) as second:
        first.shutdown()
        assert kinds(second.map(numbered(3))) == ["ok"] * 3
    with pytest.raises(sg.ClosedError, match="This copy"):
        second.submit({})


def test_leaving_a_copys_block_waits_for_its_items_and_leaves_the_pool(cluster, start):
    owner, copy = start(1)
    with copy:
        (futures,) = submit_all(cluster, (copy, numbered(10, sleep=1)))
    assert kinds(results(futures)) == ["ok"] * 10 and kinds(owner.map([{}])) == ["ok"]


@pytest.fixture
def still(cluster):
    """Submit items without letting virtual time run on to their end."""

    def submit(pool, items):
        cluster.loop_thread.demand_time = lambda until: None
        futures = [pool.submit(item) for item in items]
        del cluster.loop_thread.demand_time
        cluster.advance(1)
        return futures

    return submit


def test_a_copys_shutdown_frees_its_workers_and_harms_nobody(cluster, start, still):
    owner, copy, other = start(3, copies=2)
    theirs, ours = still(other, [{"sleep": 50}]), still(copy, [HANG] * 20)
    assert [pool.metrics()["busy_workers"] for pool in (owner, copy, other)] == [0, 2, 1]
    copy.shutdown()
    assert kinds(results(ours)) == ["cancelled"] * 20 and states(copy) == ["stopped"] * 3
    cluster.advance(2)
    assert sorted(states(owner)) == ["busy", "idle", "idle"]
    cluster.advance(50)
    assert [(out.ok, out.attempts) for out in results(theirs)] == [(True, 1)]


def test_a_copy_that_is_collected_lets_go(cluster, start):
    (owner,) = start(1, copies=0)
    copy = copy_of(owner)
    with copy.lease():
        assert live_actors(cluster, Beacon)
    del copy
    gc.collect()
    eventually(lambda: not live_actors(cluster, Beacon) and len(owner._engine.queue.turns.shares) == 1)


def test_a_dead_copy_gives_up_its_workers_to_those_who_wait(cluster, start, still):
    owner, copy = start(2)
    still(copy, [HANG] * 10)
    cluster.loop_thread.call(lambda: fall_silent(copy))
    (futures,) = submit_all(cluster, (owner, numbered(2, sleep=100)))
    assert all(out.ok and out.queued_seconds < 8 for out in results(futures))
    cluster.advance(600)
    assert len(owner._engine.queue.turns.shares) == 1 and states(owner) == ["idle"] * 2


@pytest.mark.parametrize(("others_wait", "attempts"), [(False, 1), (True, 3)])
def test_a_copy_that_is_often_silent_gets_its_outcome(cluster, start, others_wait, attempts):
    owner, copy = start(1)
    ask = copy._engine._ask

    async def stall_first(seconds, method, *args):
        await asyncio.sleep(20 * (method == "receive_from_owner"))
        return await ask(seconds, method, *args)

    copy._engine._ask = stall_first
    others = numbered(200 * others_wait, sleep=1)
    ((future,), theirs) = submit_all(cluster, (copy, [{"sleep": 60}]), (owner, others))
    assert future.result().ok and future.result().attempts == attempts
    assert all(outcome.attempts == 1 for outcome in results(theirs))


def test_a_dead_copys_lease_ends_at_once(cluster, start):
    owner, copy = start(1)
    with copy.lease():
        cluster.advance(1)
        (beacon,) = live_actors(cluster, Beacon)
        cluster.loop_thread.call(lambda: (fall_silent(copy), beacon.die(ActorLostError("Its owner died."))))
        assert owner.submit({}).result().queued_seconds < 2


def test_a_copy_that_lost_its_connection_sends_its_items_again(cluster, start, still):
    _, copy = start(2)
    with copy.lease() as worker:
        futures = still(copy, numbered(10, sleep=5))
        cluster.loop_thread.call(lambda: (fall_silent(copy), speak_again(copy)))
        cluster.advance(100)
        assert "connection to the pool's owner" in worker.run({}).failure.message
    assert [out.value["reward"] for out in results(futures)] == list(range(10))
    assert [futures[n].result().attempts for n in (0, -1)] == [2, 1]


@pytest.mark.parametrize("wait", [False, True])
def test_the_owners_shutdown_ends_a_copys_items_and_leases_at_once(cluster, start, still, wait):
    owner, copy = start(2)
    late = pickle.dumps(owner)
    with copy.lease() as worker:
        futures = still(copy, [HANG] * 10)
        began = cluster.now
        owner.shutdown(wait)
        assert all(out.failure.kind == "cancelled" for out in results(futures))
        assert "owner has shut it down" in futures[0].result().failure.message and cluster.now - began < 1
        for use in (lambda: copy.map([{}]), lambda: worker.run({}), copy.lease):
            with pytest.raises(sg.ClosedError, match="owner has shut it down"):
                use()
    assert states(copy) == ["stopped"] * 2
    eventually(cluster.is_empty)
    with pickle.loads(late) as copy:
        assert states(copy) == ["stopped"] * 2
    with pytest.raises(sg.ClosedError):
        pickle.dumps(owner)


def test_a_copys_endless_stream_ends_loudly_with_the_owner(start):
    owner, copy = start(1)
    stream = copy.imap_unordered(itertools.repeat({"sleep": 1}))
    assert next(stream).ok
    owner.shutdown()
    with pytest.raises(sg.ClosedError, match="more still to come"):
        list(stream)


def test_a_copys_items_end_when_the_owners_node_is_lost(cluster, start, still):
    _, copy = start(1)
    futures = still(copy, [HANG] * 3)
    (broker,) = live_actors(cluster, Broker)
    cluster.kill_node(broker.node_id)
    cluster.advance(40)
    assert [future.result(10).failure.kind for future in futures] == ["cancelled"] * 3


def test_a_copy_does_not_wait_for_ever_on_an_owner_that_is_stuck(cluster, start):
    owner, copy = start(1)
    cluster.loop_thread.call(owner._engine._lender._tasks.cancel)
    assert states(copy) == ["idle"]
    with pytest.raises(sg.PoolTimeoutError, match="owner has not answered"), copy.lease(wait_timeout=5):
        pass
    (outcome,) = copy.map([{}])
    assert outcome.failure.kind == "crashed" and "has not answered for 600 s" in outcome.failure.message


def test_a_pool_that_was_passed_on_lives_without_a_reference():
    copy = copy_of(sg.WorkerPool(abs, cluster=(cluster := FakeCluster())))
    gc.collect()
    assert copy.submit(-1).result().value == 1
    copy.shutdown()
    assert not cluster.is_empty()


def test_a_local_pool_says_how_to_share_one():
    with (
        sg.WorkerPool.local(abs, 1) as pool,
        pytest.raises(TypeError, match=r"WorkerPool\(\.\.\.\) in place"),
    ):
        pickle.dumps(pool)
