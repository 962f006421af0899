"""What dispatch costs, and what it gains when one replica is slow."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray

import shardgym as sg
from benchmarks import envs
from benchmarks.harness import Comparison, interleave, show

ROUNDS = 15


@ray.remote(num_cpus=0)
class Yielder:
    def run(self, rows: list[Any]) -> Iterator[Any]:
        env = envs.NoOp()
        for row in rows:
            yield env.run(row)

    def one(self, row: Any) -> Any:
        return envs.NoOp().run(row)


def seconds_for(run: Callable[[list[Any]], Iterable[Any]], count: int) -> float:
    rows = [{"n": n} for n in range(count)]
    began = time.perf_counter()
    done = sum(1 for _ in run(rows))
    seconds = time.perf_counter() - began
    if done != count:
        raise RuntimeError(f"{done} results for {count} rows")
    return seconds


def values(gym: sg.ShardSet) -> Callable[[list[Any]], Iterable[Any]]:
    return lambda rows: (out.value for out in gym.run_rollouts(rows))


def no_op_rows() -> list[Comparison]:
    actor = Yielder.remote()
    with (
        sg.build_sharded_gym_actors(envs.config("NoOp")) as sync,
        sg.build_sharded_gym_actors(envs.config("AsyncNoOp")) as concurrent,
    ):

        def lone_row_ms(run: Callable[[list[Any]], Iterable[Any]]) -> float:
            return 1000 * statistics.median(seconds_for(run, 1) for _ in range(100))

        contenders = {
            "sync": lambda: 40_000 / seconds_for(values(sync), 40_000),
            "async": lambda: 20_000 / seconds_for(values(concurrent), 20_000),
            "actor": lambda: 5000 / seconds_for(lambda rows: map(ray.get, actor.run.remote(rows)), 5000),
            "lone": lambda: lone_row_ms(values(sync)),
            "call": lambda: lone_row_ms(lambda rows: [ray.get(actor.one.remote(rows[0]))]),
        }
        interleave(contenders, 1)
        got = interleave(contenders, ROUNDS)
    ray.kill(actor)
    beside = "a Ray actor yielding one row at a time"
    return [
        Comparison("No-op rows, 2 KB results", beside, "rows/s", got["sync"], got["actor"], 5),
        Comparison("The same with an async `run`", beside, "rows/s", got["async"], got["actor"]),
        Comparison(
            "Latency of a lone row", "one Ray actor call", "ms", got["lone"], got["call"], 0.6, inverse=True
        ),
    ]


def slow_replica(name: str, kind: str, seconds: float, slots: int, count: int) -> Comparison:
    actor_class = ray.remote(num_cpus=0, max_concurrency=slots)(getattr(envs, kind))
    actors = [actor_class.remote(seconds, replica) for replica in range(4)]

    def round_robin(rows: list[Any]) -> list[Any]:
        return ray.get([actors[n % 4].run.remote(row) for n, row in enumerate(rows)])

    limit = {"max_in_flight": slots} if slots > 1 else {}
    with sg.build_sharded_gym_actors(envs.config(kind, 4, {"seconds": seconds}, **limit)) as gym:
        seconds_for(round_robin, 4)
        contenders = {
            "ours": lambda: seconds_for(values(gym), count),
            "theirs": lambda: seconds_for(round_robin, count),
        }
        got = interleave(contenders, 3)
    for actor in actors:
        ray.kill(actor)
    return Comparison(name, "round-robin", "s", got["ours"], got["theirs"], 2, inverse=True)


def main(argv: list[str]) -> list[Comparison]:
    with sg.local_cluster([{"CPU": 4}]):
        return [
            *no_op_rows(),
            slow_replica("Step time, one of 4 replicas 5 times slower", "Uneven", 0.01, 1, 128),
            slow_replica("The same, async, 16 rows at once on each", "AsyncUneven", 0.05, 16, 512),
        ]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
