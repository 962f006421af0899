"""Episodes that the trainer steps."""

import gymnasium
import pytest

from tests.vector.support import assert_identical, on_fake


@pytest.fixture(scope="module")
def gym():
    with on_fake("CartPole-v1") as (gym, _):
        yield gym


@pytest.mark.parametrize("key", ["options", "reset_options"])
def test_interleaved_episodes_equal_local_envs(gym, key):
    options = {"low": -0.1, "high": 0.1}
    pairs = [(gym.episode({"seed": seed, key: options}), gymnasium.make("CartPole-v1")) for seed in range(4)]
    for seed, (episode, env) in enumerate(pairs):
        assert_identical(episode.reset().value, env.reset(seed=seed, options=options))
    for action in (0, 1, 1, 0):
        for episode, env in pairs:
            assert_identical(episode.step(action).value, env.step(action))
    assert {episode.replica for episode, _ in pairs} == {0, 1}
    assert pairs[0][0].call("gravity").value == 9.8


def test_without_a_seed_no_two_resets_are_alike(gym):
    episodes = [gym.episode({}) for _ in range(3)]
    assert len({episode.reset().value[0].tobytes() for episode in episodes * 2}) == 6


def test_bad_rows_and_actions_say_what_is_wrong(gym):
    for row, problem in ({"seed": -1}, "row.seed"), ({"options": 3}, "row.options"), (7, "must be a mapping"):
        assert problem in gym.episode(row).reset().failure.message
    assert "Did you mean 'seed'?" in gym.episode({"Seed": 1}).reset().failure.message
    with gym.episode({"seed": 0}) as episode:
        episode.reset()
        assert "invalid" in episode.step(5).failure.message and episode.step(1).ok
