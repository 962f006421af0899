from concurrent.futures import ThreadPoolExecutor

import pytest

import shardgym as sg
from shardgym.cpu_actors.cursor import BundleError
from shardgym.errors import CPUCapacityError, PoolTimeoutError, WorkerStartError
from tests.support import all_gone, eventually, live_groups, python

MIB = 2**20
launcher, auto = sg.CPUActorLauncher, sg.AutoCPUWorkers


@pytest.fixture
def ray(ray_cluster):
    import ray

    yield ray
    for group in live_groups():
        if group["name"].startswith("test-"):
            ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


@pytest.fixture
def worker_cls():
    # Made here, it travels by value, and an actor need not import this module and pytest with it.
    class Worker:
        def __init__(self, *args, **kwargs):
            if args == ("broken",):
                raise KeyError("tokenizer")
            self.given = args, kwargs

        def describe(self):
            import os

            import ray

            context = ray.get_runtime_context()
            return {
                "given": self.given,
                "resources": context.get_assigned_resources(),
                "group": context.get_placement_group_id(),
                "pid": os.getpid(),
            }

    return Worker


def group_of(ray, *bundles):
    group = ray.util.placement_group(list(bundles), name=f"test-{len(live_groups())}")
    assert group.wait(30)
    return group


def describe(ray, actors, key):
    return [row[key] for row in ray.get([actor.describe.remote() for actor in actors], timeout=60)]


def test_a_group_that_can_never_fit_is_refused_at_once(ray):
    config = sg.CPUResourcesConfig(num_workers=4, pg_pack_strategy="STRICT_SPREAD")
    with pytest.raises(CPUCapacityError, match="needs 4 nodes with room, and the cluster has 3"):
        launcher.build_placement_group(config, 600)
    assert not live_groups()


def test_the_wait_for_a_group_comes_from_the_argument_or_else_the_variable(ray, monkeypatch):
    group_of(ray, {"CPU": 4})
    config = sg.CPUResourcesConfig(num_workers=3, num_cpus_per_worker=4)
    monkeypatch.setenv("SHARDGYM_PG_READY_TIMEOUT", "0.3")
    with pytest.raises(PoolTimeoutError, match="not ready in 0.3 s"):
        launcher.build_placement_group(config)
    with pytest.raises(PoolTimeoutError, match="not ready in 0.1 s"):
        launcher.build_placement_group(config, pg_ready_timeout=0.1)
    eventually(lambda: len(live_groups()) == 1, 10)
    for bad in ("soon", "nan", "-1"):
        monkeypatch.setenv("SHARDGYM_PG_READY_TIMEOUT", bad)
        with pytest.raises(sg.ShardConfigError, match="SHARDGYM_PG_READY_TIMEOUT must be a positive number"):
            launcher.build_placement_group(config)


def test_plain_and_remote_classes_start_inside_and_outside_a_group(ray, worker_cls):
    group = group_of(ray, {"CPU": 1}, {"CPU": 2, "memory": 64 * MIB}, {"CPU": 0.5})
    remote_cls = ray.remote(num_cpus=0.25)(worker_cls)
    assert launcher.to_actor_class(remote_cls) is remote_cls
    actors = [
        *launcher.build_actors(worker_cls, 1, key=2, pg=group, start_bundle_idx=1, num_workers=2),
        launcher.build_actor(remote_cls, pg=group, bundle_idx=0, start_timeout=0),
        launcher.build_actor(worker_cls, actor_cpus=2, actor_memory="32MiB", num_workers=8),
    ]
    try:
        assert describe(ray, actors, "resources") == [
            {"CPU": 2, "memory": 64 * MIB},
            {"CPU": 0.5},
            {"CPU": 0.25},
            {"CPU": 2, "memory": 32 * MIB},
        ]
        assert describe(ray, actors, "group") == [group.id.hex()] * 3 + [None]
        assert describe(ray, actors, "given")[::3] == [((1,), {"key": 2}), ((), {"num_workers": 8})]
    finally:
        ray.kill(actors[-1])


def test_each_actor_class_is_of_the_class_as_it_is_now(ray):
    class Judge:
        def read(self):
            return self.threshold

    for threshold in (1, 2):
        Judge.threshold = threshold
        judge = launcher.to_actor_class(Judge).remote()
        assert ray.get(judge.read.remote(), timeout=60) == threshold


def test_an_actor_keeps_its_class_and_options_and_may_be_given_a_pool(ray):
    @ray.remote(num_cpus=0.5, max_restarts=1, concurrency_groups={"io": 1})
    class Judge:
        async def __init__(self, pool):
            self.pool = pool

        @ray.method(num_returns=2, concurrency_group="io")
        async def score(self, item):
            return type(self).__name__, (await self.pool.asubmit(item)).value

    with sg.WorkerPool(abs) as pool:
        judge = launcher.build_actor(Judge, pool)
        try:
            assert ray.get(judge.score.remote(-1), timeout=60) == ["Judge", 1]
        finally:
            ray.kill(judge)
        with pytest.raises(TypeError, match="pool"):
            launcher.build_actor(Judge)


def test_a_request_that_its_bundle_cannot_hold_is_a_typed_error(ray, worker_cls):
    group = group_of(ray, {"CPU": 2}, {"CPU": 1})
    for cls, options, words in [
        (worker_cls, {"actor_cpus": 2, "num_workers": 2}, "2 CPU, and bundle 1 has 1"),
        (worker_cls, {"actor_memory": 1000}, "1000 bytes of memory, and bundle 0 has 0"),
        (ray.remote(num_cpus=3)(worker_cls), {}, "3 CPU, and bundle 0 has 2"),
        (ray.remote(num_gpus=1)(worker_cls), {}, "1 GPU, and bundle 0 has 0"),
        (worker_cls, {"num_workers": 2, "start_bundle_idx": 1}, "need 3 bundles"),
    ]:
        with pytest.raises(BundleError, match=words):
            launcher.build_actors(cls, pg=group, **options)
    with pytest.raises(CPUCapacityError, match="can never fit"):
        launcher.build_actor(worker_cls, actor_cpus=5)
    with pytest.raises(sg.ShardConfigError, match="plain or ray.remote class"):
        launcher.to_actor_class(len)
    ray.util.remove_placement_group(group)
    with pytest.raises(BundleError, match="was removed"):
        launcher.build_actor(worker_cls, pg=group)


def test_from_config_fills_a_new_group_and_removes_it_on_failure(ray, worker_cls):
    config = sg.CPUResourcesConfig(num_workers=2, num_cpus_per_worker=2, cpu_memory_per_worker="64MiB")
    with pytest.raises(WorkerStartError, match="KeyError: 'tokenizer'"):
        auto.from_config(worker_cls, "broken", sg.CPUResourcesConfig())
    eventually(lambda: not live_groups(), 10)
    workers, group = auto.from_config(worker_cls, {"model": "judge"}, config)
    try:
        assert describe(ray, workers, "given") == [(({"model": "judge"},), {})] * 2
        assert describe(ray, workers, "resources") == [{"CPU": 2, "memory": 64 * MIB}] * 2
        with pytest.raises(BundleError, match="0 of the group's 2 are free"):
            auto.from_placement_group(worker_cls, {}, group)
    finally:
        ray.util.remove_placement_group(group)


def test_threads_share_out_a_group_and_release_returns_bundles(ray, worker_cls):
    def cpus(workers):
        return [resources["CPU"] for resources in describe(ray, workers, "resources")]

    group = group_of(ray, {"CPU": 0.5}, {"CPU": 1}, {"CPU": 1.5})
    # Another handle on the same group shares its cursor.
    handles = [group, ray.util.get_placement_group("test-0"), group]
    with ThreadPoolExecutor(3) as threads:
        launches = threads.map(lambda pg: auto.from_placement_group(worker_cls, None, pg, 1), handles)
        workers = sorted((worker for (worker,) in launches), key=lambda worker: cpus([worker]))
    assert cpus(workers) == [0.5, 1, 1.5]

    pids = describe(ray, workers[1:2], "pid")
    auto.release(workers[1:2])
    all_gone(pids)
    with pytest.raises(BundleError, match="overlap 2"):
        auto.from_placement_group(worker_cls, None, group, 2, start_bundle_idx=1)
    with pytest.raises(WorkerStartError):
        auto.from_placement_group(worker_cls, "broken", group)
    assert cpus(auto.from_placement_group(ray.remote(num_cpus=4)(worker_cls), None, group)) == [1]
    auto.release(workers[1:2])  # Its bundle is another worker's by now.
    with pytest.raises(BundleError, match="0 of the group's 3 are free"):
        auto.from_placement_group(worker_cls, None, group)


def test_a_launch_that_runs_out_of_time_keeps_no_worker(ray, worker_cls):
    group = group_of(ray, {"CPU": 1}, {"CPU": 1})
    squatter = launcher.build_actor(worker_cls, pg=group, bundle_idx=1)
    with pytest.raises(WorkerStartError, match=r"1\]\) did not start in 0.5 s"):
        auto.from_placement_group(worker_cls, None, group, start_timeout=0.5)
    ray.kill(squatter)
    assert len(auto.from_placement_group(worker_cls, None, group, start_timeout=60)) == 2


@pytest.mark.ray
def test_an_embedded_cluster_gives_a_removed_groups_room_to_the_next():
    code = (
        "import ray, shardgym as sg\n"
        "for _ in range(3):\n"
        "    config = sg.CPUResourcesConfig(num_cpus_per_worker=64)\n"
        "    ray.util.remove_placement_group(sg.CPUActorLauncher.build_placement_group(config))\n"
        "print(len(ray.nodes()))"
    )
    assert python("-c", code).stdout.split() == ["1"]
