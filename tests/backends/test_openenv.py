"""Episodes of real OpenEnv environments."""

import asyncio
import logging

import pytest

import shardgym as sg
from tests import envs
from tests.shards.episodes.envs import kind_of


def build(kind, cluster=None, **keys):
    entrypoint = kind if ":" in kind else f"tests.backends.openenv_envs:{kind}"
    shard = envs.shard(backend="openenv", entrypoint=entrypoint, **keys)
    return sg.build_sharded_gym_actors(envs.config(shard), cluster=cluster)


@pytest.mark.parametrize("kind", ["Adder", "AsyncAdder", "OneThread", "Generic"])
def test_an_action_is_a_dict_or_the_envs_own_class(cluster, kind):
    from tests.backends.openenv_envs import Add

    with (
        build(kind, cluster, options={"goal": 5}) as gym,
        gym.episode({"seed": 1, "episode_id": "a", "prompt": "not for reset"}) as episode,
        gym.episode({"seed": float("nan")}) as other,  # As pandas leaves it out.
    ):
        assert episode.reset().value == ({"total": 1}, {"id": "a"})
        assert other.reset().value[0] == {"total": 0}
        assert episode.step({"amount": 2}).value[:4] == ({"total": 3}, 1.0, False, False)
        assert episode.step(Add(amount=2)).value[:4] == ({"total": 5}, 1.0, True, False)
        assert [each.call("state").value.step_count for each in (episode, other)] == [2, 0]


def test_reset_gets_a_null_and_not_a_gap():
    from shardgym.backends.openenv.episode import Interface
    from tests.backends.openenv_envs import Adder

    class Levels(Adder):
        def reset(self, level, limit=10, size=3, seed=None): ...

    row = {"level": float("nan"), "limit": None, "size": float("nan"), "seed": 2.0}
    assert repr(Interface(Levels()).reset_arguments(row)) == "{'level': None, 'limit': None, 'seed': 2}"


def test_a_bad_action_moves_nothing_and_no_reward_is_not_zero(cluster):
    with build("Adder", cluster) as gym, gym.episode({}) as episode:
        episode.reset()
        assert "amont" in episode.step({"amont": 1}).failure.message
        assert "must be a Add, or a dict" in episode.step(1).failure.message
        failure = episode.step({"amount": 1, "reward": None}).failure
        assert (failure.kind, failure.result[0]) == ("masked", {"total": 1})
        assert "mapping of reset's arguments" in gym.episode("hi").reset().failure.message
        assert "Use gym.episode(row)" in next(gym.run_rollouts([{}])).failure.message
    with build("Unnamed", cluster) as gym, gym.episode({}) as episode:
        episode.reset()
        assert "Annotate the action" in episode.step({"amount": 1}).failure.message


def test_an_env_that_cannot_share_a_process_gets_a_replica_to_itself(cluster, caplog):
    with caplog.at_level(logging.INFO, "shardgym"), build("Alone", cluster, replicas=2) as gym:
        episodes = [gym.episode({}, timeout=5) for _ in range(3)]
        assert [kind_of(each.reset()) for each in episodes] == ["ok", "ok", "timeout"]
    assert caplog.text.count("SUPPORTS_CONCURRENT_SESSIONS") == 1


def test_another_class_is_refused_at_the_start(cluster):
    with pytest.raises(sg.ShardSetupError, match="no OpenEnv Environment"):
        build("tests.shards.episodes.envs:Counter", cluster)


def test_a_hung_step_costs_its_episode_and_frees_its_place(ray_cluster):
    async def together(*steps):
        return await asyncio.gather(*(episode.astep(action) for episode, action in steps))

    with build("Adder", overrides={"max_episodes": 2}) as gym:
        hung, other = (gym.episode({}, timeout=1) for _ in range(2))
        assert hung.reset().ok and other.reset().ok
        outcomes = asyncio.run(together((hung, {"sleep": 3}), (other, {"amount": 1})))
        assert list(map(kind_of, outcomes)) == ["timeout", "ok"]
        assert gym.episode({}, timeout=20).reset().ok and other.step({}).value[0] == {"total": 1}


def test_mcp_tools_and_the_single_thread(ray_cluster):
    def shard(kind):
        return envs.shard(name=kind, backend="openenv", entrypoint=f"tests.backends.openenv_envs:{kind}")

    with sg.build_sharded_gym_actors(envs.config(shard("Notebook"), shard("OneThread"))) as gym:
        with (
            gym.episode({"notes": ["a"]}, route="Notebook") as book,
            gym.episode({}, route="Notebook") as other,
        ):
            assert book.reset().ok and other.reset().ok
            assert [each.call("write", text="b").value for each in (book, other)] == [2, 1]
            assert "nothing to write" in book.call("write", text="").failure.message
            assert "erase" in book.call("erase").failure.message
            listed = book.step({"type": "list_tools"}).failure.result  # It has no reward.
            assert [tool["name"] for tool in listed[0]["tools"]] == ["write", "verify"]
            assert book.call("verify", seconds=0.1).value == "a tool like any other"
            called = book.step({"type": "call_tool", "tool_name": "write", "arguments": {"text": "c"}})
            assert called.failure.kind == "masked"
            assert book.step({}).value[1:3] == (3.0, True)
        with gym.episode({}, route="OneThread") as episode:
            assert episode.reset().ok and episode.step({}).value[4] == {"main": True}
