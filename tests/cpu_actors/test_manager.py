import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardgym as sg
from shardgym.cluster.ray.groups import SHARD_GROUP_PREFIX
from shardgym.cpu_actors.manager import register_plan_pools
from shardgym.errors import CPUCapacityError
from shardgym.placement.resources import Node, Resources
from tests.support import python


def workers(number, cpus, memory="1MiB", **more):
    return sg.CPUResourcesConfig(
        num_workers=number, num_cpus_per_worker=cpus, cpu_memory_per_worker=memory, **more
    )


@pytest.fixture(autouse=True)
def no_manager_is_left():
    yield
    sg.clear_cpu_resource_manager()


@pytest.fixture
def reserve(ray_cluster):
    import ray

    groups = []

    def reserve(bundles, placed=True, **options):
        groups.append(ray.util.placement_group(bundles, **options))
        assert not placed or groups[-1].wait(30)
        return groups[-1]

    yield reserve
    for group in groups:
        ray.util.remove_placement_group(group)


def test_a_refusal_has_the_table_and_leaves_no_trace(ray_cluster):
    manager = sg.CPUResourceManager()
    with pytest.raises(CPUCapacityError, match="judge.*must fit whole on one node") as refusal:
        manager.register("judge", workers(4, 2.5))
    assert isinstance(refusal.value, RuntimeError)
    assert all(node_id[:8] in str(refusal.value) for node_id in ray_cluster.node_ids)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    assert manager.get("judge") is None
    assert manager.register("judge", workers(3, 2.5)) == "judge"


def test_memory_is_checked_too(ray_cluster):
    with pytest.raises(CPUCapacityError, match="no node has that much left"):
        sg.CPUResourceManager().register("judge", workers(1, 1, "100TiB"))


def test_names_repeat_with_a_number_and_configs_are_copied(ray_cluster):
    manager, config = sg.CPUResourceManager(), workers(1, 4)
    assert [manager.register("judge", config) for _ in range(3)] == ["judge", "judge#2", "judge#3"]
    config.num_workers = manager.get("judge").num_workers = 9
    assert manager.get("judge") == workers(1, 4)
    with pytest.raises(CPUCapacityError, match="judge#4.*short by 4 CPU"):
        manager.register("judge", workers(1, 4))
    manager.unregister("judge#2")
    manager.unregister("judge#2")
    assert manager.register("judge", workers(1, 4)) == "judge#2"


def test_threads_cannot_register_more_than_fits(ray_cluster):
    manager = sg.CPUResourceManager()
    with ThreadPoolExecutor(8) as threads:
        tries = [threads.submit(manager.register, "judge", workers(1, 2)) for _ in range(10)]
    assert len({future.result() for future in tries if not future.exception()}) == 6
    assert sum(isinstance(future.exception(), CPUCapacityError) for future in tries) == 4


def test_accelerator_groups_and_shards_are_taken_out(reserve, caplog):
    manager = sg.CPUResourceManager(accelerator_placement_groups=[reserve([{"CPU": 3, "GPU": 2}])])
    with pytest.raises(CPUCapacityError):
        manager.register("judge", workers(5, 2))
    manager.register("judge", workers(4, 2))
    manager.validate_or_raise()
    reserve([{"CPU": 3}], name=f"{SHARD_GROUP_PREFIX}test")
    with pytest.raises(CPUCapacityError, match="do not fit"):
        manager.validate_or_raise()
    with caplog.at_level(logging.INFO, "shardgym"):
        manager.log_initial_snapshot()
        manager.log_registered_summary()
    snapshot, summary = caplog.messages
    assert snapshot.count("3 CPU") == 2 and "judge: 4 x (2 CPU" in summary


def test_an_accelerator_group_that_still_waits_counts_and_a_removed_one_does_not(reserve):
    import ray

    reserve([{"GPU": 2}])
    waiting = reserve([{"CPU": 4, "GPU": 2}], placed=False)
    manager = sg.CPUResourceManager([waiting])
    with pytest.raises(CPUCapacityError, match="unplaced group"):
        manager.register("judge", workers(3, 4))
    ray.util.remove_placement_group(waiting)
    manager.register("judge", workers(3, 4))


def test_a_pool_that_already_runs_is_not_counted_twice(ray_cluster):
    import ray

    manager = sg.CPUResourceManager()
    manager.register("judge", workers(3, 4))
    group = sg.CPUActorLauncher.build_placement_group(workers(3, 4))
    try:
        manager.validate_or_raise()
    finally:
        ray.util.remove_placement_group(group)


def test_the_manager_of_the_process(ray_cluster):
    assert sg.get_cpu_resource_manager() is None
    with pytest.raises(CPUCapacityError, match="set_cpu_resource_manager"):
        sg.register_cpu_resources("judge", workers(1, 1))
    sg.set_cpu_resource_manager(manager := sg.CPUResourceManager())
    assert sg.register_cpu_resources("judge", workers(1, 1)) == "judge"
    assert sg.get_cpu_resource_manager() is manager and manager.get("judge") == workers(1, 1)
    sg.clear_cpu_resource_manager()
    assert sg.get_cpu_resource_manager() is None


def test_a_plans_pools_are_registered_all_or_none_and_the_undo_takes_only_them():
    node = Node("a", "a", total=Resources(16, 0, 2**40), free=Resources(8, 0, 2**40))
    sg.set_cpu_resource_manager(manager := sg.CPUResourceManager())
    with pytest.raises(CPUCapacityError, match="short by 1 CPU"):
        register_plan_pools({"judge": workers(1, 4), "tools": workers(1, 5)}, [node])
    assert manager.get("judge") is None
    undo = register_plan_pools({"judge": workers(1, 4), "tools": workers(1, 4)}, [node])
    assert manager.get("tools") == workers(1, 4)
    undo()
    register_plan_pools({"judge": workers(1, 8)}, [node])
    undo()
    assert (manager.get("judge"), manager.get("tools")) == (workers(1, 8), None)


def test_a_configs_cpu_pools_are_checked_beside_its_shards_and_leave_with_them(ray_cluster, tmp_path):
    def job(judges):
        shard = {"name": "tools", "backend": "python", "entrypoint": "tests.pools.items:Sandbox"}
        shard |= {"actor_cpus": 3, "options": {"folder": str(tmp_path)}}
        return {"shards": [shard], "cpu_pools": {"judge": workers(judges, 4).model_dump()}}

    sg.set_cpu_resource_manager(manager := sg.CPUResourceManager())
    with pytest.raises(sg.ShardSetupError, match="(?s)Cannot register the CPU pool judge.*left for pools"):
        sg.build_sharded_gym_actors(job(3))
    with sg.build_sharded_gym_actors(job(2)):
        assert manager.get("judge") == workers(2, 4)
    assert manager.get("judge") is None


def test_bad_arguments_are_named():
    with pytest.raises(sg.ShardConfigError, match="takes Ray placement groups"):
        sg.CPUResourceManager(["trainer"])
    with pytest.raises(sg.ShardConfigError, match="judge needs a CPUResourcesConfig"):
        sg.CPUResourceManager().register("judge", {"num_workers": 2})
    with pytest.raises(sg.ShardConfigError, match="name must be non-empty text"):
        sg.CPUResourceManager().register("", workers(1, 1))
    with pytest.raises(sg.ShardConfigError, match="takes a CPUResourceManager or None"):
        sg.set_cpu_resource_manager(sg.CPUResourceManager)


def test_with_no_ray_the_manager_says_so_and_starts_none():
    done = python(
        "-c", "import shardgym as sg; sg.CPUResourceManager().register('a', sg.CPUResourcesConfig())"
    )
    assert "none is connected" in done.stderr
