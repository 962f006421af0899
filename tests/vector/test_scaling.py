"""Vector envs on a shard that is scaled, on the fake cluster."""

import pytest

import shardgym as sg
from tests.vector.envs import COUNT
from tests.vector.support import on_fake


def observed(env):
    return env.step([COUNT] * env.num_envs)[0].ravel().tolist()


def test_an_open_vector_env_keeps_its_replicas_and_a_new_one_uses_those_there_are():
    with on_fake("Obedient", num_envs=3, placement_strategy="PACK") as (gym, cluster):
        env = gym.vector_env("envs")
        env.reset(seed=0)
        gym.scale("envs", 5)
        gym.scale("envs", 2)
        with pytest.raises(sg.ShardSetupError, match="still has vector envs"):
            gym.scale("envs", 1, timeout=5)
        assert observed(env) == [1, 1, 1]
        env.close()

        gym.scale("envs", 5)
        cluster.delay_start("envs", 1000)
        cluster.kill_actor("envs", 0)
        cluster.advance(5)
        gym.scale("envs", 4)
        env = gym.vector_env("envs")
        env.reset(seed=0)
        assert observed(env) == [1, 1, 1]
        env.close()
