"""A pool that actors share, for `python -m benchmarks.pools --only shared`. It needs a connected Ray.

Without copies, one would put the pool into an actor, and call that for each item. That is the `front` here.
"""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray

import shardgym as sg
from benchmarks.harness import Comparison, interleave

HOLDERS = 4
OWNER, FRONT = "the pool's owner", "an actor in front of the pool"


def rest(seconds: float) -> float:
    if seconds:
        time.sleep(seconds)
    return seconds


def map_rate(pool: sg.WorkerPool, items: Sequence[float]) -> float:
    began = time.perf_counter()
    if [outcome.value for outcome in pool.map(items)] != items:
        raise RuntimeError("Items came out wrong")
    return len(items) / (time.perf_counter() - began)


@ray.remote(num_cpus=0)
class Front:
    def __init__(self, workers: int) -> None:
        self.pool = sg.WorkerPool(rest, workers)

    async def run(self, item: float) -> sg.Outcome:
        return await self.pool.asubmit(item)

    async def close(self) -> None:
        self.pool.shutdown()


@ray.remote(num_cpus=0)
class Holder:
    """As one of verl's reward workers: it awaits each sample alone, and many at a time."""

    def __init__(self, pool: sg.WorkerPool, front: Any) -> None:
        self.pool = pool
        self.ways = {"copy": pool.asubmit, "front": front.run.remote}

    async def map_rate(self, items: Sequence[float]) -> float:
        return await asyncio.to_thread(map_rate, self.pool, items)

    async def await_each(self, way: str, seconds: float, count: int, at_once: int) -> list[float]:
        """How long each item took."""
        latencies = []

        async def one_after_another() -> None:
            for _ in range(count // at_once):
                began = time.perf_counter()
                if (await self.ways[way](seconds)).value != seconds:
                    raise RuntimeError("An item came out wrong")
                latencies.append(time.perf_counter() - began)

        await asyncio.gather(*(one_after_another() for _ in range(at_once)))
        return latencies


def compare(workers: int, scaled: Callable[[int], int], rounds: int) -> list[Comparison]:
    with sg.WorkerPool(rest, workers) as pool:
        front = Front.remote(workers)
        holders = [Holder.remote(pool, front) for _ in range(HOLDERS)]
        try:
            return _races(pool, holders, scaled, rounds)
        finally:
            ray.get(front.close.remote())
            for actor in (*holders, front):
                ray.kill(actor)


def _races(
    pool: sg.WorkerPool, holders: Sequence[Any], scaled: Callable[[int], int], rounds: int
) -> list[Comparison]:
    first, second, *_ = holders

    def race(
        name: str, beside: str, unit: str, ours: Callable[[], float], theirs: Callable[[], float]
    ) -> Comparison:
        contenders = {"ours": ours, "theirs": theirs}
        interleave(contenders, 1)
        got = interleave(contenders, rounds)
        return Comparison(name, beside, unit, got["ours"], got["theirs"], inverse=unit == "ms")

    def all_await(way: str) -> float:
        began = time.perf_counter()
        done = ray.get([holder.await_each.remote(way, 0, 64 * scaled(10), 64) for holder in holders])
        return sum(map(len, done)) / (time.perf_counter() - began)

    def lone_ms(way: str, count: int = 100) -> float:
        return 1000 * statistics.median(ray.get(first.await_each.remote(way, 0, count, 1)))

    def lone_ms_beside_a_queue(way: str) -> float:
        flood = second.await_each.remote(way, 0.005, 400, 200)
        time.sleep(0.2)
        try:
            return lone_ms(way, 1)
        finally:
            ray.get(flood)

    def rate_while_the_owner(spins: bool) -> float:
        rate = first.map_rate.remote([0.005] * scaled(400))
        while spins and not ray.wait([rate], timeout=0)[0]:
            until = time.monotonic() + 0.2
            while time.monotonic() < until:
                pass
        return ray.get(rate)

    def both(measure: Callable[[str], float]) -> tuple[Callable[[], float], Callable[[], float]]:
        return partial(measure, "copy"), partial(measure, "front")

    noops = [0.0] * scaled(50_000)
    return [
        race(
            "No-op items, a copy's `map`",
            OWNER,
            "/s",
            lambda: ray.get(first.map_rate.remote(noops)),
            partial(map_rate, pool, noops),
        ),
        race(f"No-op items, {HOLDERS} copies awaiting 64 each", FRONT, "/s", *both(all_await)),
        race("A copy's lone item", FRONT, "ms", *both(lone_ms)),
        race("A copy's lone item, another's 200 queued", FRONT, "ms", *both(lone_ms_beside_a_queue)),
        race(
            "A copy's 5 ms items, the owner spinning in Python",
            "an idle owner",
            "/s",
            partial(rate_while_the_owner, spins=True),
            partial(rate_while_the_owner, spins=False),
        ),
    ]
