"""`scale`, `restart` and `max_replicas` on real Ray."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardgym as sg
from tests.envs import config, kinds, numbered, shard
from tests.gym_support import ScriptedPolicy, example_rows, gym_config, gym_shard
from tests.shards.episodes.envs import build as build_episodes
from tests.support import all_gone, eventually, family

pytestmark = pytest.mark.usefixtures("ray_cluster")


def free_cpus():
    import ray

    return ray.available_resources().get("CPU")


def test_another_process_makes_it_grow_and_loses_no_row_while_it_restarts_and_shrinks(tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    def trainer(gym, enough):
        def rows():
            n = 0
            while not enough.exists():
                yield {"n": (n := n + 1), "sleep": 0.2}

        outcomes = list(gym.run_rollouts(rows()))
        gym.scale("env", 1)
        return [
            (out.ok and out.value["reward"] == out.index + 1, out.attempts, out.replica) for out in outcomes
        ]

    env = shard(max_replicas=2)
    with sg.build_sharded_gym_actors(config(env, max_in_flight=2, max_restarts=0)) as gym:
        result = trainer.remote(gym, tmp_path / "enough")
        eventually(lambda: [each.in_flight > 0 for each in gym.status()] == [True, True], 60)
        first, second = gym.status()
        processes = [*family(first.pid), *family(second.pid), first.pid, second.pid]
        assert first.node_id != second.node_id
        gym.restart("env", 0)
        eventually(lambda: gym.status()[0].in_flight)
        (tmp_path / "enough").touch()
        assert set(ray.get(result, timeout=60)) == {(True, 1, 0), (True, 1, 1)}
        assert [(each.replica, each.state, each.restarts) for each in gym.status()] == [(0, "ready", 1)]
        eventually(lambda: all_gone(processes) and free_cpus() == 11)


def test_rays_autoscaler_is_told_what_is_missing_and_the_shard_serves_meanwhile(ray_cluster, monkeypatch):
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    monkeypatch.setattr("shardgym.cluster.ray.state.autoscales", lambda: True)

    def demand():
        groups = get_cluster_status(ray_cluster.address).resource_demands.placement_group_demand
        return sum(each.bundle["CPU"] * each.count for group in groups for each in group.bundles_by_count)

    with ThreadPoolExecutor() as threads, sg.build_sharded_gym_actors(config()) as gym:
        others = ray.util.placement_group([{"CPU": 1}] * 11)
        try:
            assert others.wait(30)
            growing = threads.submit(gym.scale, "env", 3)
            eventually(lambda: demand() == 2)
            assert kinds(gym.run_rollouts(numbered(4))) == ["ok"] * 4 and not growing.done()
        finally:
            ray.util.remove_placement_group(others)
        growing.result(60)
        assert [each.state for each in gym.status()] == ["ready"] * 3


def test_restart_revives_a_replica_that_was_given_up():
    with sg.build_sharded_gym_actors(config(max_restarts=0)) as gym:
        os.kill(gym.status()[0].pid, signal.SIGKILL)
        eventually(lambda: gym.status()[0].state == "failed" and free_cpus() == 12)
        assert kinds(gym.run_rollouts([{}])) == ["crashed"]
        gym.restart("env")
        assert kinds(gym.run_rollouts([{}])) == ["ok"]


def test_shrinking_waits_for_an_open_episode():
    with build_episodes(replicas=2) as gym, ThreadPoolExecutor() as threads:
        with gym.episode({}) as one, gym.episode({"n": 5}) as other:
            assert (one.reset().replica, other.reset().replica) == (0, 1)
            with pytest.raises(sg.ShardSetupError, match="still has episodes"):
                gym.scale("env", 1, timeout=1)
            shrinking = threads.submit(gym.scale, "env", 1)
            eventually(lambda: gym.status()[1].phase == "draining")
            assert other.step(2).value[0] == 7 and not shrinking.done()
        shrinking.result(30)
        eventually(lambda: free_cpus() == 11)


@pytest.mark.nemo
def test_a_gym_replica_that_is_added_on_the_same_host_uses_the_policy_where_it_is_now():
    rows, cfg = example_rows("mcqa"), gym_config(gym_shard("mcqa", "mcqa"), placement_strategy="STRICT_PACK")
    with ScriptedPolicy() as new:
        with ScriptedPolicy() as old:
            gym = sg.build_sharded_gym_actors(cfg, base_urls=[old.url], model_name="m")
        with gym:
            gym.set_policy(new.url)
            gym.scale("mcqa", 2)
            outcomes = list(gym.run_rollouts(rows))
            assert kinds(outcomes) == ["ok"] * len(rows)
            assert Counter(out.replica for out in outcomes).keys() == {0, 1}
