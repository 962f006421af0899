"""Lost replicas, on the fake cluster."""

import pickle

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import shardgym as sg
from shardgym.vector.errors import ReplicaLostError
from tests.vector.envs import COUNT, END, FAKE_CRASH
from tests.vector.support import on_fake

GO = [COUNT] * 5
SECOND = [False, False, False, True, True]


def started(gym, **options):
    """A vector env whose envs all observe 2. Replica 1 holds the last two."""
    env = gym.vector_env("envs", **options)
    env.reset(seed=0)
    env.step(GO), env.step(GO)
    return env


def seen(result):
    return result[0].ravel().tolist()


@pytest.mark.parametrize("fault", ["kill_worker", "kill_actor"])
def test_a_loss_raises_and_a_reset_recovers(fault):
    with on_fake("Obedient") as (gym, cluster):
        env = started(gym)
        getattr(cluster, fault)("envs", 1)
        with pytest.raises(ReplicaLostError, match=r"(?s)1 of 2.*envs/1 \(envs 3-4\).*reset\(\)") as caught:
            env.step(GO)
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, sg.ShardGymError) and error.env_indices == [3, 4]
        assert [(f.kind, f.shard, f.replica) for f in error.failures] == [("crashed", "envs", 1)]
        with pytest.raises(ResetNeeded, match="lost"):
            env.step(GO)
        with pytest.raises(ResetNeeded, match="for all envs"):
            env.reset(options={"reset_mask": np.array(SECOND)})
        assert seen(env.reset(seed=0)) == [0] * 5
        assert seen(env.step(GO)) == [1] * 5


def test_a_replica_that_has_already_been_replaced_is_still_a_loss():
    with on_fake("Obedient") as (gym, cluster):
        env, other = started(gym), started(gym)
        cluster.kill_worker("envs", 1)
        cluster.advance(60)
        assert [(s.state, s.restarts) for s in gym.status()] == [("ready", 0), ("ready", 1)]
        with pytest.raises(ReplicaLostError):
            env.step(GO)
        assert seen(other.reset()) == [0] * 5  # A full reset has nothing to lose.


def test_truncation_with_next_step_autoreset(caplog):
    with on_fake("Obedient") as (gym, cluster):
        env = started(gym, on_replica_lost="truncate")
        cluster.kill_worker("envs", 1)
        _, rewards, terminated, truncated, info = result = env.step(GO)
        assert seen(result) == [3, 3, 3, 2, 2] and rewards.tolist() == [1, 1, 1, 0, 0]
        assert not terminated.any()
        assert truncated.tolist() == info["replica_lost"].tolist() == info["_replica_lost"].tolist() == SECOND
        result = env.step(GO)
        assert seen(result) == [4, 4, 4, 0, 0] and not result[3].any() and result[4] == {}
        assert seen(env.step(GO)) == [5, 5, 5, 1, 1]
    assert "envs/1 (envs 3-4)" in caplog.text


def test_truncation_with_same_step_autoreset():
    with on_fake("Obedient") as (gym, cluster):
        env = started(gym, on_replica_lost="truncate", autoreset_mode=AutoresetMode.SAME_STEP)
        cluster.kill_worker("envs", 1)
        *_, truncated, info = result = env.step(GO)
        assert seen(result) == [3, 3, 3, 0, 0]
        assert truncated.tolist() == info["replica_lost"].tolist() == info["_final_obs"].tolist() == SECOND
        assert info["final_info"]["replica_lost"].tolist() == SECOND and info["final_obs"][4].tolist() == [2]
        assert seen(env.step(GO)) == [4, 4, 4, 1, 1]


def test_truncation_with_autoreset_disabled():
    with on_fake("Obedient") as (gym, cluster):
        env = started(gym, on_replica_lost="truncate", autoreset_mode=AutoresetMode.DISABLED)
        cluster.kill_worker("envs", 1)
        truncated = env.step(GO)[3]
        with pytest.raises(ResetNeeded, match=r"Envs \[3, 4\] have ended"):
            env.step(GO)
        assert seen(env.reset(options={"reset_mask": truncated})) == [3, 3, 3, 0, 0]
        assert seen(env.step(GO)) == [4, 4, 4, 1, 1]


def test_an_episode_that_had_ended_is_not_truncated_again():
    with on_fake("Obedient") as (gym, cluster):
        env = RecordEpisodeStatistics(gym.vector_env("envs", on_replica_lost="truncate"))
        env.reset()
        env.step([COUNT] * 4 + [END])
        cluster.kill_worker("envs", 1)
        result = env.step(GO)
        assert seen(result) == [2, 2, 2, 1, 0]
        assert result[4]["replica_lost"].tolist() == [False, False, False, True, False]
        assert list(env.return_queue) == [1, 1]


@pytest.mark.parametrize("found_by", ["masked reset", "call", "set_attr"])
def test_a_loss_that_is_found_between_steps_is_flagged_in_the_next(found_by):
    with on_fake("Obedient") as (gym, cluster):
        env = started(gym, on_replica_lost="truncate")
        cluster.kill_worker("envs", 1)
        lost = list(SECOND)
        if found_by == "masked reset":
            assert seen(env.reset(options={"reset_mask": np.arange(5) == 3})) == [2, 2, 2, 0, 2]
            lost[3] = False
        elif found_by == "call":
            with pytest.raises(ReplicaLostError, match="next step"):
                env.get_attr("count")
        else:
            env.set_attr("level", 1)
            assert env.get_attr("level") == (1,) * 5
        assert env.step(GO)[4]["replica_lost"].tolist() == lost


def test_a_step_is_never_replayed(tmp_path):
    diary = tmp_path / "diary"
    with on_fake("Obedient", 2, 2, {"diary": str(diary)}) as (gym, _):
        env = gym.vector_env("envs", on_replica_lost="truncate")
        env.reset()
        assert env.step([COUNT, FAKE_CRASH])[3].tolist() == [False, True]
        assert sorted(diary.read_text().splitlines()) == [f"step {COUNT}", f"step {FAKE_CRASH}"]


def test_new_envs_get_the_attributes_and_wrappers_of_the_lost_ones():
    def mark(env):
        env.marked = True
        return env

    with on_fake("Obedient") as (gym, cluster):
        env = started(gym, wrappers=[mark])
        env.set_attr("level", [1, 2, 3, 4, 5])
        cluster.kill_worker("envs", 1)
        env.reset()
        assert env.get_attr("level") == (1, 2, 3, 4, 5) and all(env.get_attr("marked"))
        assert gym.status()[1].restarts == 1


def test_a_replica_that_is_given_up_raises_even_when_truncating():
    with on_fake("Obedient", max_restarts=0) as (gym, cluster):
        env = started(gym, on_replica_lost="truncate")
        cluster.kill_worker("envs", 1)
        for attempt in (lambda: env.step(GO), env.reset, lambda: gym.vector_env("envs")):
            with pytest.raises(ReplicaLostError, match="(?s)for good.*max_restarts"):
                attempt()


def test_the_wait_for_a_replacement_has_a_deadline():
    with on_fake("Obedient", spinup_timeout=1e7) as (gym, cluster):
        env = started(gym, on_replica_lost="truncate", restart_timeout=0.5)
        cluster.delay_start("envs", 1e4)
        cluster.kill_worker("envs", 1)
        with pytest.raises(ReplicaLostError, match=r"restart_timeout \(0.5 s\)") as caught:
            env.step(GO)
        assert [failure.kind for failure in caught.value.failures] == ["timeout"]
        cluster.advance(1e4)
        assert seen(env.reset()) == [0] * 5
