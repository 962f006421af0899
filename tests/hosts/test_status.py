import os
import signal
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
