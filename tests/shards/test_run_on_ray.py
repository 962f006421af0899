import asyncio
import math
import os
import signal
import time
import urllib.request

import pytest

import shardgym as sg
from tests.envs import by_index, config, kinds, numbered, shard
from tests.support import all_gone, eventually, family, port_is_free, restarted

pytestmark = pytest.mark.usefixtures("ray_cluster")


def build(kind="AsyncEnv", replicas=1, keys=None, **options):
    options = {name: str(value) if name == "folder" else value for name, value in options.items()}
    return sg.build_sharded_gym_actors(
        config(shard(kind=kind, replicas=replicas, options=options), **(keys or {}))
    )


@pytest.mark.parametrize("kind", ["SyncEnv", "AsyncEnv"])
def test_bad_rows_fail_alone_and_their_errors_arrive_whole(kind, tmp_path):
    with build(kind, folder=tmp_path) as gym:
        rows = [
            {"do": "locked"},
            {"do": "keywords"},
            {"n": 2, "sleep": 1000},
            {"n": 3, "do": "large"},
            *numbered(12),
        ]
        outcomes = by_index(gym.run_rollouts(rows, timeout=2))
        assert kinds(outcomes) == ["error", "error", "timeout"] + ["ok"] * 13
        seen = [
            (f.type_name, f.message, f.http_status, "in act" in f.traceback)
            for f in (o.failure for o in outcomes[:2])
        ]
        assert seen == [
            ("LockedError", "holds a lock", 503, True),
            ("KeywordError", "needs keywords", 429, True),
        ]
        assert outcomes[3].value["blob"] == b"\3" * 3_000_000
        assert [(status.in_flight, status.restarts) for status in gym.status()] == [(0, 0)]
        if kind == "AsyncEnv":
            eventually((tmp_path / "cancelled-2").exists)
        else:
            assert next(gym.run_rollouts([{"do": "own loop"}])).value == {"main": True}

        for _ in gym.run_rollouts([{}, {"n": 99, "sleep": 1000}]):
            eventually((tmp_path / "began-99").exists)
            break

        async def twin():
            return [out async for out in gym.arun_rollouts(numbered(3), timeout=30)]

        assert kinds(asyncio.run(twin())) == ["ok"] * 3
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("kind", ["SyncEnv", "AsyncEnv"])
def test_a_row_stuck_in_c_is_killed_and_costs_neither_a_restart_nor_the_rows_behind_it(kind):
    with build(kind, keys={"max_restarts": 0}) as gym:
        stuck_pid = gym.status()[0].worker_pid
        outcomes = gym.run_rollouts([{"do": "stick"}, *numbered(5)], timeout=1, retries=1)
        assert kinds(outcomes) == ["timeout"] + ["ok"] * 5
        assert all_gone([stuck_pid])


def test_async_work_that_outlasts_its_row_is_killed_at_no_charge():
    with build(keys={"max_restarts": 0, "health_timeout": 1, "max_in_flight": 1}) as gym:
        for lives, how in enumerate(["stick in a task", "stick in a thread", "ignore cancel"]):
            stuck_pid = restarted(gym, times=lives).worker_pid
            assert kinds(gym.run_rollouts([{"do": how}, {}], timeout=0.5)) == ["timeout", "ok"]
            assert all_gone([stuck_pid])


def test_sigterm_from_outside_crashes_the_running_rows_and_spares_the_others(tmp_path):
    with build(folder=tmp_path) as gym:
        stream = gym.run_rollouts([{"n": -1, "sleep": 1000}] + [{"n": 1}] * 6000)
        outcomes = [next(stream)]
        os.kill(gym.status()[0].worker_pid, signal.SIGTERM)
        parked, *others = by_index([*outcomes, *stream])
    assert parked.failure.kind == "crashed" and "SIGTERM" in parked.failure.message
    assert all(out.value["reward"] == 1 if out.ok else out.failure.kind == "crashed" for out in others)
    assert others[-1].ok


def test_on_progress_may_look_at_the_shards_through_a_restart_and_a_shutdown():
    seen, gyms = [], []

    def on_progress(status):
        seen.extend((gym.status()[0].state, gym.metrics()["env/restarts"]) for gym in gyms)

    with sg.build_sharded_gym_actors(config(), on_progress=on_progress) as gym:
        gyms.append(gym)
        os.kill(gym.status()[0].worker_pid, signal.SIGKILL)
        restarted(gym)
        assert kinds(gym.run_rollouts([{}], retries=1)) == ["ok"]
    assert (seen[0], seen[-2], seen[-1]) == (("restarting", 0), ("ready", 1), ("stopped", 1))


def test_a_required_variable_has_the_drivers_value_unless_the_shard_sets_it(monkeypatch):
    monkeypatch.setenv("HOME", "/of/the/driver")
    monkeypatch.setenv("JUDGE", "the driver's")
    cfg = config(shard(runtime_env={"env_vars": {"JUDGE": "its own"}}), required_env=["HOME", "JUDGE"])
    with sg.build_sharded_gym_actors(cfg) as gym:
        seen = next(gym.run_rollouts([{"do": "environ"}])).value
    assert (seen["HOME"], seen["JUDGE"]) == ("/of/the/driver", "its own")


def test_a_thousand_parked_rows_hold_up_neither_health_nor_status_nor_shutdown():
    with build(keys={"health_timeout": 2}) as gym:
        stream = gym.run_rollouts([{"sleep": 1000}] * 1000 + [{}])
        outcomes = [next(stream)]
        time.sleep(3)
        assert [(s.state, s.in_flight, s.restarts) for s in gym.status()] == [("ready", 1000, 0)]
    assert kinds([*outcomes, *stream]) == ["cancelled"] * 1000 + ["ok"]


def test_a_busy_replica_is_not_taken_for_dead_and_a_frozen_one_is():
    with build("SyncEnv", keys={"health_timeout": 2}) as gym:
        assert kinds(gym.run_rollouts([{"sleep": 7}])) == ["ok"]
        (before,) = gym.status()
        assert before.restarts == 0
        processes = family(before.pid)
        os.kill(before.pid, signal.SIGSTOP)
        (outcome,) = gym.run_rollouts([{}], retries=1)
        assert outcome.ok and outcome.attempts == 2
        assert all_gone(processes)


def test_a_row_that_keeps_killing_replicas_fails_and_the_shard_lives(tmp_path):
    with build(keys={"max_restarts": 1}, folder=tmp_path) as gym:
        rows = [*numbered(5, sleep=0.5), {"do": "segfault"}]
        outcomes = by_index(gym.run_rollouts(rows, retries=10))
        assert kinds(outcomes) == ["ok"] * 5 + ["crashed"]
        assert "SIGSEGV" in outcomes[5].failure.message and outcomes[5].attempts == 2
        restarted(gym, times=2)
        (tmp_path / "sick").touch()
        assert "the sandbox is gone" in next(gym.run_rollouts([{"sleep": 100}])).failure.message
        assert kinds(gym.run_rollouts([{}])) == ["ok"]
        os.kill(restarted(gym, times=3).pid, signal.SIGKILL)
        eventually(lambda: gym.status()[0].state == "failed")
        assert "max_restarts" in next(gym.run_rollouts([{}])).failure.message


def test_a_row_that_is_unlucky_three_times_passes_while_replicas_die_without_it(tmp_path):
    with build(keys={"max_restarts": 5}, folder=tmp_path) as gym:
        for deaths in (1, 3):
            (out,) = gym.run_rollouts([{"do": "unlucky", "n": deaths, "deaths": deaths}], retries=8)
            assert (out.failure, out.attempts) == (None, deaths + 1)


def test_no_descendant_or_port_outlives_an_actor_however_it_ends():
    import ray

    def kill_through_ray(gym):
        ray.kill(gym._dispatcher.table.records["env/0"].actor)

    endings = [
        kill_through_ray,
        lambda gym: os.kill(gym.status()[0].pid, signal.SIGKILL),
        lambda gym: gym.shutdown(),
    ]
    with build(grandchild=True) as gym:
        for lives, end in enumerate(endings):
            processes = family(restarted(gym, times=lives).pid)
            port = next(gym.run_rollouts([{}])).value["port"]
            assert len(processes) >= 5 and not port_is_free(port)
            end(gym)
            assert all_gone(processes) and port_is_free(port)


def test_other_actors_and_tasks_use_the_shards_through_restarts(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Collector:
        def __init__(self, gym):
            self.gym = gym

        async def rewards(self):
            outcomes = [out async for out in self.gym.arun_rollouts(numbered(3), retries=1)]
            return [out.value["reward"] for out in by_index(outcomes)]

        def states(self):
            return [status.state for status in self.gym.status()]

    with build() as gym:

        @ray.remote(num_cpus=0)
        def captured():
            with gym:
                return list(gym.run_rollouts([{"n": 5}]))

        assert ray.get(captured.remote(), timeout=60)[0].value["reward"] == 5
        collector = Collector.remote(gym)
        assert ray.get(collector.rewards.remote(), timeout=60) == [0, 1, 2]
        # Copies find the replicas through an actor, which must share the owner's node and outlive a kill.
        directory = ray._private.state.actors(gym.__reduce__()[1][1]._actor_id.hex())
        assert directory["Address"]["NodeID"] == ray_cluster.node_ids[0]
        os.kill(directory["Pid"], signal.SIGKILL)
        os.kill(gym.status()[0].pid, signal.SIGKILL)
        assert ray.get(collector.rewards.remote(), timeout=60) == [0, 1, 2]
        assert gym.status()[0].restarts == 1
    eventually(lambda: ray.get(collector.states.remote(), timeout=60) == ["stopped"])
    ray.kill(collector)


def test_the_group_of_an_owner_that_was_killed_makes_way_for_the_next():
    import ray

    cfg = config(shard(actor_cpus=4, nodes="gpu"), placement_timeout=20)

    @ray.remote(num_cpus=0)
    class Trainer:
        def start(self):
            self.gym = sg.build_sharded_gym_actors(cfg)
            return self.gym.status()[0].pid

    trainer = Trainer.remote()
    processes = family(ray.get(trainer.start.remote(), timeout=60))
    ray.kill(trainer)
    assert all_gone(processes)
    with sg.build_sharded_gym_actors(cfg) as gym:
        assert kinds(gym.run_rollouts([{}])) == ["ok"]


def test_metrics_reach_rays_exporter(ray_cluster):
    import ray

    port = next(
        node["MetricsExportPort"] for node in ray.nodes() if node["NodeID"] == ray_cluster.node_ids[0]
    )
    wanted = {
        "rows": 4,
        "failures": 1,
        "latency_seconds_count": 4,
        "restarts": 0,
        "in_flight": 0,
        "ready_replicas": 1,
    }

    def exported():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {os.environ['RAY_AUTH_TOKEN']}")]
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
            lines = [line for line in response.read().decode().splitlines() if 'shard="watched"' in line]
        names = (
            line.partition("{")[0].removeprefix("ray_shardgym_").removesuffix("_total") for line in lines
        )
        values = {name: float(line.split()[-1]) for name, line in zip(names, lines, strict=True)}
        time.sleep(0.5)
        return wanted.items() <= values.items()

    with sg.build_sharded_gym_actors(config(shard("watched"))) as gym:
        list(gym.run_rollouts([*numbered(3), {"do": "raise"}]))
        eventually(exported, 60)


def test_a_reward_that_is_no_number_is_masked_with_its_result():
    rows = [{"do": "echo", "reward": reward} for reward in (math.inf, math.nan, None, 0, [1.0])]
    with build() as gym:
        outcomes = by_index(gym.run_rollouts([*rows, {"do": "echo"}]))
    assert kinds(outcomes) == ["masked"] * 3 + ["ok"] * 3
    assert outcomes[0].failure.result == rows[0]


def test_rows_do_not_wait_for_a_thread(tmp_path):
    with build(keys={"max_in_flight": 64}, folder=tmp_path) as gym:
        rows = [{"n": n, "do": "meet in a thread"} for n in range(64)]
        assert kinds(gym.run_rollouts(rows, timeout=30)) == ["ok"] * 64


def test_rows_that_block_the_loop_do_not_use_up_each_others_deadlines():
    with build() as gym:
        assert kinds(gym.run_rollouts(numbered(12, do="block"), timeout=2)) == ["ok"] * 12
