"""A driver on another host loses the head."""

import subprocess
import sys
import time

from tests.support import eventually, live_groups

DRIVER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import shardgym as sg
from shardgym.errors import PoolTimeoutError

# Ray prints its notices to stdout, at any moment: here, of the replica that ended while the head was away.
answers, sys.stdout = sys.stdout, sys.stderr

def say(*words):
    print(*words, file=answers, flush=True)

def shards():
    shard = {"name": "env", "backend": "python", "entrypoint": "shardgym.demo:AddFractions", "actor_cpus": 0.5}
    return sg.build_sharded_gym_actors({"shards": [shard | {"nodes": {"host": "node2"}}]})

kept, ended = shards(), shards()
say("up")
input()
patient = ThreadPoolExecutor().submit(sg.WorkerPool, abs, cpus_per_worker=0.5)
try:
    sg.WorkerPool(abs, pg_ready_timeout=1)
except PoolTimeoutError as error:
    assert "head has not answered" in str(error), error
    ended.shutdown()
    say(kept.status()[0].state)
with patient.result() as pool:
    say(pool.map([-1])[0].value, kept.status()[0].state, kept.status()[0].restarts)
input()
"""


def test_deadlines_hold_while_the_head_is_cut_off_for_12_s_and_nothing_is_lost(hosts):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with hosts.popen("node1", sys.executable, "-c", DRIVER, **pipes) as driver:
        try:
            assert driver.stdout.readline() == "up\n"
            hosts.cut("head")
            heal_at = time.monotonic() + 12
            print(file=driver.stdin, flush=True)
            assert driver.stdout.readline() == "ready\n"
            time.sleep(max(heal_at - time.monotonic(), 0))
            hosts.heal()
            assert driver.stdout.readline() == "1 ready 0\n"
            eventually(lambda: len(live_groups()) == 1)
            driver.communicate("\n", timeout=60)
        finally:
            driver.kill()
    assert driver.returncode == 0
