"""Pools and episodes behind links that are slow or cut."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import ray

import shardgym as sg
from tests.envs import kinds
from tests.sized_envs import Sized, build
from tests.support import eventually


@contextlib.contextmanager
def pool_on(hosts, name, workers):
    """The other hosts are full meanwhile."""
    others = [each for each in hosts.names if each != name]
    group = ray.util.placement_group(
        [{"CPU": hosts.cpus[each]} for each in others],
        bundle_label_selector=[{"host": each} for each in others],
    )
    try:
        assert group.wait(30)
        with sg.WorkerPool(Sized, workers) as pool:
            assert [worker.host for worker in pool.status()] == [name] * workers
            yield pool
    finally:
        ray.util.remove_placement_group(group)


def test_a_pools_large_items_and_results_cross_a_slow_link(hosts, monkeypatch):
    monkeypatch.setattr("shardgym.pools.slot._ANSWER_SECONDS", 2)
    rows = [{"blob": bytes(40_000_000)}, {"result": 40_000_000}, *[{"result": 10**7}] * 3]
    with pool_on(hosts, "node1", 2) as pool:
        hosts.slow("node1", 100)
        outcomes = pool.map(rows)
        assert [worker.restarts for worker in pool.status()] == [0, 0]
    assert kinds(outcomes) == ["ok"] * 5 and {outcome.attempts for outcome in outcomes} == {1}
    assert [out.value["got"] + len(out.value["blob"]) for out in outcomes] == [4 * 10**7] * 2 + [10**7] * 3


def test_a_cut_that_a_pool_gives_up_on_fails_no_item_and_the_old_worker_ends_with_it(hosts, monkeypatch):
    monkeypatch.setattr("shardgym.pools.slot._ANSWER_SECONDS", 2)
    with pool_on(hosts, "node1", 1) as pool, ThreadPoolExecutor() as threads:
        (old,) = pool.status()
        outcomes = threads.submit(pool.map, [{"sleep": 2}])
        eventually(lambda: pool.status()[0].state == "busy")
        time.sleep(0.5)
        hosts.cut("node1", "head")
        eventually(lambda: pool.status()[0].state == "starting")
        hosts.heal()
        eventually(lambda: not hosts.host_of(old.pid) and not hosts.host_of(old.host_pid), 10)
        assert [(outcome.ok, outcome.attempts) for outcome in outcomes.result()] == [(True, 2)]


def test_an_episodes_call_may_take_longer_to_send_than_its_timeout(hosts):
    with build(shard_keys={"nodes": {"host": "node1"}}) as gym, gym.episode({}, timeout=1) as episode:
        assert episode.reset().ok
        hosts.slow("node1", 100)
        assert episode.step({"blob": bytes(70_000_000)}).value[4] == {"got": 70_000_000}
        hosts.cut("node1", "head")
        failure = episode.step({}).failure
        hosts.heal()
    assert failure.kind == "crashed" and "its worker on node1 has been silent" in failure.message
