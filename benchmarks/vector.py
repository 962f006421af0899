"""A Gymnasium shard of 2 replicas beside `SyncVectorEnv` and `AsyncVectorEnv`.

All three build their envs with `gymnasium.make`, are warm, and get the same actions, drawn beforehand.
`AsyncVectorEnv` has its defaults: a forked process for each env, and shared memory. For whole episodes
`SyncVectorEnv` gets the policy in batched form and never waits for an episode to end; our time includes
sending the rows and waiting for the last. The sweep makes each of 64 envs dearer, to find where stepping
them remotely breaks even. Two processes that each step half of the envs, and never wait or send, show the
most that the machine gave at the time. Ray runs its workers at nice 15, so other load slows only our side.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from multiprocessing.pool import Pool
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show
from benchmarks.vector_envs import swing, swing_all, turns_per_microsecond

OURS, SYNC, ASYNC = "ours", "SyncVectorEnv", "AsyncVectorEnv"
CEILING = "2 free-running processes"
REPLICAS = 2
BUSY = "benchmarks.vector_envs:Busy-v0"
CLASSIC = {"CartPole": "CartPole-v1", "Acrobot": "Acrobot-v1"}
SWEEP = "Sweep"
SWEEP_MICROSECONDS = (0, 4, 10, 25, 60, 200)


def shard(env_id: str, num_envs: int, **options: Any) -> sg.ShardSet:
    envs = {
        "name": "envs",
        "backend": "gymnasium",
        "env_id": env_id,
        "num_envs": num_envs,
        "options": options,
    }
    config = {"shards": [{**envs, "replicas": REPLICAS}], "placement_strategy": "PACK"}
    return sg.build_sharded_gym_actors(config)


def steps_per_second(envs: VectorEnv, actions: Sequence[Any], seconds: float) -> float:
    began = time.perf_counter()
    for count, batch in enumerate(itertools.cycle(actions), 1):
        envs.step(batch)
        if (elapsed := time.perf_counter() - began) >= seconds:
            return count * envs.num_envs / elapsed
    raise ValueError("There are no actions")


def race(
    contenders: Mapping[str, VectorEnv],
    seconds: float,
    rounds: int,
    others: Mapping[str, Callable[[], float]] | None = None,
) -> dict[str, list[float]]:
    space = contenders[OURS].action_space
    space.seed(0)
    actions = [space.sample() for _ in range(500)]
    for envs in contenders.values():
        envs.reset(seed=0)
        steps_per_second(envs, actions, seconds / 4)
    runs = {name: partial(steps_per_second, envs, actions, seconds) for name, envs in contenders.items()}
    return interleave({**runs, **(others or {})}, rounds)


def classic(name: str, in_processes: VectorEnv, seconds: float, rounds: int) -> list[Comparison]:
    with shard(CLASSIC[name], 64) as gym:
        local = gymnasium.make_vec(CLASSIC[name], 64, "sync")
        rates = race({OURS: gym.vector_env("envs"), SYNC: local, ASYNC: in_processes}, seconds, rounds)
    return [
        Comparison(f"64 {name} envs", ASYNC, "steps/s", rates[OURS], rates[ASYNC], 2.0),
        Comparison(f"64 {name} envs", SYNC, "steps/s", rates[OURS], rates[SYNC]),
    ]


@cache
def _half(work: int) -> VectorEnv:
    envs = gymnasium.make_vec(BUSY, 512 // REPLICAS, "sync", work=work)
    envs.reset(seed=0)
    return envs


def step_half(work: int, seconds: float) -> float:
    return steps_per_second(_half(work), [_half(work).action_space.sample()], seconds)


def costly(free: Pool, speed: float, seconds: float, rounds: int) -> list[Comparison]:
    work = round(200 * speed)

    def ceiling() -> float:
        return sum(free.starmap(step_half, [(work, seconds)] * REPLICAS, chunksize=1))

    with shard(BUSY, 512, work=work) as gym:
        local = gymnasium.make_vec(BUSY, 512, "sync", work=work)
        rates = race({OURS: gym.vector_env("envs"), SYNC: local}, seconds, rounds, {CEILING: ceiling})
    name = "512 envs of 200 us a step"
    return [
        Comparison(name, CEILING, "steps/s", rates[OURS], rates[CEILING], 0.9),
        Comparison(name, SYNC, "steps/s", rates[OURS], rates[SYNC]),
    ]


def episodes(seconds: float, rounds: int) -> Comparison:
    local = gymnasium.make_vec("Acrobot-v1", 64, "sync")
    observations, _ = local.reset(seed=0)
    seeds = itertools.count()

    def theirs() -> float:
        nonlocal observations
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            observations, *_ = local.step(swing_all(observations))
            steps += local.num_envs
        return steps / elapsed

    def ours(count: int) -> float:
        began = time.perf_counter()
        rows = ({"seed": next(seeds), "policy": swing} for _ in range(count))
        steps = sum(out.value["steps"] for out in gym.run_rollouts(rows))
        return steps / (time.perf_counter() - began)

    with shard("Acrobot-v1", REPLICAS) as gym:
        count = max(round(500 * seconds), 2 * REPLICAS)  # Episodes take about 85 steps.
        ours(count // 4), theirs()
        rates = interleave({OURS: partial(ours, count), SYNC: theirs}, rounds)
    return Comparison("Whole Acrobot episodes", SYNC, "steps/s", rates[OURS], rates[SYNC], 1.6)


def sweep(speed: float, seconds: float, rounds: int) -> list[Comparison]:
    results = []
    with shard(BUSY, 64) as gym:
        contenders = {OURS: gym.vector_env("envs"), SYNC: gymnasium.make_vec(BUSY, 64, "sync")}
        for microseconds in SWEEP_MICROSECONDS:
            for envs in contenders.values():
                envs.set_attr("work", round(microseconds * speed))
            ms = {
                name: [64_000 / rate for rate in rates]
                for name, rates in race(contenders, seconds, rounds).items()
            }
            name = f"{SWEEP}: one step of 64 envs, {microseconds} us of work each"
            results.append(Comparison(name, SYNC, "ms", ms[OURS], ms[SYNC], inverse=True))
    return results


def sweep_points(results: Sequence[Comparison]) -> list[tuple[float, float]]:
    """From what `main` returns: the ms that `SyncVectorEnv` takes for a step, and our speed over its."""
    return sorted((statistics.median(c.theirs), c.ratio) for c in results if c.name.startswith(SWEEP))


def break_even_ms(points: Sequence[tuple[float, float]]) -> float | None:
    """The step time above which we always won, or None if the curve does not end by rising through 1."""
    losses = [position for position, (_, ratio) in enumerate(points) if ratio < 1]
    if not losses or losses[-1] == len(points) - 1:
        return None
    (low_ms, low), (high_ms, high) = points[losses[-1] : losses[-1] + 2]
    return low_ms * (high_ms / low_ms) ** (math.log(low) / math.log(low / high))


def main(argv: Sequence[str] = ()) -> list[Comparison]:
    workloads = ["classic", "costly", "episodes", "sweep"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vector", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the length of a round.")
    options = parser.parse_args(argv)
    rounds, scale, speed = options.rounds, options.scale, turns_per_microsecond()

    results: list[Comparison] = []
    with contextlib.ExitStack() as stack:
        # Forked before Ray's threads exist.
        forked = {
            name: stack.enter_context(contextlib.closing(gymnasium.make_vec(env_id, 64, "async")))
            for name, env_id in CLASSIC.items()
            if "classic" in options.only
        }
        free = stack.enter_context(multiprocessing.get_context("fork").Pool(REPLICAS))
        stack.enter_context(sg.local_cluster([{"CPU": REPLICAS}]))
        for name, in_processes in forked.items():
            results += classic(name, in_processes, 0.3 * scale, rounds)
        if "costly" in options.only:
            results += costly(free, speed, 0.7 * scale, 3 * rounds)  # The noisiest.
        if "episodes" in options.only:
            results.append(episodes(0.8 * scale, rounds))
        if "sweep" in options.only:
            results += sweep(speed, 0.15 * scale, rounds)
    return results


if __name__ == "__main__":
    comparisons = main(sys.argv[1:])
    show(comparisons)
    if (milliseconds := break_even_ms(sweep_points(comparisons))) is not None:
        print(f"Remote stepping breaks even where {SYNC} takes {milliseconds:.2g} ms a step.")
