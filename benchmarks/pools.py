"""`WorkerPool` on Ray beside `ProcessPoolExecutor`, `ray.util.ActorPool` and pebble, 2 workers each.

Every pool runs the same function on the same items, in workers that are already warm. The pools that fork
live in a process of their own, which has math-verify loaded and none of Ray's threads. With hangs only pebble
takes part: the other two cannot end an item, so two hangs stop them for good. The bound is then measured in the
same rounds, on the same items: see `ideal_pool.py`.

`math` and `hangs` compare pools, so all run plain math-verify, whose hang no signal handler can interrupt. Only
`groups` compares scorers, ours in our pool beside plain math-verify in pebble: see `math_groups.py`.

`shared` runs only when asked for, as `benchmarks.against` runs the rest on commits whose pools cannot be shared.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import random
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import shardgym as sg
from benchmarks import math_groups
from benchmarks.harness import Comparison, interleave, show
from benchmarks.ideal_pool import ideal_pool
from shardgym.rewards.math import score_pair

WORKERS = 2
LIMIT_SECONDS = 1.0
HANG = (r"The answer is $\boxed{1E999999999}$.", "1")
KILL_LIMIT_SECONDS = 0.05
KILL_TARGET_MS = 30.0

OURS, EXECUTOR, ACTORS, PEBBLE, TUNED = "ours", "ProcessPoolExecutor", "ActorPool", "pebble", "pebble, tuned"
IDEAL = "a pool with no overhead"

# Gives each item's value, in order; None for one that timed out.
Runner = Callable[[Sequence[Any]], list[Any]]


def noop(item: Any) -> Any:
    return item


def math_items(count: int, seed: int) -> tuple[list[Any], list[Any]]:
    """Distinct answers of six kinds, a third of them wrong, and the right score for each."""
    draw = random.Random(seed)
    items, scores = [], []
    for number in range(count):
        a, b, c = draw.randint(2, 99), draw.randint(101, 999), draw.choice([2, 3, 5, 7, 11])
        off = int(draw.random() < 1 / 3)
        answer, truth = [
            (f"{a * b + off}", f"{a * b}"),
            (rf"\frac{{{a * c + off}}}{{{b * c}}}", rf"\frac{{{a}}}{{{b}}}"),
            (rf"\sqrt{{{(a + off) ** 2 * c}}}", rf"{a}\sqrt{{{c}}}"),
            (f"(x + {a})(x + {c + off})", f"x^2 + {a + c}x + {a * c}"),
            (rf"\left({a}, {b + off}\right]", f"({a}, {b}]"),
            (rf"\{{{b + off}, {a}\}}", rf"\{{{a}, {b}\}}"),
        ][number % 6]
        items.append((f"We simplify step by step, and check. The answer is $\\boxed{{{answer}}}$.", truth))
        scores.append(1.0 - off)
    return items, scores


def hanging_items(count: int, seed: int) -> tuple[list[Any], list[Any]]:
    items, scores = math_items(count, seed)
    draw = random.Random(seed)
    for start in range(0, count, 100):
        position = draw.randrange(start, min(start + 100, count))
        items[position], scores[position] = HANG, None
    return items, scores


def noop_items(count: int, seed: int) -> tuple[list[Any], list[Any]]:
    return list(range(count)), list(range(count))


def warm_math() -> None:
    math_groups.warm(math_groups.plain_math_verify)
    for item in math_items(30, seed=-1)[0]:
        math_groups.plain_math_verify(item)


def timed(run: Runner, items: Sequence[Any]) -> tuple[float, list[Any]]:
    started = time.perf_counter()
    values = run(items)
    return time.perf_counter() - started, values


def serve_baseline(pipe: Any, name: str, function: Callable[[Any], Any], warm: Callable[[], None]) -> None:
    """Hold one forking pool, and time it on each list of items that arrives."""
    warm()
    pool = ideal_pool(function, WORKERS, HANG, LIMIT_SECONDS) if name == IDEAL else peer_pool(name, function)
    with pool as measure:
        while (items := pipe.recv()) is not None:
            pipe.send(measure(items))


@contextlib.contextmanager
def peer_pool(name: str, function: Callable[[Any], Any]) -> Iterator[Any]:
    import pebble

    context = multiprocessing.get_context("fork")
    if name == TUNED:
        pebble.CONSTS.term_timeout = pebble.CONSTS.sleep_unit = 0.01
    if name == EXECUTOR:
        pool = concurrent.futures.ProcessPoolExecutor(WORKERS, context)
        submit = partial(pool.submit, function)
    else:
        pool = pebble.ProcessPool(WORKERS, context=context)
        submit = partial(pool.submit, function, LIMIT_SECONDS)

    def run(items: Sequence[Any]) -> list[Any]:
        futures = [submit(item) for item in items]
        return [None if isinstance(f.exception(), TimeoutError) else f.result() for f in futures]

    with pool:
        yield partial(timed, run)


@contextlib.contextmanager
def forking_pool(name: str, function: Callable[[Any], Any], warm: Callable[[], None]) -> Iterator[Any]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_baseline, args=(theirs, name, function, warm))
    process.start()
    theirs.close()

    def measure(items: Sequence[Any]) -> Any:
        ours.send(items)
        if not ours.poll(600):
            raise TimeoutError(f"{name} has not finished in 600 s")
        return ours.recv()

    try:
        yield measure
    finally:
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(30)
        process.kill()


@contextlib.contextmanager
def actor_pool(function: Callable[[Any], Any], warm: Callable[[], None]) -> Iterator[Any]:
    import ray
    from ray.util import ActorPool

    @ray.remote(num_cpus=1)
    class Worker:
        def __init__(self) -> None:
            warm()

        def run(self, index: int, item: Any) -> Any:
            return index, function(item)

    actors = [Worker.remote() for _ in range(WORKERS)]
    pool = ActorPool(actors)

    def run(items: Sequence[Any]) -> list[Any]:
        # Unordered is its quicker form, as a slow item then keeps no actor waiting.
        pairs = dict(pool.map_unordered(lambda actor, pair: actor.run.remote(*pair), enumerate(items)))
        return [pairs[index] for index in range(len(items))]

    try:
        yield partial(timed, run)
    finally:
        for actor in actors:
            ray.kill(actor)


@contextlib.contextmanager
def our_pool(function: Callable[[Any], Any], warm: Callable[[], None]) -> Iterator[Any]:
    with sg.WorkerPool(function, WORKERS, LIMIT_SECONDS, warmup=warm) as pool:

        def run(items: Sequence[Any]) -> list[Any]:
            return [None if not o.ok and o.failure.kind == "timeout" else o.value for o in pool.map(items)]

        yield partial(timed, run)


def open_pools(stack: contextlib.ExitStack, function: Any, warm: Any, items: Sequence[Any]) -> dict[str, Any]:
    pools = {name: forking_pool(name, function, warm) for name in (PEBBLE, TUNED, EXECUTOR)}
    pools |= {ACTORS: actor_pool(function, warm), OURS: our_pool(function, warm)}
    measures = {name: stack.enter_context(pool) for name, pool in pools.items()}
    for measure in measures.values():
        measure(items)
    return measures


def race(
    workload: str,
    pools: dict[str, Any],
    make: Any,
    counts: dict[str, int],
    targets: dict[str, float],
    rounds: int,
) -> list[Comparison]:
    """Good items a second for each pool in `counts`. A wrong, lost or falsely timed-out item of ours raises."""

    def contender(name: str) -> Callable[[], float]:
        seeds = itertools.count(zlib.crc32(workload.encode()))

        def run() -> float:
            items, expected = make(counts[name], next(seeds))
            seconds, values = pools[name](items)
            if name == OURS and values != expected:
                wrong = [row for row in zip(items, values, expected, strict=True) if row[1] != row[2]]
                raise RuntimeError(f"{workload}: {len(wrong)} items came out wrong, such as {wrong[0]}")
            return sum(got == want is not None for got, want in zip(values, expected, strict=True)) / seconds

        return run

    rates = interleave({name: contender(name) for name in counts}, rounds)
    others = [name for name in counts if name != OURS]
    return [Comparison(workload, name, "/s", rates[OURS], rates[name], targets.get(name)) for name in others]


def scorers(count: int, rounds: int) -> list[Comparison]:
    plain, ours = math_groups.plain_math_verify, score_pair
    pools = {name: forking_pool(name, plain, partial(math_groups.warm, plain)) for name in (PEBBLE, TUNED)}
    pools[OURS] = our_pool(ours, partial(math_groups.warm, ours))
    with contextlib.ExitStack() as stack:
        measures = {name: stack.enter_context(pool) for name, pool in pools.items()}
        for measure in measures.values():
            measure(math_groups.items(count // 4, seed=-2)[0])
        counts = dict.fromkeys(measures, count)
        return race(
            "Math answers, 8 for each truth", measures, math_groups.items, counts, {PEBBLE: 3}, rounds
        )


def hang_or_clock(hang: bool) -> float:
    return sum(itertools.repeat(0, 10**13)) if hang else time.monotonic()


def kill_to_ready(rounds: int) -> list[Comparison]:
    """From the moment that a limit passes, to the start of the next item on the only worker."""
    command = [sys.executable, "-c", "import math_verify; print(flush=True); input()"]

    def start() -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    def end(process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.communicate(timeout=30)

    spawned = [start()]

    def respawn() -> float:
        started = time.monotonic()
        end(spawned.pop())
        spawned.append(start())
        return (time.monotonic() - started) * 1000

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [end(process) for process in spawned])
        pool = stack.enter_context(sg.WorkerPool(hang_or_clock, 1, KILL_LIMIT_SECONDS, warmup=warm_math))

        def replace() -> float:
            kill_at = time.monotonic() + KILL_LIMIT_SECONDS
            hung, following = pool.map([True, False])
            if hung.ok:
                raise RuntimeError("The hanging item was not killed")
            return (following.value - kill_at) * 1000

        times = interleave({OURS: replace, "spawn": respawn}, rounds)
    name, allowed = "Kill to ready, sympy loaded", [KILL_TARGET_MS] * rounds
    return [
        Comparison(name, "spawn", "ms", times[OURS], times["spawn"], inverse=True),
        Comparison(name, "the target", "ms", times[OURS], allowed, 1.0, at_most=True),
    ]


def main(argv: Sequence[str] = ()) -> list[Comparison]:
    workloads = ["noop", "math", "hangs", "groups", "kill"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pools", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*workloads, "shared"], default=workloads)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the number of items.")
    options = parser.parse_args(argv)
    rounds = options.rounds

    def scaled(count: int) -> int:
        return max(round(count * options.scale), 10)

    results: list[Comparison] = []
    with sg.local_cluster([{"CPU": 2 * WORKERS}]):
        if "noop" in options.only:
            with contextlib.ExitStack() as stack:
                pools = open_pools(stack, noop, tuple, range(scaled(500)))
                # Each gets about a second of work.
                sizes = {OURS: 100_000, PEBBLE: 8000, TUNED: 8000, EXECUTOR: 4000, ACTORS: 1000}
                counts = {name: scaled(size) for name, size in sizes.items()}
                results += race("No-op items", pools, noop_items, counts, {PEBBLE: 5, ACTORS: 40}, rounds)
        if {"math", "hangs"} & set(options.only):
            with contextlib.ExitStack() as stack:
                plain, first = math_groups.plain_math_verify, math_items(scaled(60), seed=-2)[0]
                pools = open_pools(stack, plain, warm_math, first)
                if "math" in options.only:
                    counts = dict.fromkeys(pools, scaled(500))
                    results += race("math-verify", pools, math_items, counts, {PEBBLE: 1.0}, rounds)
                if "hangs" in options.only:
                    pools[IDEAL] = stack.enter_context(forking_pool(IDEAL, plain, warm_math))
                    pools[IDEAL](first)
                    counts = dict.fromkeys([OURS, IDEAL, PEBBLE, TUNED], scaled(400))
                    targets = {IDEAL: 0.9, TUNED: 1.0}
                    results += race("math-verify, 1% hangs", pools, hanging_items, counts, targets, rounds)
        if "groups" in options.only:
            results += scorers(scaled(800), rounds)
        if "kill" in options.only:
            results += kill_to_ready(2 * rounds + 1)
        if "shared" in options.only:
            from benchmarks import shared_pool  # It imports Ray, which the pools that fork are to be without.

            results += shared_pool.compare(WORKERS, scaled, rounds)
    return results


if __name__ == "__main__":
    show(main(sys.argv[1:]))
