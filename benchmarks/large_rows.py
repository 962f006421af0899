"""Rows of 3 MB from a generator: the speed beside plain Ray calls, and the driver's memory."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show
from benchmarks.memory import Peak, growth, peak_of, printing_peak

ROWS = 1000
ROW_BYTES = 3_000_000
RUNNERS = 2
PLAIN_CALLS = 16
MOST_MEGABYTES = 1000
ENGINES = {"shards": "", "pool": ", on a pool"}
Run = Callable[[Iterator[Any]], Iterable[Any]]


class Length:
    def run(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"reward": 1.0, "length": len(row["image"])}


def rows(count: int) -> Iterator[dict[str, Any]]:
    return ({"n": n, "image": bytes([n % 256]) * ROW_BYTES} for n in range(count))


def rows_per_second(run: Run, count: int) -> float:
    began = time.perf_counter()
    if (done := sum(result["length"] == ROW_BYTES for result in run(rows(count)))) != count:
        raise RuntimeError(f"{done} right results for {count} rows")
    return count / (time.perf_counter() - began)


def plain_calls(actors: list[Any], source: Iterator[Any]) -> Iterator[Any]:
    open_calls: list[Any] = []
    for number, row in enumerate(source):
        open_calls.append(actors[number % len(actors)].run.remote(row))
        if len(open_calls) >= PLAIN_CALLS:
            done, open_calls = ray.wait(open_calls)
            yield ray.get(done[0])
    yield from ray.get(open_calls)


def start(engine: str) -> tuple[Any, Run]:
    if engine == "pool":
        pool = sg.WorkerPool(Length, RUNNERS)
        return pool, lambda source: (out.value for out in pool.imap_unordered(source))
    shard = {"name": "env", "backend": "python", "entrypoint": "benchmarks.large_rows:Length"}
    gym = sg.build_sharded_gym_actors(
        {"shards": [{**shard, "replicas": RUNNERS}], "placement_strategy": "PACK"}
    )
    return gym, lambda source: (out.value for out in gym.run_rollouts(source))


def speeds(count: int, rounds: int) -> list[Comparison]:
    actors = [ray.remote(num_cpus=0)(Length).remote() for _ in range(RUNNERS)]
    started = {engine: start(engine) for engine in ENGINES}
    runs = {"plain": functools.partial(plain_calls, actors), **{e: run for e, (_, run) in started.items()}}
    interleave({name: functools.partial(rows_per_second, run, 100) for name, run in runs.items()}, 1)
    got = interleave(
        {name: functools.partial(rows_per_second, run, count) for name, run in runs.items()}, rounds
    )
    for holder, _ in started.values():
        holder.shutdown()
    for actor in actors:
        ray.kill(actor)
    name, beside = f"{count:,} rows of 3 MB from a generator", f"plain Ray calls, {PLAIN_CALLS} at a time"
    return [
        Comparison(name + where, beside, "rows/s", got[e], got["plain"], 0.7) for e, where in ENGINES.items()
    ]


def print_peak(engine: str, count: int) -> None:
    with sg.local_cluster([{"CPU": RUNNERS}]):
        holder, run = start(engine)
        with printing_peak(), holder:
            rows_per_second(run, count)


def memory(engine: str, count: int, rounds: int) -> list[Comparison]:
    def peak(count: int) -> Peak:
        return peak_of(f"from benchmarks.large_rows import print_peak; print_peak({engine!r}, {count})")

    few, many = interleave({str(n): functools.partial(peak, n) for n in (count, 10 * count)}, rounds).values()
    resident, heap = zip(*few, strict=True)
    name, allowed = f"The driver's peak memory{ENGINES[engine]}", [MOST_MEGABYTES] * rounds
    return [
        Comparison(f"{name}, {count:,} rows of 3 MB", "1 GB", "MB", resident, allowed, 1, at_most=True),
        Comparison(f"{name}, without shared pages", "1 GB", "MB", heap, allowed, 1, at_most=True),
        *growth(count, few, many, ENGINES[engine]),
    ]


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args(argv)
    comparisons = []
    if options.only != "memory":
        with sg.local_cluster([{"CPU": 2 * RUNNERS}]):
            comparisons += speeds(options.rows, options.rounds)
    for engine in ENGINES if options.only != "speed" else ():
        comparisons += memory(engine, options.rows, min(options.rounds, 2))
    return comparisons


if __name__ == "__main__":
    from benchmarks import large_rows  # Under the name by which workers find its class.

    show(large_rows.main(sys.argv[1:]))
