"""Shards that follow their load, on the fake."""

import logging
import pickle

import shardgym as sg
from shardgym.testing import FakeCluster
from tests.envs import config, kinds, numbered, shard
from tests.shards.control.scaling import build, counts, free_cpus, outcomes_of, states, submit
from tests.shards.episodes.envs import build as build_episodes


def test_it_grows_for_any_holders_queue_and_shrinks_when_idle(cluster, hold):
    with build(cluster, most=5) as gym:
        free, holder = free_cpus(cluster), hold(gym)
        outcomes = list(holder.run_rollouts(numbered(200, sleep=2)))
        assert kinds(outcomes) == ["ok"] * 200 and counts(gym) == {"env": 5} and cluster.now < 70
        cluster.advance(50)
        assert counts(gym) == {"env": 5}
        cluster.advance(20)
        assert states(gym) == [(0, "ready", 0)] and free_cpus(cluster) == free


def test_it_grows_for_rows_that_wait_inside_a_replica(cluster):
    with build(cluster, most=3, max_in_flight=1) as gym:
        copies = [pickle.loads(pickle.dumps(gym)) for _ in range(6)]
        futures = [copy.submit({"sleep": 20}) for copy in copies]
        cluster.advance(10)
        assert counts(gym) == {"env": 3} and all(out.ok for out in outcomes_of(futures))


def test_it_grows_for_episodes_that_wait_for_room(cluster):
    keys = {"max_episodes": 1, "placement_strategy": "PACK"}
    with (
        build_episodes("AsyncCounter", cluster, 1, keys, {"max_replicas": 2}) as gym,
        gym.episode({}) as one,
        gym.episode({}, timeout=30) as other,
    ):
        assert [one.reset().replica, other.reset().replica] == [0, 1]


def test_a_pause_is_no_reason_to_grow_and_scale_sets_the_floor(cluster):
    with build(cluster, most=5) as gym:
        gym.scale("env", 2)
        with gym.paused():
            futures = submit(gym, 20)
            cluster.advance(100)
        assert all(out.ok for out in outcomes_of(futures))
        cluster.advance(500)
        assert counts(gym) == {"env": 2}


def test_starts_that_keep_failing_are_tried_ever_more_rarely(cluster, caplog):
    with build(cluster, most=2) as gym, caplog.at_level(logging.WARNING):
        cluster.fail_start("env", ImportError("sympy"))
        assert kinds(gym.run_rollouts(numbered(100, sleep=8))) == ["ok"] * 100
        assert len([r for r in caplog.records if "goes on with 1" in r.message and "sympy" in r.message]) == 4


def test_cpus_follow_the_load_from_one_shard_to_another_and_back():
    cluster = FakeCluster([{"CPU": 8}])
    shards = [shard(name, routes=[name], max_replicas=7) for name in "ab"]
    keys = {"placement_strategy": "PACK", "max_in_flight": 1}
    with sg.build_sharded_gym_actors(config(*shards, **keys), cluster=cluster) as gym:
        for busy, idle in ("ab", "ba", "ab"):
            began = cluster.now
            assert kinds(gym.run_rollouts(numbered(140, sleep=5), route=busy)) == ["ok"] * 140
            assert counts(gym) == {busy: 7, idle: 1} and cluster.now - began < 125
    assert cluster.is_empty()


def test_it_grows_while_one_replica_is_slow_to_restart(cluster):
    with build(cluster, 2, most=6) as gym:
        cluster.delay_start("env", 200)
        cluster.kill_actor("env", 1)
        cluster.advance(5)
        cluster.delay_start("env", 0)
        submit(gym, 200, sleep=2)
        cluster.advance(20)
        assert counts(gym) == {"env": 5}


def test_busy_extras_give_way_to_a_replica_that_has_lost_its_node():
    cluster = FakeCluster([{"CPU": 0}, {"CPU": 3}, {"CPU": 1, "labels": {"for": "b"}}])
    a = shard("a", max_replicas=3, nodes={"for": "!b"})
    keys = {"placement_strategy": "SPREAD", "max_in_flight": 1, "max_restarts": 1}
    with sg.build_sharded_gym_actors(config(a, shard("b"), **keys), cluster=cluster) as gym:
        futures = [gym.submit({"sleep": 2}, route="a") for _ in range(100)]
        cluster.advance(10)
        assert counts(gym) == {"a": 3, "b": 1}
        cluster.kill_node(gym.status()[-1].node_id)
        cluster.advance(30)
        assert counts(gym) == {"a": 2, "b": 1} and all(out.ok for out in outcomes_of(futures))


def test_idle_extras_give_way_to_a_shard_that_is_scaled_up():
    cluster = FakeCluster([{"CPU": 4}])
    cfg = config(shard("a", max_replicas=3), shard("b"), placement_strategy="PACK", max_in_flight=1)
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        list(gym.run_rollouts(numbered(20, sleep=2), route="a"))
        assert counts(gym) == {"a": 3, "b": 1}
        gym.scale("b", 3)
        assert counts(gym) == {"a": 1, "b": 3} and cluster.now < 40


def test_growth_leaves_room_for_cpu_pools():
    with build(FakeCluster([{"CPU": 4}]), most=4, cpu_pools={"judge": {"num_workers": 2}}) as gym:
        list(gym.run_rollouts(numbered(60, sleep=2)))
        assert counts(gym) == {"env": 2}


def test_a_cluster_that_can_never_hold_more_gets_one_warning_with_the_remedy(caplog):
    with build(FakeCluster([{"CPU": 8}]), most=2, placement_strategy="STRICT_SPREAD") as gym:
        list(gym.run_rollouts(numbered(100, sleep=8)))
    (warning,) = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "cannot have 2 replicas" in warning and "placement_strategy to PACK" in warning


def test_long_episodes_stop_neither_shrinking_nor_growing(cluster):
    keys = {"max_episodes": 4, "placement_strategy": "PACK", "rollout_timeout": 5}
    with build_episodes("AsyncCounter", cluster, 1, keys, {"max_replicas": 4}) as gym:

        def opened(count):
            episodes = [gym.episode({}, timeout=10) for _ in range(count)]
            assert all(episode.reset().ok for episode in episodes)
            return episodes

        first = opened(5)
        for episode in first[1:4]:
            episode.close()
        cluster.advance(100)  # The drain of one has failed by now.
        assert [(each.replica, each.phase) for each in gym.status()] == [(0, "serving"), (1, "serving")]
        for episode in (first[0], *opened(7)):
            episode.close()
        cluster.advance(300)
        assert states(gym) == [(1, "ready", 0)] and first[4].step(1).ok
