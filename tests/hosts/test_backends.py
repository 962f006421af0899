"""Each backend, and a pool, with the driver on the head and the work on other hosts."""

import socket

import gymnasium
import pytest

import shardgym as sg
from tests.envs import by_index, numbered
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard
from tests.vector.envs import lean
from tests.vector.support import run_side_by_side

OFF_THE_HEAD = {"replicas": 2, "nodes": {"role": "worker"}}
NODES = {"node1", "node2"}


class Placed:
    """Every answer names the host that gave it."""

    def __init__(self):
        self.host, self.total = socket.gethostname(), 0

    def run(self, row):
        return {"reward": float(row["n"]), "host": self.host}

    def verify(self, row, completion):
        return {"reward": float(completion == row["n"]), "host": self.host}

    def reset(self, row):
        return self.host, {}

    def step(self, action):
        self.total += action
        return self.host, float(self.total), False, False, {}


def on(host, function, *arguments):
    """What the function returns in a Ray task on that host."""
    import ray

    task = ray.remote(num_cpus=0, label_selector={"host": host})(function)
    return ray.get(task.remote(*arguments), timeout=90)


def use_in_every_way(gym):
    rows = numbered(16)
    assert [out.value["reward"] for out in by_index(gym.run_rollouts(rows))] == list(range(16))
    assert [out.value["reward"] for out in gym.verify(rows[:3], [0, 0, 2])] == [1, 0, 1]
    groups = list(gym.run_groups(rows, repeats=3))
    assert sorted(list(group.rewards) for group in groups) == [[n] * 3 for n in range(16)]
    assert all(len({out.value["host"] for out in group.outcomes}) == 1 for group in groups)
    with gym.episode({}) as first, gym.episode({}) as second:
        assert {first.reset().value[0], second.reset().value[0]} == NODES
        assert [each.step(2).value[1] for each in (first, second, first)] == [2, 2, 4]
    return socket.gethostname()


def test_rows_groups_verify_and_episodes_from_the_head_and_from_another_host(hosts):
    shard = {"name": "env", "backend": "python", "entrypoint": f"{__name__}:Placed", **OFF_THE_HEAD}
    with sg.build_sharded_gym_actors({"shards": [shard]}) as gym:
        assert {hosts.host_of(status.worker_pid) for status in gym.status()} == NODES
        assert use_in_every_way(gym) == "head"
        assert on("node2", use_in_every_way, gym) == "node2"


def test_gymnasium_as_a_vector_env_as_whole_episodes_and_stepped(hosts):
    shard = {"name": "poles", "backend": "gymnasium", "env_id": "CartPole-v1", "num_envs": 5, **OFF_THE_HEAD}
    with sg.build_sharded_gym_actors({"shards": [shard]}) as gym:
        assert {hosts.host_of(status.worker_pid) for status in gym.status()} == NODES
        theirs = gymnasium.make_vec("CartPole-v1", 5, "sync")
        assert run_side_by_side(gym.vector_env("poles"), theirs, 100) > 10
        assert next(gym.run_rollouts([{"seed": 0, "policy": lean}])).value["reward"] > 100
        here = gymnasium.make("CartPole-v1")
        with gym.episode({"seed": 3}) as episode:
            assert list(episode.reset().value[0]) == list(here.reset(seed=3)[0])
            assert list(episode.step(1).value[0]) == list(here.step(1)[0])


def test_openenv(hosts):
    shard = {"name": "add", "backend": "openenv", "entrypoint": "tests.backends.openenv_envs:Adder"}
    with (
        sg.build_sharded_gym_actors({"shards": [{**shard, "nodes": {"host": "node1"}}]}) as gym,
        gym.episode({"seed": 1}) as episode,
    ):
        assert hosts.host_of(gym.status()[0].worker_pid) == "node1"
        assert episode.reset().value[0] == {"total": 1}
        assert episode.step({"amount": 9}).value[:3] == ({"total": 10}, 1.0, True)


@pytest.mark.nemo
def test_nemo_gym_with_its_policy_on_another_host(hosts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = example_rows("mcqa")
    rows = [*known, *(directed(row, "wrong") for row in known)]
    config = gym_config(gym_shard("quiz", "mcqa", **OFF_THE_HEAD), nemo_gym_log_dir="logs")
    with (
        ScriptedPolicy(known, host=hosts.address("head")) as policy,
        sg.build_sharded_gym_actors(config, base_urls=[policy.url], model_name="scripted") as gym,
    ):
        assert {status.host for status in gym.status()} == NODES
        outcomes = by_index(gym.run_rollouts(rows))
        assert [out.value["reward"] for out in outcomes] == [1] * 5 + [0] * 5
        assert {out.replica for out in outcomes} == {0, 1}
        assert list(gym.submit(known[0], repeats=2).result().rewards) == [1, 1]
        assert gym.verify(known[:1], [rf"\boxed{{{known[0]['expected_answer']}}}"])[0].value["reward"] == 1
        for status in gym.status():
            assert hosts.path(status.host, status.log_dir).joinpath("worker.log").exists()


def lease_each_worker(pool):
    with pool.lease() as first, pool.lease() as second, pool.lease() as third:
        assert [each.call("step", 2).value[1] for each in (first, second, first)] == [2, 2, 4]
        return {each.call("reset", {}).value[0] for each in (first, second, third)}


def test_a_pool_and_its_leases_from_the_head_and_from_another_host(hosts):
    with sg.WorkerPool(Placed, workers=3, pg_pack_strategy="STRICT_SPREAD") as pool:
        assert [out.value["reward"] for out in pool.map(numbered(200))] == list(range(200))
        assert lease_each_worker(pool) == set(hosts.names)
        assert on("node1", lease_each_worker, pool) == set(hosts.names)
