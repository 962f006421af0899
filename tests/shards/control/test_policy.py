"""Pauses on the fake, where an hour takes no time."""

import asyncio
import pickle

import pytest

import shardgym as sg
from shardgym.errors import ClosedError
from tests.envs import config, kinds, numbered, shard


@pytest.fixture
def gym(cluster):
    with sg.build_sharded_gym_actors(config(shard(replicas=2)), cluster=cluster) as gym:
        yield gym


def phases(gym):
    return {status.phase for status in gym.status()}


def test_a_running_rows_deadline_stands_still(cluster, gym):
    stream = gym.run_rollouts([{}, {"sleep": 100}, {"sleep": 1000}], timeout=30)
    first = next(stream)
    with gym.paused():
        cluster.advance(90)
    assert kinds([first, *stream]) == ["ok", "ok", "timeout"]
    assert cluster.now < 130


def test_pauses_of_several_holders_overlap(cluster, gym):
    with pickle.loads(pickle.dumps(gym)) as copy:
        with copy.paused():
            with gym.paused():
                pass
            cluster.advance(5)
            assert phases(gym) == {"paused"}
        assert kinds(copy.run_rollouts(numbered(4))) == ["ok"] * 4


def test_a_copy_that_is_shut_down_ends_its_pause(gym):
    copy = pickle.loads(pickle.dumps(gym))
    block = copy.paused()
    block.__enter__()
    copy.shutdown()
    assert kinds(gym.run_rollouts(numbered(4))) == ["ok"] * 4
    block.__exit__()


def test_a_pause_whose_beacon_dies_warns_and_the_next_one_holds(cluster, gym, caplog):
    with pickle.loads(pickle.dumps(gym)) as copy:
        with copy.paused():
            borrower = copy._borrower
            cluster.portal.run(borrower._cluster.kill(cluster.portal.run(borrower._beacon.light())))
            cluster.advance(5)
            assert "its holder has gone" in caplog.text
        with copy.paused():
            cluster.advance(5)
            assert phases(gym) == {"paused"}


def test_a_cancelled_row_that_waits_out_a_pause_does_not_cost_the_worker(cluster):
    async def run(row):
        try:
            await asyncio.sleep(row["sleep"])
        except asyncio.CancelledError:
            await asyncio.sleep(600)

    cluster.host("env", run=run)
    with sg.build_sharded_gym_actors(config(), cluster=cluster) as gym:
        stream = gym.run_rollouts([{"sleep": 1}, {"sleep": 1000}], timeout=30)
        next(stream)
        with gym.paused():
            stream.close()
            cluster.advance(610)
        assert gym.status()[0].restarts == 0


def test_a_gated_policy_may_be_down_in_a_pause_and_move_but_a_service_beside_it_is_watched(cluster):
    health, sandbox = "http://old:8000/health", "http://old:8000/sandbox/health"
    well = {health, sandbox}
    for url in (health, sandbox):
        cluster.serve(url, lambda now, url=url: (200 if url in well else 503, {}))
    services = [{"name": "policy", "url": health}, {"name": "sandbox", "url": sandbox}]
    cfg = config(external_service_readiness={"services": services})
    with sg.build_sharded_gym_actors(cfg, base_urls=["http://old:8000/v1"], cluster=cluster) as gym:
        stream = gym.run_rollouts([{}, {"sleep": 20}])
        next(stream)
        with gym.paused():
            well.remove(health)
            cluster.advance(10)
            gym.set_policy("http://new:8000/v1")
        assert next(stream).ok
        cluster.kill_actor("env")
        cluster.advance(60)
        assert kinds(gym.run_rollouts(numbered(2), timeout=10)) == ["ok"] * 2
        well.remove(sandbox)
        assert next(gym.run_rollouts([{}], timeout=10)).failure.type_name == "ServiceDown"


def test_a_replica_that_restarts_during_a_pause_is_paused(cluster, gym):
    with gym.paused():
        cluster.kill_actor("env")
        cluster.advance(60)
        assert [(status.restarts, status.phase) for status in gym.status()] == [(1, "paused"), (0, "paused")]
    cluster.advance(1)
    assert phases(gym) == {"serving"}


def test_a_frozen_replica_does_not_hold_up_a_pause(cluster, gym):
    cluster.freeze_actor("env")
    with gym.paused():
        assert cluster.now < 60
    assert kinds(gym.run_rollouts(numbered(4), retries=1)) == ["ok"] * 4


def test_rows_that_are_awaited_inside_a_pause_fail_after_its_timeout(cluster, gym):
    with gym.paused(timeout=100):
        outcomes = list(gym.run_rollouts(numbered(3), timeout=10))
    assert {(out.failure.kind, out.failure.type_name) for out in outcomes} == {("crashed", "PolicyPaused")}
    assert 100 <= cluster.now < 130
    assert kinds(gym.run_rollouts(numbered(3))) == ["ok"] * 3


def test_an_error_in_the_block_ends_the_pause(gym):
    async def update():
        async with gym.paused():
            raise OSError("the weights are gone")

    with pytest.raises(OSError, match="weights"):
        asyncio.run(update())
    assert kinds(gym.run_rollouts(numbered(2))) == ["ok"] * 2


def test_bad_arguments_and_closed_shards_are_refused(gym):
    for urls in ([], ["localhost:8000"], None):
        with pytest.raises(sg.ShardConfigError, match="base_urls"):
            gym.set_policy(urls)
    with pytest.raises(sg.ShardConfigError, match="timeout"):
        gym.paused(timeout=-1)
    with gym.paused():
        gym.shutdown()
    for call in (gym.paused, lambda: gym.set_policy("http://policy/v1")):
        with pytest.raises(ClosedError):
            call()
