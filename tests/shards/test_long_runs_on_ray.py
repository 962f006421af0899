"""What the fake shows of restarts as a rate and of the limit on one value, on real Ray."""

import os
import signal
import time

import shardgym as sg
from shardgym.shipping import MOST_VALUE_BYTES
from tests.envs import by_index, config, kinds, shard
from tests.support import eventually, live_groups


class Sized:
    def run(self, row):
        return bytes(row.get("size", 0))


def kill_and_await(gym, replica, state, restarts):
    os.kill(gym.status()[replica].worker_pid, signal.SIGKILL)
    eventually(lambda: (gym.status()[replica].state, gym.status()[replica].restarts) == (state, restarts))


def test_a_death_outside_the_window_does_not_count(ray_cluster):
    with sg.build_sharded_gym_actors(config(max_restarts=1, restart_window=0.5)) as gym:
        for restarts in (1, 2):
            kill_and_await(gym, 0, "ready", restarts)
            assert kinds(gym.run_rollouts([{}])) == ["ok"]
            time.sleep(0.5)


def test_a_replica_that_is_given_up_frees_its_cpus(ray_cluster):
    import ray

    with sg.build_sharded_gym_actors(config(shard(replicas=2, actor_cpus=1), max_restarts=0)) as gym:
        kill_and_await(gym, 1, "failed", 0)
        eventually(lambda: len(live_groups()) == 1 and ray.available_resources().get("CPU") == 11)
        assert kinds(gym.run_rollouts([{}])) == ["ok"]


def test_a_row_or_result_over_the_limit_fails_alone(ray_cluster):
    rows = [{"blob": bytes(MOST_VALUE_BYTES + 1)}, {"size": MOST_VALUE_BYTES + 1}, {}]
    with sg.build_sharded_gym_actors(config(shard(entrypoint=f"{__name__}:Sized"))) as gym:
        outcomes = by_index(gym.run_rollouts(rows))
        assert [out.ok or out.failure.type_name for out in outcomes] == ["TooLargeError"] * 2 + [True]
        assert gym.status()[0].restarts == 0
