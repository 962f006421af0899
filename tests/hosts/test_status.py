import os
import signal
import subprocess
import sys

import shardgym as sg
from shardgym.status.finding import find
from tests.hosts.test_logs import on
from tests.support import eventually


def greet(name):
    print(f"hello {name}", flush=True)


def test_status_and_logs_are_read_on_a_host_that_has_no_part_in_the_job(hosts):
    def on_node2(*arguments, **options):
        return hosts.run(
            "node2", sys.executable, "-m", "shardgym", *arguments, "--address", hosts.ray_address, **options
        )

    with (
        sg.build_sharded_gym_actors({**on("node1"), "max_restarts": 0}) as gym,
        sg.WorkerPool(greet, 3) as pool,
    ):
        list(gym.run_rollouts([{"say": "last words"}]))
        pool.map(["pool"])
        os.kill(gym.status()[0].pid, signal.SIGKILL)
        eventually(lambda: find(hosts.ray_address).jobs[0].parts[0].replicas[0].state == "failed")
        assert "failed      #0 on node1" in on_node2("status").stdout
        for name, words in (("env/0", "last words"), ("greet", "hello pool")):
            done = on_node2("logs", name)
            assert done.returncode == 0 and done.stdout.count(words) == 1, done.stderr


def test_logs_are_followed_from_another_host_which_is_told_when_theirs_is_lost(hosts):
    command = (sys.executable, "-m", "shardgym", "logs", "env", "--address", hosts.ray_address)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with sg.build_sharded_gym_actors({**on("node1", options={"say": "first"}), "max_restarts": 0}) as gym:
        follower = hosts.popen("node2", *command, "--follow", **pipes)
        assert follower.stdout.readline().endswith("first\n")
        list(gym.run_rollouts([{"say": "later"}]))
        assert follower.stdout.readline().endswith("later\n")
        hosts.crash("node1")
        assert "on node1 cannot be read" in follower.stderr.readline()
    assert follower.communicate(timeout=60)[1].endswith("The job has ended.\n")
