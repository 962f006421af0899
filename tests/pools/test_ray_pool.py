import ctypes
import os
import signal
from concurrent.futures import wait

import psutil
import pytest

import shardgym as sg
from shardgym.errors import CPUCapacityError, WorkerStartError
from shardgym.pools import slot
from tests.envs import AsyncEnv, config, shard
from tests.pools.contract import PoolContract, assert_both_workers_run, settle
from tests.pools.items import Sandbox, Unbuildable, act, kinds, lines
from tests.support import all_gone, eventually, family, live_groups, python


class TestRayPool(PoolContract):
    @pytest.fixture(scope="class")
    @classmethod
    def shared(cls, shared_cluster):
        with sg.WorkerPool(act, workers=2, timeout=1, memory_per_worker="200MiB") as pool:
            yield pool
        eventually(lambda: not live_groups())

    @pytest.fixture
    def ray_cluster(self, shared_cluster):
        """These tests share a pool, whose group outlasts each of them."""

    @pytest.fixture(autouse=True)
    def run_with_the_other_tests_of_the_cluster(self, ray_cluster):
        pass

    def test_a_lost_actor_fails_only_the_item_that_it_was_running(self, pool, tmp_path):
        pool.map(range(2000))
        victim = pool.submit(("note", tmp_path / "victim", ("sleep", 600)), timeout=600)
        rest = [pool.submit(("sleep", 0.01), timeout=600) for _ in range(150)]
        worker_pid = int(eventually(lambda: lines(tmp_path / "victim"))[0])
        wait(rest)  # So the victim's batch has been cut short, and it is known to run.
        (host_pid,) = (worker.host_pid for worker in pool.status() if worker.pid == worker_pid)
        pids = family(host_pid)
        os.kill(host_pid, signal.SIGKILL)
        assert kinds(future.result() for future in [victim, *rest]) == ["crashed"] + [0.01] * 150
        assert len(lines(tmp_path / "victim")) == 1
        all_gone(pids)
        assert_both_workers_run(pool)

    def test_items_sent_to_actors_that_died_while_idle_run_on_new_ones(self, pool):
        for worker in pool.status():
            os.kill(worker.host_pid, signal.SIGKILL)
        assert kinds(pool.map(range(100))) == list(range(100))

    def test_an_item_that_ends_every_actor_it_meets_fails_alone(self, pool):
        pool.map(range(2000))
        outcomes = pool.map([*range(50), ("kill_host",), *range(50)], timeout=30)
        assert kinds(outcomes) == [*range(50), "crashed", *range(50)]

    def test_a_frozen_actor_is_replaced(self, pool, monkeypatch):
        frozen = psutil.Process(pool.status()[0].host_pid)
        monkeypatch.setattr(slot, "_ANSWER_SECONDS", 3)
        frozen.suspend()
        try:
            assert kinds(pool.map([("sleep", 0.01)] * 20)) == [0.01] * 20
        finally:
            frozen.resume()
        all_gone([frozen.pid], 30)
        assert_both_workers_run(pool)


def test_a_pool_reserves_what_its_config_says_and_gives_it_all_back(ray_cluster, tmp_path):
    resources = sg.CPUResourcesConfig(
        num_workers=2,
        num_cpus_per_worker=1.5,
        cpu_memory_per_worker="256MiB",
        pg_pack_strategy="STRICT_SPREAD",
    )
    with sg.WorkerPool.from_config(Sandbox, resources, init_args=[tmp_path]) as pool:
        (group,) = live_groups()
        assert list(group["bundles"].values()) == [{"CPU": 1.5, "memory": 256 * 2**20}] * 2
        assert len({worker.node_id for worker in pool.status()} & set(ray_cluster.node_ids)) == 2
        pids = [pid for worker in pool.status() for pid in family(worker.host_pid)]
        with pool.lease() as sandbox:
            assert sandbox.run(1).value == [1]
    assert set(lines(tmp_path / "built")[:2]) <= set(lines(tmp_path / "closed"))
    all_gone(pids)


def test_a_pool_that_cannot_start_leaves_no_group(ray_cluster):
    with pytest.raises(CPUCapacityError, match="5 CPU.* on one node"):
        sg.WorkerPool(act, cpus_per_worker=5)
    with pytest.raises(WorkerStartError, match="KeyError: 'tokenizer'"):
        sg.WorkerPool(Unbuildable, init_args=[("throw", KeyError("tokenizer"))])


def test_the_group_of_a_pool_whose_actor_was_killed_makes_way_for_the_next(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def start(self):
            self.pool = sg.WorkerPool(abs)

    def groups_left_by_another_launch():
        group = sg.CPUActorLauncher.build_placement_group(sg.CPUResourcesConfig())
        ray.util.remove_placement_group(group)
        return len(live_groups())

    trainer = Trainer.remote()
    ray.get(trainer.start.remote(), timeout=120)
    assert groups_left_by_another_launch() == 1
    ray.kill(trainer)
    eventually(lambda: groups_left_by_another_launch() == 0)


@pytest.mark.ray
def test_a_lost_node_is_replaced_and_its_unstarted_items_run_elsewhere(monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "300")  # Ray's verdict would take 15 s.
    with sg.local_cluster([{"CPU": 1}, {"CPU": 1}]) as cluster:
        pool = sg.WorkerPool(act, workers=2, timeout=30)
        doomed = cluster.node_ids[1]
        spare = cluster.add_node({"CPU": 1})
        outcomes = []
        for outcome in pool.imap_unordered([("sleep", 0.01)] * 400):
            outcomes.append(outcome)
            if len(outcomes) == 100:
                cluster.kill_node(doomed)
        assert sorted(outcome.index for outcome in outcomes) == list(range(400))
        assert [kind for kind in kinds(outcomes) if kind != 0.01] in ([], ["crashed"])
        eventually(lambda: spare in {worker.node_id for worker in pool.status()}, 90)
        settle(pool)
        assert_both_workers_run(pool)
    assert {worker.state for worker in pool.status()} == {"stopped"}


@pytest.mark.ray
def test_with_no_ray_a_script_gets_an_embedded_cluster_that_ends_with_it():
    code = (
        "import psutil, shardgym as sg\n"
        "def scorer(factor): return lambda x: x * factor\n"
        "pool = sg.WorkerPool(scorer(3), workers=1, timeout=5)\n"
        "print(pool.submit(2).result().value, *(p.pid for p in psutil.Process().children(recursive=True)))"
    )
    done = python("-c", code)
    assert done.returncode == 0 and "embedded" in done.stderr and "Traceback" not in done.stderr
    value, *pids = map(int, done.stdout.split())
    assert value == 6 and pids
    all_gone(pids)


def test_a_trainer_that_holds_the_gil_for_longer_than_any_silence_loses_nothing(
    ray_cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(slot, "_ANSWER_SECONDS", 4)
    options = {"folder": str(tmp_path)}
    with (
        sg.WorkerPool(AsyncEnv, init_kwargs=options) as on_ray,
        sg.WorkerPool.local(AsyncEnv, 1, init_kwargs=options) as local,
        sg.build_sharded_gym_actors(config(shard(options=options), health_timeout=4)) as gym,
    ):
        futures = [pool.submit({"n": n, "until": "go"}) for n, pool in enumerate([on_ray, local])]
        stream = gym.run_rollouts([{"n": 2, "until": "go"}, {"n": 3}])
        outcomes = [next(stream)]
        eventually(lambda: len(list(tmp_path.glob("began-*"))) == 4)
        (tmp_path / "go").touch()
        ctypes.PyDLL(None).sleep(6)
        outcomes += [*stream, *(future.result() for future in futures)]
        assert [(out.value["reward"], out.attempts) for out in outcomes] == [(3, 1), (2, 1), (0, 1), (1, 1)]
        assert [each.status()[0].restarts for each in (on_ray, local, gym)] == [0, 0, 0]
