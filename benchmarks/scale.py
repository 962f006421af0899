"""How planning, fitting and starting grow with the job, in real time on the fake cluster."""

import gc
import sys
import time

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show
from shardgym.testing import FakeCluster

ROUNDS = 5


def start_seconds(replicas: int, nodes: int) -> float:
    cpu_nodes = nodes // 3
    cluster = FakeCluster([{"CPU": 16}] * cpu_nodes + [{"CPU": 16, "GPU": 8}] * (nodes - cpu_nodes))
    shards = [
        {
            "name": f"s{n}",
            "config_paths": [f"resources_servers/s{n}/s{n}.yaml"],
            "replicas": replicas // 10,
            "actor_cpus": 4 + n,
        }
        for n in range(10)
    ]
    cfg = {
        "shards": shards,
        "placement_strategy": "SPREAD",
        "port_range_low": 10_000,
        "port_range_high": 29_999,
    }
    gc.collect()
    began = time.perf_counter()
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        seconds = time.perf_counter() - began
        if [status.state for status in gym.status()] != ["ready"] * replicas:
            raise RuntimeError("not every replica is ready")
    return seconds


def main(argv: list[str]) -> list[Comparison]:
    start_seconds(100, 75)
    sizes = {"large": lambda: start_seconds(1000, 752), "small": lambda: start_seconds(100, 75)}
    got = interleave(sizes, ROUNDS)
    name = "Plan, fit and start 1,000 replicas on 752 fake nodes"
    return [Comparison(name, "100 replicas on 75", "s", got["large"], got["small"], 15, at_most=True)]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
