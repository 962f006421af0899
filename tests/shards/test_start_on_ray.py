import _thread
import os
import sys
import threading
import time

import pytest

import shardgym as sg
from tests.envs import by_index, config, shard
from tests.support import alive, all_gone, eventually, footprint, live_groups

pytestmark = pytest.mark.usefixtures("ray_cluster")


def failed_start(cfg, **options):
    with pytest.raises(sg.ShardSetupError) as caught:
        sg.build_sharded_gym_actors(cfg, **options)
    assert not live_groups()
    return caught.value


def booting(folder):
    return [int(path.name.removeprefix("booting-")) for path in folder.glob("booting-*")]


def test_a_bundle_larger_than_any_node_is_refused_with_each_nodes_figures():
    error = failed_start(config(shard(actor_cpus=5), placement_timeout=1000))
    assert str(error).count("has 4 CPU") == 3 and "short by 1 CPU" in str(error)


def test_more_strictly_spread_replicas_than_nodes_are_refused():
    error = failed_start(config(shard(replicas=3, nodes="cpu"), placement_timeout=1000))
    assert "needs 3 nodes with room, and the cluster has 2" in str(error)


def test_each_replica_has_its_node_ports_and_log_folder_and_nothing_is_left(ray_cluster, tmp_path):
    cfg = config(
        shard(replicas=2), shard("gpu", actor_gpus=1, actor_memory="1GiB"), nemo_gym_log_dir=str(tmp_path)
    )
    with sg.build_sharded_gym_actors(cfg, postprocess=lambda row, result: (os.getpid(), result)) as gym:
        statuses = gym.status()
        assert {s.node_id for s in statuses[:2]} == set(ray_cluster.node_ids[:2])
        assert statuses[2].node_id == ray_cluster.node_ids[2]
        rows = [{"do": "environ", "sleep": 0.2, "task_source": name} for name in ("env", "env", "gpu")]
        pids, seen = zip(*(out.value for out in by_index(gym.run_rollouts(rows))), strict=True)
        assert set(pids) == {status.worker_pid for status in statuses}
        assert sorted(env["SHARDGYM_PORT_LOW"] for env in seen) == ["5000", "5333", "5666"]
        assert seen[2]["CUDA_VISIBLE_DEVICES"] in ("0", "1")
        processes = footprint(gym)
    assert all((tmp_path / folder / "worker.log").exists() for folder in ("env/0", "env/1", "gpu"))
    assert all_gone(processes) and not live_groups()


def test_a_fit_that_rays_greedy_scheduler_could_miss_is_placed_after_a_wait():
    import ray

    sizes = [2, 1.6, 1.6, 1.2, 0.8, 0.8]
    cfg = config(
        *(shard(f"s{n}", actor_cpus=cpus, nodes="cpu") for n, cpus in enumerate(sizes)),
        placement_strategy="SPREAD",
    )
    trainer = ray.util.placement_group([{"CPU": 1}] * 3, strategy="STRICT_SPREAD")
    assert trainer.wait(30)

    def make_room_once_the_shards_wait():
        eventually(lambda: len(live_groups()) == 2)
        ray.util.remove_placement_group(trainer)

    eventually(lambda: ray.available_resources()["CPU"] == 9)
    with pytest.raises(sg.ShardSetupError, match=r"(?s)placement_timeout \(1 s\).*short by 2 CPU"):
        sg.build_sharded_gym_actors({**cfg, "placement_timeout": 1})
    threading.Thread(target=make_room_once_the_shards_wait).start()
    with sg.build_sharded_gym_actors(cfg) as gym:
        assert len({status.node_id for status in gym.status()}) == 2


def test_a_crash_is_not_hidden_by_a_slow_shard_and_shows_its_exit_code_and_log(tmp_path):
    slow = shard("slow", options={"boot_seconds": 1000, "folder": str(tmp_path)})
    (failure,) = failed_start(
        config(slow, shard("quick", options={"boot": "exit", "boot_seconds": 1}))
    ).failures
    assert (failure.shard, failure.kind, failure.phase) == ("quick", "crashed", "constructing")
    assert "exited with code 7" in failure.message and "last words" in failure.message
    assert not any(map(alive, booting(tmp_path)))


def test_our_deadline_and_one_inside_give_different_errors():
    def slow_to_load():
        class Tokenizer:
            def __call__(self, row, result):
                return result

            def __reduce__(self):
                return time.sleep, (1000,)

        return Tokenizer()

    ours = failed_start(config(spinup_timeout=3), postprocess=slow_to_load())
    inside = failed_start(config(shard(options={"boot": "timeout"})))
    assert [error.failures[0].kind for error in (ours, inside)] == ["budget", "timeout"]
    assert "Raise spinup_timeout" in str(ours) and "spinup_timeout" not in str(inside)
    assert "timed out while starting" in str(inside) and "the judge is slow" in str(inside)


@pytest.mark.parametrize(
    ("keys", "kind", "text"),
    [
        ({"options": {"boot": "locked"}}, "error", "LockedError: holds a lock"),
        ({"options": {"boot": "keywords"}}, "error", "KeywordError: needs keywords"),
        ({"options": {"boot": "kill actor"}}, "crashed", "actor"),
        ({"runtime_env": {"working_dir": "file:///no/such/file.zip"}}, "runtime_env", "file.zip"),
        ({"runtime_env": {"working_dir": "."}}, "runtime_env", "ray.init"),
        ({"runtime_env": {"env_vars": {"A": 1}}}, "runtime_env", "env_vars"),
    ],
)
def test_each_failure_has_its_kind(keys, kind, text):
    (failure,) = failed_start(config(shard(**keys))).failures
    assert failure.kind == kind and text in failure.message


def test_a_slow_runtime_env_does_not_count_against_placement(tmp_path):
    slow_python = tmp_path / "python"
    slow_python.write_text(f'#!/bin/sh\nsleep 3\nexec {sys.executable} "$@"\n')
    slow_python.chmod(0o755)
    cfg = config(shard(runtime_env={"py_executable": str(slow_python)}), placement_timeout=1)
    with sg.build_sharded_gym_actors(cfg) as gym:
        assert gym.status()[0].start_seconds > 3


def test_ctrl_c_stays_a_keyboard_interrupt_and_leaves_nothing(tmp_path):
    def interrupt():
        eventually(lambda: len(booting(tmp_path)) == 2)
        _thread.interrupt_main()

    threading.Thread(target=interrupt).start()
    options = {"folder": str(tmp_path), "boot": "stick"}
    with pytest.raises(KeyboardInterrupt):
        sg.build_sharded_gym_actors(config(shard(replicas=2, options=options)))
    assert not live_groups() and not any(map(alive, booting(tmp_path)))
