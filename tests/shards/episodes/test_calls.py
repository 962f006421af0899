"""What an episode's calls give, on the fake."""

import asyncio
import copy
import logging
import math
import pickle
import random
import threading

import numpy as np
import pytest

import shardgym as sg
from tests import envs
from tests.shards.episodes.envs import build, kind_of

BOTH = pytest.mark.parametrize("kind", ["Counter", "AsyncCounter"])


@BOTH
def test_each_episode_has_its_own_instance_and_options(cluster, kind, tmp_path):
    with build(kind, cluster, folder=tmp_path, seen=[]) as gym:
        with gym.episode({"n": 1}) as one, gym.episode({"n": 20}) as two:
            assert [one.reset().value[0], two.reset().value[0]] == [1, 20]
            assert one.step(2).value == (3, 1.0, False, False, {})
            outcome = two.step(2)
            assert (outcome.value[0], outcome.index, outcome.shard, outcome.replica) == (22, 1, "env", 0)
            assert one.call("note", "a", text="b").value == ["ab"]
            assert two.call("note", name="c").value == ["c"]
            assert one.call("total").value == 3 and one.call("later", 5).value[0] == 5
            assert one.reset().value[0] == 1
            assert gym.metrics()["env/episodes/open"] == 2
        assert {path.name for path in tmp_path.glob("closed-*")} == {"closed-1", "closed-20"}
        metrics = gym.metrics()
        assert [metrics[f"env/episodes/{name}"] for name in ("open", "calls", "failures")] == [0, 9, 0]


@BOTH
def test_calls_that_overlap_run_in_their_order(cluster, kind):
    async def play(gym, n):
        async with gym.episode({"n": n}) as episode:
            calls = [episode.areset(), *(episode.astep(10**power) for power in (3, 4, 5))]
            return [outcome.value[0] for outcome in await asyncio.gather(*calls)]

    async def main(gym):
        return await asyncio.gather(*(play(gym, n) for n in range(300)))

    with build(kind, cluster, replicas=2) as gym:
        assert asyncio.run(main(gym)) == [[n, n + 1000, n + 11_000, n + 111_000] for n in range(300)]


@BOTH
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda episode: episode.step("raise"), "bad row"),
        (lambda episode: episode.step("sys.exit"), "SystemExit"),
        (lambda episode: episode.step(threading.Lock()), "arguments of step() cannot cross"),
        (lambda episode: episode.step({"return": (0, 1.0, False, {})}), "truncated, info), not 4 values"),
        (lambda episode: episode.step({"return": None}), "not a NoneType"),
        (lambda episode: episode.call("missing"), "no attribute 'missing'"),
        (lambda episode: episode.call("__init__"), "private"),
        (lambda episode: episode.call("close"), "Use episode.close"),
        (lambda episode: episode.call("reset", {"n": 9}), "Use episode.reset"),
        (lambda episode: episode.step("unpicklable"), "cannot pickle"),
    ],
)
def test_a_call_that_fails_leaves_the_episode_alive(cluster, kind, call, words):
    with build(kind, cluster) as gym, gym.episode({"n": 5}) as episode:
        episode.reset()
        failure = call(episode).failure
        assert failure.kind == "error" and words in str(failure)
        assert episode.step(1).value[0] == 6


@pytest.mark.parametrize(
    "reward", [None, math.nan, -math.inf, "1.0", {"a": 1}, np.float32("nan"), [], [1.0, math.nan], 1j]
)
def test_a_reward_that_is_no_number_is_masked(cluster, reward):
    with build(cluster=cluster) as gym, gym.episode({"n": 5}) as episode:
        episode.reset()
        for outcome in episode.step({"reward": reward}), episode.call("step", {"reward": reward}):
            assert (outcome.failure.kind, outcome.failure.result[0]) == ("masked", 5)
        assert gym.metrics()["env/episodes/failures/masked"] == 2


@pytest.mark.parametrize("reward", [0, True, -2.5, np.float32(1), np.array(1.0), np.ones(2)])
def test_numbers_of_any_type_are_rewards(cluster, reward):
    with build(cluster=cluster) as gym, gym.episode({}) as episode:
        episode.reset()
        assert np.array_equal(episode.step({"reward": reward}).value[1], reward)


def test_nothing_is_scored_without_a_reset_that_passed(cluster):
    with build(cluster=cluster) as gym, gym.episode({"do": "raise"}) as episode:
        assert "has not been reset" in episode.step(1).failure.message
        assert kind_of(episode.reset()) == "error"
        assert "has not been reset" in episode.verify("0").failure.message


def test_verify_scores_by_the_episodes_state(cluster):
    with build(cluster=cluster) as gym, gym.episode({"n": 4}) as episode:
        episode.reset()
        assert [episode.verify(text).value["reward"] for text in "45"] == [1, 0]
        assert kind_of(episode.verify(None)) == "masked"


@BOTH
def test_episodes_do_not_share_the_global_random_state(cluster, kind):
    own, legacy = random.Random(7), np.random.RandomState(7)
    expected = [(own.random(), own.randrange(10**9), legacy.rand()) for _ in range(3)]
    before = random.getstate(), np.random.get_state()[1].tolist()
    with build(kind, cluster) as gym:
        episodes = [gym.episode(row) for row in ({"seed": 7}, {"seed": 7}, {}, {})]
        assert all(episode.reset().ok for episode in episodes)
        draws = [[episode.call("draw").value for episode in episodes] for _ in range(3)]
    one, two, three, four = map(list, zip(*draws, strict=True))
    assert one == two == expected and three != four
    assert before == (random.getstate(), np.random.get_state()[1].tolist())
    assert pickle.loads(pickle.dumps(random.choice)) is random.choice


def test_a_seed_also_holds_for_libraries_that_use_numpys_generator_itself(cluster):
    legacy = np.random.RandomState(7)
    expected = legacy.standard_normal(), legacy.rand(), random.Random(7).choice(range(10**9))
    with build(cluster=cluster) as gym:
        episodes = [gym.episode({"seed": 7}) for _ in range(2)]
        assert all(episode.reset().ok for episode in episodes)
        assert [episode.call("draw_indirectly").value for episode in episodes] == [expected] * 2
    np.random.seed(7)
    assert copy.deepcopy(np.random.mtrand._rand).standard_normal() == np.random.randn() == expected[0]


def test_a_row_that_cannot_be_opened_fails_each_call(cluster, tmp_path):
    with build("SecondFails", cluster, folder=tmp_path) as gym:
        with gym.episode({}, route="elsewhere") as episode:
            assert [kind_of(episode.reset()), kind_of(episode.step(1))] == ["unroutable"] * 2
        with gym.episode({"lock": threading.Lock()}) as episode:
            assert "The row cannot cross" in episode.reset().failure.message
        with gym.episode({}) as episode:
            assert episode.reset().failure.type_name == "FileExistsError"
            later = episode.step(1).failure
            assert later.kind == "crashed" and "FileExistsError" in later.message


def test_an_env_says_what_it_offers_instead(cluster):
    with sg.build_sharded_gym_actors(envs.config(), cluster=cluster) as gym, gym.episode({}) as episode:
        assert "has no reset(row) method. Add one, or use gym.run_rollouts" in episode.reset().failure.message
    with build("AsyncCounter", cluster) as gym:
        assert "gym.episode(row)" in next(gym.run_rollouts([{}])).failure.message
        assert "gym.episode(row)" in gym.verify([{}], ["4"])[0].failure.message
    with build("Verifier", cluster) as gym:
        assert [outcome.value for outcome in gym.verify([{"answer": "4"}] * 2, ["4", "5"])] == [1, 0]


def test_a_tool_named_check_is_no_health_check(cluster):
    with build(cluster=cluster) as gym:
        cluster.advance(60)
        assert gym.status()[0].restarts == 0


def test_misuse_raises(cluster):
    with build(cluster=cluster) as gym:
        with pytest.raises(sg.ShardConfigError, match="timeout"):
            gym.episode({}, timeout=0)
        with gym.episode({}) as episode:
            with pytest.raises(sg.ShardConfigError, match="name must be"):
                episode.call(None)
            with pytest.raises(TypeError, match="Pass the ShardSet"):
                pickle.dumps(episode)
        episode.close()
        with pytest.raises(sg.ClosedError):
            episode.reset()
    with pytest.raises(sg.ClosedError):
        gym.episode({})


def test_a_close_that_raises_is_logged(cluster, caplog):
    with caplog.at_level(logging.WARNING, "shardgym"), build(cluster=cluster) as gym:
        with gym.episode({"close": "raise"}) as episode:
            episode.reset()
        assert "the sandbox is gone" in caplog.text


def test_secrets_stay_out_of_failures(cluster):
    with build(cluster=cluster, keys={"policy_api_key": "sk-very-secret"}) as gym, gym.episode({}) as episode:
        failure = episode.call("sk-very-secret").failure
        assert "no attribute" in failure.message and "sk-very" not in failure.message + failure.traceback
