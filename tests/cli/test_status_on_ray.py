"""`shardgym status` and `shardgym logs` from another process, as in a second terminal."""

import contextlib
import json
import os
import subprocess
import sys

import shardgym as sg
from shardgym.cluster.embedded import notes
from shardgym.status.finding import find
from tests.envs import config, kinds, numbered, shard
from tests.support import ROOT, eventually

KEY = "sk-0123456789abcdef"
CHATTY = "tests.process.disks:Chatty"
POOL_ONLY = """
import sys, shardgym
pool = shardgym.WorkerPool(abs)
pool.map([-1, -3])
print(flush=True)
sys.stdin.read()
"""


def another_terminal():
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}


def shardgym(*arguments, **options):
    command = [sys.executable, "-m", "shardgym", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=another_terminal(), cwd=ROOT, **pipes, **options)


@contextlib.contextmanager
def pool_only_job(address):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", POOL_ONLY], env={**os.environ, "RAY_ADDRESS": address}, **pipes
    ) as job:
        job.stdout.readline()
        yield job


def parts(address):
    return {part.name: part for job in find(address).jobs for part in job.parts}


def test_all_holders_count_and_a_killed_job_is_gone(ray_cluster, tmp_path, monkeypatch):
    import ray

    @ray.remote(num_cpus=0)
    class Holder:
        def run(self, gym, rows):
            self.gym = gym
            return kinds(gym.run_rollouts(rows))

    address = ray_cluster.address
    with pool_only_job(address) as other, sg.build_sharded_gym_actors(config(shard(kind="SyncEnv"))) as gym:
        holder = Holder.remote()
        list(gym.run_rollouts(numbered(3)))
        assert ray.get(holder.run.remote(gym, [{"n": 5}, {"do": "raise"}]), timeout=60) == ["ok", "error"]
        holder.run.remote(gym, numbered(1, sleep=600))
        mine = gym.submit({"sleep": 600})
        eventually(lambda: ((env := parts(address)["env"]).running, env.queued) == (1, 1))
        ray.kill(holder)
        eventually(lambda: ((env := parts(address)["env"]).running, env.queued) == (1, 0))
        eventually(lambda: parts(address)["abs"].rows == 2)

        out, err = shardgym("status", "--json", "--address", address).communicate(timeout=60)
        jobs = {job["pid"]: job["parts"] for job in json.loads(out)["jobs"]}
        figures = {
            pid: (part["name"], part["rows"], part["failed"], part["mean_reward"])
            for pid, (part,) in jobs.items()
        }
        assert figures == {os.getpid(): ("env", 5, 1, 2.0), other.pid: ("abs", 2, 0, 2.0)} and not err
        assert os.environ["RAY_AUTH_TOKEN"] not in out

        other.kill()
        monkeypatch.setattr(notes, "_temp_folders", lambda: [str(tmp_path)])
        with notes.published(address, os.environ["RAY_AUTH_TOKEN"]):
            eventually(lambda: list(parts(None)) == ["env"])
        mine.cancel()
    assert parts(address) == {}


def test_logs_of_a_replica_that_has_died_and_of_one_that_is_followed(ray_cluster, cli):
    address = ray_cluster.address
    chatty = shard(entrypoint=CHATTY, replicas=2, options={"say": f"key {KEY}", "api_key": KEY})
    with sg.build_sharded_gym_actors(config(chatty, max_restarts=0)) as gym:
        (dead,) = gym.run_rollouts([{"say": "last \x1b[2J[red]words", "exit": 7}])
        eventually(lambda: "failed" in cli("status", "--address", address).out)
        name = f"env/{dead.replica}"
        done = cli("logs", name, "--address", address)
        assert done.code == 0 and f"{name} worker | key ***\n" in done.out and "\x1b" not in done.out
        assert r"last \x1b[2J[red]words" in done.out and f"env/{1 - dead.replica} " not in done.out

        follower = shardgym("logs", f"env/{1 - dead.replica}", "--follow", "--address", address)
        assert follower.stdout.readline().endswith("key ***\n")
        list(gym.run_rollouts([{"say": "later"}]))
        assert follower.stdout.readline().endswith("later\n")
    assert follower.communicate(timeout=60) == ("", "The job has ended.\n") and follower.returncode == 0
