"""What a host that is cut off costs the replicas on the other two hosts of `tests/hosts/rig.py`. Needs root.

One stream feeds a replica on each host. The cut is long enough for the driver to give its replica up and
start another. Each sample has new shards, and counts only the outcomes of the two other replicas.
"""

import argparse
import itertools
import logging
import sys
import threading
import time

import ray

import shardgym as sg
from benchmarks import envs
from benchmarks.chaos_hosts import within
from benchmarks.harness import Comparison, interleave, show
from tests.hosts import rig
from tests.hosts.controls import Hosts

CUT_HOST = "node2"
ROW_SECONDS = 0.1
WARM_UP_SECONDS = 1


def sample(hosts: Hosts, seconds: float, is_cut: bool) -> tuple[float, float]:
    """The other replicas' rows each second, and the longest that either went without an outcome."""
    config = envs.config("Square", 3, {"seconds": ROW_SECONDS}, max_in_flight=16, placement_strategy="SPREAD")
    within(60, lambda: ray.available_resources().get("CPU") == sum(hosts.cpus.values()))
    with sg.build_sharded_gym_actors(config) as gym:
        if sorted(status.host for status in gym.status()) != sorted(hosts.names):
            raise RuntimeError(f"The replicas are not one on each host: {gym.status()}")
        begin = time.monotonic() + WARM_UP_SECONDS
        times = {status.replica: [begin] for status in gym.status() if status.host != CUT_HOST}
        if is_cut:
            threading.Timer(WARM_UP_SECONDS, hosts.cut, [CUT_HOST]).start()
        for out in gym.run_rollouts(({"n": n} for n in itertools.count()), retries=1):
            if (now := time.monotonic()) > begin + seconds:
                break
            if now > begin and out.ok and out.replica in times:
                times[out.replica].append(now)
        hosts.heal()
    hosts.revive(CUT_HOST)
    # TCP takes a while to notice that the link is back.
    ray.get(ray.remote(label_selector={"host": CUT_HOST})(lambda: None).remote(), timeout=120)
    pauses = (b - a for each in times.values() for a, b in itertools.pairwise([*each, now]))
    return sum(len(each) - 1 for each in times.values()) / seconds, max(pauses)


def run(hosts: Hosts, args: argparse.Namespace) -> list[Comparison]:
    logging.disable(logging.WARNING)
    contenders = {
        "cut": lambda: sample(hosts, args.seconds, True),
        "whole": lambda: sample(hosts, args.seconds, False),
    }
    got = interleave(contenders, args.rounds)
    (rates, pauses), (usual_rates, usual_pauses) = (zip(*got[name], strict=True) for name in contenders)
    return [
        Comparison(
            "Other replicas' rows while one host is cut", "no cut", "rows/s", rates, usual_rates, 0.95
        ),
        Comparison(
            "Their longest stall, rows of 0.1 s", "no cut", "s", pauses, usual_pauses, 2, at_most=True
        ),
    ]


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=25, help="how long each cut lasts")
    parser.add_argument("--rounds", type=int, default=3)
    return rig.call(run, parser.parse_args(argv))


if __name__ == "__main__":
    show(main(sys.argv[1:]))
