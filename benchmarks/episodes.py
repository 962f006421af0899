"""Episodes beside OpenEnv's own server and client, and beside a Ray actor for each episode.

Both sides have one process for the same env class, and a task for each episode in this one. Each observation is
checked. Memory is what the serving processes gain (PSS) from 10,000 episodes that have been reset and stepped.
"""

import argparse
import asyncio
import contextlib
import functools
import resource
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import ray

import shardgym as sg
from benchmarks import envs
from benchmarks.harness import Comparison, interleave, show
from benchmarks.openenv_server import AsyncWalk, Walk
from tests.support import eventually

# By the number of episodes at once.
TARGETS = {1: 0.8, 16: 1.5, 512: 5}
SAMPLE_SECONDS = 1.5
MANY = 10_000
STEPS = 5
BESIDE = "OpenEnv's own server"

# Takes a step, and gives the place that it led to.
Step = Callable[[], Awaitable[int]]
Opener = Callable[[], contextlib.AbstractAsyncContextManager[Step]]
# A way to open episodes, and the process under which they live.
Side = tuple[Opener, int]


@contextlib.contextmanager
def ours(kind: type = Walk) -> Iterator[Side]:
    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Step]:
        async def step() -> int:
            return (await episode.astep({"by": 1})).value[0]["place"]

        async with gym.episode({}) as episode:
            await episode.areset()
            yield step

    shard = {"name": "env", "backend": "openenv", "entrypoint": f"{kind.__module__}:{kind.__name__}"}
    with sg.build_sharded_gym_actors({"shards": [shard]}) as gym:
        yield opened, gym.status()[0].pid


@contextlib.contextmanager
def theirs(kind: type = Walk) -> Iterator[Side]:
    from openenv.core import GenericEnvClient

    @contextlib.asynccontextmanager
    async def opened() -> AsyncIterator[Step]:
        async def step() -> int:
            return (await client.step({"by": 1})).observation["place"]

        url = f"http://127.0.0.1:{port}"
        async with GenericEnvClient(base_url=url, websocket_ping_interval_s=None) as client:
            await client.reset()
            yield step

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", kind.__module__, kind.__name__, str(port)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as server:
        try:
            eventually(psutil.Process(server.pid).net_connections, 60)
            yield opened, server.pid
        finally:
            server.kill()


async def open_many(stack: contextlib.AsyncExitStack, opener: Opener, count: int) -> list[Step]:
    return [await stack.enter_async_context(opener()) for _ in range(count)]


def steps_per_second(opener: Opener, count: int) -> float:
    async def walk(step: Step, until: float) -> int:
        taken = 0
        while time.perf_counter() < until:
            if await step() != (taken := taken + 1):
                raise RuntimeError("A step gave the wrong observation.")
        return taken

    async def measure() -> float:
        async with contextlib.AsyncExitStack() as stack:
            steps = await open_many(stack, opener, count)
            began = time.perf_counter()
            taken = await asyncio.gather(*(walk(step, began + SAMPLE_SECONDS) for step in steps))
            return sum(taken) / (time.perf_counter() - began)

    return asyncio.run(measure())


def stepping(kind: type, label: str, rounds: int) -> Iterator[Comparison]:
    with ours(kind) as (our_opener, _), theirs(kind) as (their_opener, _):
        for count, target in TARGETS.items():
            contenders = {
                "ours": functools.partial(steps_per_second, our_opener, count),
                "theirs": functools.partial(steps_per_second, their_opener, count),
            }
            interleave(contenders, 1)
            got = interleave(contenders, rounds)
            name = f"No-op steps, {label} env, {count} episode{'s' * (count > 1)}"
            yield Comparison(name, BESIDE, "steps/s", got["ours"], got["theirs"], target)


def kilobytes_each(side: Callable[[], contextlib.AbstractContextManager[Side]]) -> float:
    def used(pid: int) -> int:
        root = psutil.Process(pid)
        return sum(each.memory_full_info().pss for each in (root, *root.children(True)))

    async def measure(opener: Opener, pid: int) -> float:
        async with opener() as step:
            await step()
        before = used(pid)
        async with contextlib.AsyncExitStack() as stack:
            if {await step() for step in await open_many(stack, opener, MANY)} != {1}:
                raise RuntimeError("A step gave the wrong observation.")
            return (used(pid) - before) / MANY / 1e3

    with side() as (opener, pid):
        return asyncio.run(measure(opener, pid))


def memory() -> Comparison:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # Their client needs a socket for each.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    got = interleave({"ours": lambda: kilobytes_each(ours), "theirs": lambda: kilobytes_each(theirs)}, 2)
    name = f"Memory for each of {MANY:,} open episodes"
    return Comparison(name, BESIDE, "kB", got["ours"], got["theirs"], 1, at_most=True)


def episodes_per_second(play: Callable[[], Awaitable[list[Any]]], at_once: int, count: int) -> float:
    async def player() -> None:
        for _ in range(count // at_once):
            if await play() != list(range(1, STEPS + 1)):
                raise RuntimeError("A step gave the wrong observation.")

    async def measure() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(player() for _ in range(at_once)))
        return count / (time.perf_counter() - began)

    return asyncio.run(measure())


def short_episodes(rounds: int) -> Comparison:
    """On a plain class, so that no actor waits for OpenEnv's import. More actors at once are no faster."""
    remote = ray.remote(num_cpus=0)(envs.Tally)

    async def in_an_actor() -> list[Any]:
        actor = remote.remote()
        await actor.reset.remote({})
        return [(await actor.step.remote(1))[0] for _ in range(STEPS)]

    async def in_a_shard() -> list[Any]:
        async with gym.episode({}) as episode:
            await episode.areset()
            return [(await episode.astep(1)).value[0] for _ in range(STEPS)]

    with sg.build_sharded_gym_actors(envs.config("Tally")) as gym:
        contenders = {
            "ours": lambda: episodes_per_second(in_a_shard, 16, 3200),
            "theirs": lambda: episodes_per_second(in_an_actor, 16, 16),
        }
        interleave(contenders, 1)
        got = interleave(contenders, rounds)
    name = "Five-step episodes, 16 at once"
    return Comparison(name, "a Ray actor for each", "episodes/s", got["ours"], got["theirs"], 100)


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["steps", "memory", "short"])
    args = parser.parse_args(argv)
    parts = {
        "steps": lambda: [*stepping(Walk, "sync", args.rounds), *stepping(AsyncWalk, "async", args.rounds)],
        "memory": lambda: [memory()],
        "short": lambda: [short_episodes(args.rounds)],
    }
    with sg.local_cluster([{"CPU": 4}]):
        return [each for name, part in parts.items() if args.only in (None, name) for each in part()]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
