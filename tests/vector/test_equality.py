"""Whatever `SyncVectorEnv` gives, bit for bit."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeAwareObservation, TimeLimit
from gymnasium.wrappers import vector as wrappers
from hypothesis import given
from hypothesis import strategies as st

from shardgym.backends.gymnasium.wire import spread
from tests.vector import envs
from tests.vector.support import assert_identical, on_fake, run_side_by_side


def sync(env_id, count=5, options=None, **vector_options):
    return SyncVectorEnv([lambda: gymnasium.make(env_id, **(options or {}))] * count, **vector_options)


@pytest.fixture
def pair():
    options = {"render_mode": "rgb_array"}
    with on_fake("Moody", options=options) as (gym, _):
        yield gym.vector_env("envs"), sync("Moody-v0", options=options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["box", "discrete", "dict", "tuple", "text", "sequence"])
def test_each_space_in_each_mode_over_uneven_slices(kind, mode):
    with on_fake("Moody", 7, 3, {"kind": kind}) as (gym, _):
        ours = gym.vector_env("envs", autoreset_mode=mode)
        theirs = sync("Moody-v0", 7, {"kind": kind}, autoreset_mode=mode)
        assert isinstance(ours, VectorEnv)
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert (ours.num_envs, ours.metadata) == (7, theirs.metadata)
        assert run_side_by_side(ours, theirs, 25) > 10


@pytest.mark.parametrize("mode", ["NextStep", "same_step", "DISABLED"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_gymnasiums_own_envs(env_id, mode):
    options = {"max_episode_steps": 15}
    with on_fake(env_id, 3, 3, options) as (gym, _):
        ours = gym.vector_env("envs", autoreset_mode=mode)
        assert run_side_by_side(ours, sync(env_id, 3, options, autoreset_mode=ours.autoreset_mode), 40) >= 6


def test_messages_larger_than_the_sockets_buffers():
    with on_fake("Moody", 4, 1, {"kind": "large"}) as (gym, _):
        ours, theirs = gym.vector_env("envs"), sync("Moody-v0", 4, {"kind": "large"})
        assert_identical(ours.reset(seed=0), theirs.reset(seed=0))
        actions = np.ones((4, 400_000))
        assert_identical(ours.step(actions), theirs.step(actions))


def test_seed_lists_options_and_masks(pair):
    def both(**arguments):
        given_options = [dict(arguments.get("options", {})) for _ in pair]
        assert_identical(
            *(e.reset(**{**arguments, "options": o}) for e, o in zip(pair, given_options, strict=True))
        )
        assert_identical(*given_options)

    both(seed=[5, 1, 4, 2**70, 0], options={"hard": True})
    both(seed=[None, 9, None, None, None])
    both(seed=3, options={"reset_mask": np.array([True, False, False, False, False]), "hard": False})
    both()
    assert pair[0].np_random_seed == pair[1].np_random_seed == (3, 9, 4, 2**70, 0)
    assert [rng.random() for rng in pair[0].np_random] == [rng.random() for rng in pair[1].np_random]


def test_a_masked_reset_cancels_a_pending_autoreset(pair):
    ours, theirs = pair
    assert_identical(ours.reset(seed=0), theirs.reset(seed=0))
    resets = 0
    for _ in range(20):
        actions = theirs.action_space.sample()
        assert_identical(ours.step(actions), result := theirs.step(actions))
        if result[2].any():
            resets += 1
            assert_identical(*(env.reset(options={"reset_mask": result[2]}) for env in pair))
    assert resets > 3


@pytest.mark.parametrize(
    ("kind", "actions"),
    [
        ("discrete", [0, 1, 2, -1, 0]),
        ("discrete", np.arange(10, dtype=np.int8)[::2]),
        ("box", np.ones((5, 2, 3), np.float64)),
        ("tuple", ([0, 1, 2, 1, 0], np.zeros(5))),
    ],
)
def test_envs_get_actions_in_the_type_that_they_were_given(kind, actions):
    with on_fake("Moody", options={"kind": kind}) as (gym, _):
        ours, theirs = gym.vector_env("envs"), sync("Moody-v0", options={"kind": kind})
        ours.reset(seed=0), theirs.reset(seed=0)
        assert_identical(ours.step(actions), theirs.step(actions))


def test_call_attributes_and_render(pair):
    results = []
    for env in pair:
        env.reset(seed=0)
        env.set_attr("level", 2)
        shared = env.get_attr("level")
        env.set_attr("level", [1, 2, 3, 4, 5])
        step = env.step(np.zeros((5, 2, 3)))
        results.append((shared, step, env.call("add", 10), env.render(), env.render_mode))
        with pytest.raises(AttributeError, match="absent"):
            env.get_attr("absent")
    assert_identical(*results)
    assert pair[0].call("add", 1, name=100) == (102, 103, 104, 105, 106)
    run_side_by_side(*pair, 3)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vector_wrappers(mode):
    def wrap(env):
        env = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(env))
        env = wrappers.TransformReward(env, lambda reward: reward / 2)
        if mode is AutoresetMode.NEXT_STEP:  # The only mode that both of these take.
            env = wrappers.NormalizeObservation(wrappers.FlattenObservation(env))
        return wrappers.DictInfoToList(Timeless(wrappers.NormalizeReward(env)))

    class Timeless(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            result = super().step(actions)
            result[4].get("episode", {}).pop("t", None)
            return result

    options = {"max_episode_steps": 6}
    with on_fake("Pendulum-v1", options=options) as (gym, _):
        ours = wrap(gym.vector_env("envs", autoreset_mode=mode))
        assert run_side_by_side(ours, wrap(sync("Pendulum-v1", 5, options, autoreset_mode=mode)), 20) >= 10
        ours.close()
        assert ours.unwrapped.closed


def test_wrappers_around_each_env():
    each = [functools.partial(TimeLimit, max_episode_steps=4), lambda env: TimeAwareObservation(env)]
    with on_fake("CartPole-v1") as (gym, _):
        theirs = gymnasium.make_vec("CartPole-v1", 5, "sync", wrappers=each)
        assert run_side_by_side(gym.vector_env("envs", wrappers=each), theirs, 10) == 10


def test_observation_spaces_that_differ_in_their_bounds(monkeypatch):
    monkeypatch.setattr(envs.Widening, "built", 0)
    theirs = sync("Widening-v0", observation_mode="different")
    envs.Widening.built = 0
    with on_fake("Widening", replicas=1) as (gym, _):
        ours = gym.vector_env("envs", observation_mode="different")
        assert ours.observation_space == theirs.observation_space
        assert ours.observation_space.high.ravel().tolist() == [1, 2, 3, 4, 5]
        custom = (theirs.observation_space, theirs.single_observation_space)
        assert gym.vector_env("envs", observation_mode=custom).observation_space is custom[0]
        with pytest.raises(RuntimeError, match="Env 1 has observation space.*observation_mode='different'"):
            gym.vector_env("envs")
    with (
        on_fake("Widening", options={"shapes": True}) as (gym, _),
        pytest.raises(RuntimeError, match="shape"),
    ):
        gym.vector_env("envs", observation_mode="different")


def test_vector_envs_and_rows_on_one_shard_do_not_disturb_each_other():
    with on_fake("CartPole-v1") as (gym, _):
        ours, other, theirs = gym.vector_env("envs"), gym.vector_env("envs"), sync("CartPole-v1")
        ours.reset(seed=0), theirs.reset(seed=0), other.reset(seed=100)
        for seed in range(5):
            other.step([0] * 5)
            assert all(out.ok for out in gym.run_rollouts([{"seed": seed}] * 2))
            assert_identical(ours.step([1] * 5), theirs.step([1] * 5))


@given(st.integers(1, 40), st.integers(0, 200))
def test_slices_cover_the_envs_in_order_and_differ_by_one_at_most(replicas, more):
    slices = spread(replicas + more, replicas)
    sizes = [len(own) for own in slices]
    assert [index for own in slices for index in own] == list(range(replicas + more))
    assert len(sizes) == replicas and max(sizes) - min(sizes) <= 1
