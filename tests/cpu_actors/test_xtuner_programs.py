"""Programs as xtuner's users write them. Only the import is ours."""

import pickle

import numpy as np
import pydantic
import pytest

from shardgym import (
    AutoCPUWorkers,
    CPUActorLauncher,
    CPUCapacityError,
    CPUResourceManager,
    CPUResourcesConfig,
    PoolTimeoutError,
    ShardConfigError,
    clear_cpu_resource_manager,
    format_cpu_resource_manager_uninitialized_error,
    get_cpu_resource_manager,
    register_cpu_resources,
    set_cpu_resource_manager,
)
from shardgym.cpu_actors.keywords import for_constructor, open_parameters
from shardgym.runtime.worker_bundles import group_wait_seconds
from tests.support import all_gone, live_groups

MIB = 2**20


@pytest.fixture
def ray(ray_cluster):
    import ray

    yield ray
    clear_cpu_resource_manager()
    for group in live_groups():
        ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


@pytest.fixture
def judger_cls():
    # Made here, it travels by value, and an actor need not import this module and pytest with it.
    class Judger:
        def __init__(self, *args, **kwargs):
            self.given = args, kwargs

        def look(self):
            import os

            import ray

            context = ray.get_runtime_context()
            return {
                "given": self.given,
                "resources": context.get_assigned_resources(),
                "group": context.get_placement_group_id(),
                "node": context.get_node_id(),
                "pid": os.getpid(),
            }

        def group_of_a_child(self):
            import ray

            child = ray.remote(num_cpus=0)(lambda: ray.get_runtime_context().get_placement_group_id())
            return ray.get(child.remote(), timeout=60)

    return Judger


def look(ray, actors):
    return ray.get([actor.look.remote() for actor in actors], timeout=60)


def test_a_judger_outside_any_group_gets_what_its_config_registered(ray, judger_cls):
    class JudgerConfig(pydantic.BaseModel):
        judger_name: str
        cpu_resources: CPUResourcesConfig | None = None

    size = {"num_workers": np.int64(1), "num_cpus_per_worker": 4, "cpu_memory_per_worker": 2e8}
    config = JudgerConfig(judger_name="math", cpu_resources=size)
    set_cpu_resource_manager(CPUResourceManager(accelerator_placement_groups=None))
    register_cpu_resources(name="judger:math", cpu_resources=config.cpu_resources)
    assert get_cpu_resource_manager().pools == {"judger:math": config.cpu_resources}
    judger = CPUActorLauncher.build_actor(
        judger_cls,
        config.judger_name,
        pg=None,
        bundle_idx=0,
        actor_num_cpus=config.cpu_resources.num_cpus_per_worker,
        actor_memory=config.cpu_resources.cpu_memory_per_worker,
        capture_child_tasks=True,
    )
    [seen] = look(ray, [judger])
    assert seen["resources"] == {"CPU": 4, "memory": 200_000_000}
    assert (seen["given"], seen["group"]) == ((("math",), {}), None)
    del judger
    all_gone([seen["pid"]])


def test_agent_loops_get_their_share_of_a_bundle_and_keep_child_tasks_in_the_group(ray, judger_cls):
    size = CPUResourcesConfig(num_workers=3, num_cpus_per_worker=2, cpu_memory_per_worker=64 * MIB)
    pg = AutoCPUWorkers.build_placement_group(resources_config=size)
    assert AutoCPUWorkers.get_pg_options(pg) == {"num_cpus": 2}
    assert [CPUActorLauncher.get_pg_options(pg, num_cpus=n) for n in (0, 0.5)] == [
        {"num_cpus": 0},
        {"num_cpus": 0.5},
    ]
    loops = AutoCPUWorkers.build_actors(
        ray.remote(concurrency_groups={"generate": 4})(judger_cls),
        "config",
        pg=pg,
        start_bundle_idx=np.int64(1),
        num_workers=np.int64(2),
        actor_num_cpus_per_worker=1.5,
        actor_memory_per_worker=32 * MIB,
        capture_child_tasks=True,
        logger=None,
    )
    loose = CPUActorLauncher.build_actor(worker_cls=judger_cls, pg=pg, bundle_idx=-1, actor_num_cpus=0.5)
    seen = look(ray, [*loops, loose])
    assert [each["resources"] for each in seen] == [
        *[{"CPU": 1.5, "memory": 32 * MIB}] * 2,
        {"CPU": 0.5, "memory": 64 * MIB},
    ]
    assert [each["given"] for each in seen] == [*[(("config",), {"logger": None})] * 2, ((), {})]
    assert {each["group"] for each in seen} == {pg.id.hex()}
    children = ray.get([each.group_of_a_child.remote() for each in (loops[0], loose)], timeout=60)
    assert children == [pg.id.hex(), None]
    with pytest.raises(AssertionError, match="3 CPU, and bundle 0 has 2"):
        CPUActorLauncher.build_actor(judger_cls, pg=pg, actor_num_cpus=3)


def test_a_worker_is_told_its_cpus_and_one_that_was_killed_can_be_replaced(ray, judger_cls):
    class Worker(judger_cls):
        def __init__(self, config, num_cpus):
            self.given = config, num_cpus

    class Uneven(AutoCPUWorkers):
        @staticmethod
        def build_placement_group(resources_config):
            return ray.util.placement_group([{"CPU": 2}, {"CPU": 3}], name="uneven")

        @classmethod
        def to_actor_class(cls, worker_cls):
            return ray.remote(num_cpus=1)(worker_cls)

    workers, pg = Uneven.from_config(worker_cls=Worker, worker_config="old", cpu_config=CPUResourcesConfig())
    ray.kill(workers[1])
    workers[1:] = AutoCPUWorkers.from_placement_group(Worker, "new", pg, np.int32(0), np.int32(1))
    assert [(each["given"], each["resources"]) for each in look(ray, workers)] == [
        (("old", 2), {"CPU": 2}),
        (("new", 3), {"CPU": 3}),
    ]


def test_outside_a_group_a_class_keeps_its_strategy_and_a_bundle_is_ignored(
    ray, ray_cluster, judger_cls, caplog
):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Left to itself, Ray avoids the node with the GPUs.
    node_id = ray_cluster.node_ids[2]
    pinned = ray.remote(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False))(judger_cls)
    assert look(ray, CPUActorLauncher.build_actors(pinned, pg=None, start_bundle_idx=2))[0]["node"] == node_id
    assert "Bundle 2 is ignored" in caplog.text


def test_pools_are_the_books(ray, caplog):
    manager, config = CPUResourceManager(), CPUResourcesConfig(num_workers=3, num_cpus_per_worker=2)
    manager.register(name="judger", config=config)
    manager.register("judger", config)
    assert list(manager.pools) == ["judger", "judger#2"] and manager.pools["judger#2"] is config
    with pytest.raises(RuntimeError, match="short by"):
        manager.register("tools", config)
    assert "tools" not in manager.pools and manager.get("tools") is None
    del manager.pools["judger#2"]
    manager.register("tools", config)
    manager.pools["tools"] = CPUResourcesConfig(num_cpus_per_worker=5)
    with pytest.raises(RuntimeError, match="tools needs 5 CPU"):
        manager.validate_or_raise()
    assert "has changed" not in caplog.text
    manager.pools["judger"].num_workers = 1
    assert manager.get("judger").num_workers == 3 and "judger has changed since" in caplog.text


def test_a_manager_that_is_passed_on_has_books_of_its_own(ray):
    manager = CPUResourceManager()
    manager.register("judger", CPUResourcesConfig())
    passed = ray.get(ray.put(manager), timeout=60)
    passed.register("judger", CPUResourcesConfig())
    assert (list(manager.pools), list(passed.pools)) == (["judger"], ["judger", "judger#2"])


def test_with_no_manager_a_registration_is_a_value_error():
    set_cpu_resource_manager(CPUResourceManager())
    set_cpu_resource_manager(None)
    assert get_cpu_resource_manager() is None
    with pytest.raises(ValueError, match="judger:math.*set_cpu_resource_manager") as refusal:
        register_cpu_resources(name="judger:math", cpu_resources=CPUResourcesConfig())
    error = pickle.loads(pickle.dumps(refusal.value))
    assert str(error) == format_cpu_resource_manager_uninitialized_error(owner="judger:math")
    assert isinstance(error, CPUCapacityError)


def test_the_wait_for_a_group_comes_from_xtuners_variable_unless_ours_is_set(ray, monkeypatch):
    size = CPUResourcesConfig(num_workers=3, num_cpus_per_worker=4)
    CPUActorLauncher.build_placement_group(size)
    monkeypatch.setenv("XTUNER_PG_READY_TIMEOUT", "0.1")
    with pytest.raises(PoolTimeoutError, match="not ready in 0.1 s"):
        CPUActorLauncher.build_placement_group(size)
    monkeypatch.setenv("XTUNER_PG_READY_TIMEOUT", "soon")
    with pytest.raises(ShardConfigError, match="XTUNER_PG_READY_TIMEOUT must be a positive number"):
        CPUActorLauncher.build_placement_group(size)
    monkeypatch.setenv("SHARDGYM_PG_READY_TIMEOUT", "7")
    assert (group_wait_seconds(None), group_wait_seconds(2)) == (7, 2)


@pytest.mark.parametrize(
    ("call", "ours", "theirs", "value"),
    [
        (CPUActorLauncher.build_actor, "actor_cpus", "actor_num_cpus", 0),
        (CPUActorLauncher.build_actors, "actor_cpus", "actor_num_cpus_per_worker", 1),
        (CPUActorLauncher.build_actors, "actor_memory", "actor_memory_per_worker", MIB),
        (CPUActorLauncher.build_placement_group, "config", "resources_config", CPUResourcesConfig()),
        (register_cpu_resources, "config", "cpu_resources", CPUResourcesConfig()),
    ],
)
def test_both_spellings_at_once_are_refused_by_name(call, ours, theirs, value):
    more = {"name": "judger"} if call is register_cpu_resources else {}
    with pytest.raises(ShardConfigError, match=f"{ours} and {theirs} are the same argument"):
        call(**{ours: value, theirs: value}, **more)


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        ("build_actors", {"actor_num_cpus": 4}, "Write actor_num_cpus_per_worker"),
        ("build_actor", {"actor_num_cpus_per_worker": 4}, r"Write actor_num_cpus\."),
        ("build_actor", {"actor_memory_per_worker": 4}, r"Write actor_memory\."),
        ("build_actor", {"actor_num_cpus": -1}, "actor_num_cpus must be a number"),
        ("build_actors", {"actor_memory_per_worker": "much"}, "actor_memory_per_worker: 'much'"),
        ("build_actor", {"capture_child_tasks": "no"}, "capture_child_tasks must be True or False"),
        ("get_pg_options", {"num_cpus": "2"}, "num_cpus must be a number"),
    ],
)
def test_a_slip_is_refused(call, options, words):
    class Judger:
        def __init__(self): ...

    with pytest.raises(ShardConfigError, match=words):
        getattr(CPUActorLauncher, call)(Judger, **options)


def test_the_other_builders_option_reaches_a_constructor_that_takes_anything(judger_cls, caplog):
    kwargs = {"actor_num_cpus": 4}
    assert for_constructor(CPUActorLauncher.to_actor_class(judger_cls), [], kwargs, {}) == kwargs
    assert "To size the actor, write actor_num_cpus_per_worker" in caplog.text


def test_an_override_that_xtuner_would_call_is_not_passed_over_in_silence(judger_cls, caplog):
    class Tagging(AutoCPUWorkers):
        @classmethod
        def build_actor(cls, *args, **kwargs):
            return super().build_actor(*args, tag=1, **kwargs)

    assert AutoCPUWorkers.build_actors(worker_cls=judger_cls, num_workers=0) == [] and not caplog.text
    Tagging.build_actors(judger_cls, num_workers=0)
    with pytest.raises(AssertionError, match="pg must be"):
        Tagging.from_placement_group(judger_cls, "config", None)
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "build_actors does not call Tagging.build_actor",
        "from_placement_group does not call Tagging.build_actor",
    ]


@pytest.mark.parametrize(
    ("constructor", "told"),
    [
        (lambda self, config, num_cpus: None, True),
        (lambda self, config, verbose=False, num_cpus=1: None, True),
        (lambda self, *configs, num_cpus: None, True),
        (lambda self, config: None, False),
        (lambda self, config, **kwargs: None, False),
        (lambda self, num_cpus: None, False),
        (lambda self, config, num_cpus=1, /: None, False),
    ],
)
def test_a_constructor_gets_num_cpus_only_if_it_names_it(constructor, told):
    heir = type("Heir", (type("Worker", (), {"__init__": constructor}),), {})
    assert ("num_cpus" in open_parameters(CPUActorLauncher.to_actor_class(heir), ["config"])) is told


def test_a_constructor_that_names_an_option_of_the_launcher_is_not_passed_over_in_silence(caplog):
    class Server:
        def __init__(self, actor_num_cpus, capture_child_tasks=False, start_timeout=5): ...

    server = CPUActorLauncher.to_actor_class(Server)
    given = {"actor_num_cpus": 2, "actor_memory": MIB, "capture_child_tasks": None, "start_timeout": None}
    assert for_constructor(server, [], {}, given) == {"actor_num_cpus": 2} and not caplog.text
    assert for_constructor(server, [3], {}, given | {"start_timeout": 9}) == {}
    assert "start_timeout is an option of the launcher, so Server's constructor" in caplog.text
