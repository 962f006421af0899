"""Ray's head stops answering, and its sockets stay open."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import shardgym as sg
from shardgym.cluster import head
from shardgym.errors import PoolTimeoutError, WorkerStartError
from tests.envs import config, kinds, numbered
from tests.support import all_gone, eventually, family, footprint, live_groups, python

pytestmark = pytest.mark.ray

# Far above our deadlines here, and far below Ray's own.
SECONDS = 30


class Worker:
    def __init__(self, config=None):
        pass


def gcs_below(pid):
    return next(each for each in psutil.Process(pid).children(recursive=True) if each.name() == "gcs_server")


def test_our_deadlines_and_errors_hold_and_what_was_left_goes_when_the_head_is_back(monkeypatch):
    import ray

    monkeypatch.setattr(head, "SILENCE_SECONDS", 3)
    size, auto, launcher = sg.CPUResourcesConfig(), sg.AutoCPUWorkers, sg.CPUActorLauncher
    with sg.local_cluster([{"CPU": 12}]) as cluster, ThreadPoolExecutor(16) as threads:
        kept, ended, pool = *(sg.build_sharded_gym_actors(config()) for _ in range(2)), sg.WorkerPool(abs)
        workers, group = auto.from_config(Worker, None, size)
        processes = footprint(ended) + family(pool.status()[0].host_pid)
        refused = [
            (PoolTimeoutError, lambda: sg.WorkerPool(abs, pg_ready_timeout=1)),
            (sg.ShardSetupError, lambda: sg.build_sharded_gym_actors(config(placement_timeout=1))),
            (PoolTimeoutError, lambda: launcher.build_placement_group(size, 1)),
            (PoolTimeoutError, lambda: auto.from_config(Worker, None, size, pg_ready_timeout=1)),
            (WorkerStartError, lambda: launcher.build_actor(Worker, start_timeout=1)),
            (WorkerStartError, lambda: launcher.build_actor(Worker, pg=group, start_timeout=0)),
            (WorkerStartError, lambda: auto.from_placement_group(Worker, None, group)),
            (sg.ShardGymError, lambda: sg.CPUResourceManager().register("judge", size)),
        ]
        joiner = f"import shardgym as sg; sg.build_sharded_gym_actors({config(placement_timeout=1)})"
        (gcs := gcs_below(os.getpid())).suspend()
        try:
            joining = threads.submit(python, "-c", joiner, env={"RAY_ADDRESS": cluster.address})
            failing = [(kind, threads.submit(call)) for kind, call in refused]
            assert kinds(kept.run_rollouts(numbered(2))) == kinds(pool.map([1, 2])) == ["ok"] * 2
            endings = [
                ended.shutdown,
                pool.shutdown,
                lambda: auto.release(workers),
                kept.status,
                kept.metrics,
            ]
            for future in [threads.submit(call) for call in endings]:
                future.result(SECONDS)
            for kind, future in failing:
                with pytest.raises(kind, match="head has not answered for 3 s"):
                    future.result(SECONDS)
            assert "its head has not answered for 3 s" in joining.result(SECONDS).stderr
        finally:
            gcs.resume()
        assert all_gone(processes)
        ray.util.remove_placement_group(group)
        eventually(lambda: len(live_groups()) == 1)
        assert [(status.state, status.restarts) for status in kept.status()] == [("ready", 0)]
        with sg.WorkerPool(abs) as pool:
            assert pool.map([-1])[0].value == 1


DRIVER = """
import shardgym as sg
from tests.envs import config

gym, pool = sg.build_sharded_gym_actors(config()), sg.WorkerPool(abs)
print(flush=True)
input()
sg.WorkerPool(abs, pg_ready_timeout=1)
"""


def test_a_driver_exits_with_its_own_error_and_leaves_nothing():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER], text=True, **pipes) as driver:
        try:
            driver.stdout.readline()
            processes = family(driver.pid)
            gcs_below(driver.pid).suspend()
            _, printed = driver.communicate("\n", timeout=50)
        finally:
            driver.kill()
    assert driver.returncode == 1 and "PoolTimeoutError" in printed, printed
    assert all_gone(processes)
