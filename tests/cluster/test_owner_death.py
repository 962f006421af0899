"""What a process owns ends with it, and not before."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import shardgym as sg
from shardgym.process import marks
from tests.support import alive, all_gone, eventually, family, live_groups, python

DRIVER = """
import json, multiprocessing, os, sys, time

def fork():
    (loader := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
    return loader.pid

forks = []
if "RAY_ADDRESS" in os.environ:  # One fork is older than any import of shardgym.
    import ray
    ray.init(_node_ip_address="127.0.0.1")
    forks.append(fork())
import ray, shardgym as sg
from tests.envs import config

class Worker:
    def __init__(self, config): pass
    def pid(self): return os.getpid()

gym, pool = sg.build_sharded_gym_actors(config()), sg.WorkerPool(abs, memory_per_worker=None)
workers, group = sg.AutoCPUWorkers.from_config(Worker, None, sg.CPUResourcesConfig())
actors = [gym.status()[0].pid, pool.status()[0].host_pid, ray.get(workers[0].pid.remote())]
print(json.dumps([[*forks, fork()], actors]), flush=True)
time.sleep(600)
"""


def kill_a_driver_with_forks(env):
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER], env=os.environ | env, stdout=subprocess.PIPE
    ) as driver:
        forks = []
        try:
            forks, actors = json.loads(driver.stdout.readline())
            processes = {pid for root in (driver.pid, *actors) for pid in family(root)} - set(forks)
            driver.send_signal(signal.SIGSTOP)
            time.sleep(1)
            assert all(map(alive, actors))
            driver.kill()
            assert all_gone(processes, 10)
            if env:
                eventually(lambda: not live_groups(), 10)
            assert all(map(alive, forks))
        finally:
            driver.kill()
            for pid in filter(alive, forks):
                os.kill(pid, signal.SIGKILL)


def test_a_killed_driver_leaves_nothing_on_a_joined_cluster_although_its_forks_live(ray_cluster):
    kill_a_driver_with_forks({"RAY_ADDRESS": ray_cluster.address})


def test_an_owner_that_is_an_actor_is_watched_only_while_it_owns_something(ray_cluster):
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def open(self):
            self.pool = sg.WorkerPool(abs)
            return os.getpid(), self.pool.status()[0].host_pid

        def close(self):
            self.pool.shutdown()

        def fork(self):
            if not (pid := os.fork()):
                os.setsid()
                time.sleep(600)
                os._exit(0)
            return pid

    trainer = Trainer.remote()
    pid, _ = ray.get(trainer.open.remote(), timeout=60)
    assert psutil.Process(pid).children()
    ray.get(trainer.close.remote(), timeout=60)
    assert not psutil.Process(pid).children()
    _, host = ray.get(trainer.open.remote(), timeout=60)
    processes, fork = family(host), ray.get(trainer.fork.remote(), timeout=60)
    try:
        os.kill(pid, signal.SIGKILL)
        assert all_gone(processes, 10) and alive(fork)
    finally:
        os.kill(fork, signal.SIGKILL)

    def swept():
        with pytest.raises(sg.CPUCapacityError):
            sg.WorkerPool(abs, cpus_per_worker=5)
        return not live_groups()

    eventually(swept, 10)


@pytest.mark.parametrize("way", ["release", "remove the group", "SIGKILL"])
def test_a_cpu_actors_daemons_end_with_it_and_no_others(ray_cluster, way):
    import ray

    class Worker:
        def __init__(self, config):
            self.daemon = self.start_daemon()

        def start_daemon(self):
            """In a session of its own, with no parent, no variable and no descriptor of ours."""
            script = "setsid env -i sleep 600 >/dev/null & echo $!"
            return int(subprocess.check_output(["sh", "-c", script]))

        def pids(self):
            if not (fork := os.fork()):
                os.setsid()
                time.sleep(600)
                os._exit(0)
            return os.getpid(), self.daemon, self.start_daemon(), fork

    config = sg.CPUResourcesConfig(num_workers=1 + (way == "release"), pg_pack_strategy="PACK")
    workers, group = sg.AutoCPUWorkers.from_config(Worker, None, config)
    try:
        doomed, *others = ray.get([worker.pids.remote() for worker in workers], timeout=60)
        assert all(map(alive, doomed))
        if way == "release":
            sg.AutoCPUWorkers.release(workers[:1])
        elif way == "SIGKILL":
            os.kill(doomed[0], signal.SIGKILL)
        else:
            ray.util.remove_placement_group(group)
        assert all_gone(doomed, 10)
        assert all(alive(pid) for pids in others for pid in pids)
    finally:
        ray.util.remove_placement_group(group)
    assert all_gone([pid for pids in others for pid in pids], 10)


def test_an_actor_that_is_given_a_cpu_actor_of_its_own_name_is_not_taken_for_one(ray_cluster):
    import ray

    class Worker:
        def __init__(self, peers):
            pass

        def limits(self):
            return Path("/proc/self/limits").read_text()

    workers, group = sg.AutoCPUWorkers.from_config(Worker, None, sg.CPUResourcesConfig())

    def limits(self):  # The handles come with the class.
        return workers and Path("/proc/self/limits").read_text()

    namesake = type("Worker", (), {"__module__": "trainer", "limits": limits})
    others = [
        ray.remote(Worker).remote(None),
        ray.remote(Worker).remote(workers),
        ray.remote(namesake).remote(),
    ]
    try:
        ours, plain, *given = ray.get([each.limits.remote() for each in (*workers, *others)], timeout=60)
        assert ours != plain and given == [plain, plain]
    finally:
        for other in others:
            ray.kill(other)
        ray.util.remove_placement_group(group)


def test_ray_shutdown_dismisses_the_sentry(ray_cluster):
    script = (
        "import psutil, ray; from shardgym.cluster.ray import departure\n"
        "ray.init(_node_ip_address='127.0.0.1', log_to_driver=False); departure.watch('for good')\n"
        "count = lambda: len(psutil.Process().children())\n"
        "before = count(); ray.shutdown(); print(before, count())"
    )
    done = python("-c", script, env={"RAY_ADDRESS": ray_cluster.address})
    assert done.stdout == "1 0\n", done.stderr


def test_a_mark_is_found_under_another_user_and_one_that_may_not_be_killed_is_left(monkeypatch):
    def refuse(*args):
        raise PermissionError

    mark = marks.new_mark()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: marks.wear(mark)) as one:
        monkeypatch.setattr(marks.resource, "prlimit", refuse)
        with monkeypatch.context() as patch:
            patch.setattr(os, "kill", refuse)
            marks.kill_marked(mark)
        marks.kill_marked(mark._replace(value=mark.value + 1))
        assert one.poll() is None
        marks.kill_marked(mark)
        assert one.wait(10) == -signal.SIGKILL


def test_a_mark_takes_another_limit_where_the_first_is_capped():
    script = (
        "import resource; from shardgym.process import marks; resource.setrlimit(10, (5, 5));"
        "marks.wear(mark := marks.new_mark()); print(*mark, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as one:
        mark = marks.Mark(*map(int, one.stdout.readline().split()))
        marks.kill_marked(mark._replace(value=mark.value + 1))
        assert one.poll() is None
        marks.kill_marked(mark)
        assert one.wait(10) == -signal.SIGKILL
