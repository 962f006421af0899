"""What over-sampling saves when a few prompts are far slower than the rest."""

import asyncio
import itertools
import random
import sys
import time
from typing import Any

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show

GROUPS = 64
REPEATS = 8
ROW_SECONDS = 0.1
SLOW_SHARE = 0.1
SLOWDOWN = 20
ROUNDS = 5


class Sleeper:
    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        await asyncio.sleep(row["seconds"])
        return {"reward": 1.0}


def prompts(count: int, seed: int) -> list[dict[str, Any]]:
    """The same for both sides of a round, but for how many there are."""
    dice = random.Random(seed)
    return [{"seconds": ROW_SECONDS * (SLOWDOWN if dice.random() < SLOW_SHARE else 1)} for _ in range(count)]


def seconds_to_batch(gym: sg.ShardSet, rows: list[dict[str, Any]]) -> float:
    began = time.perf_counter()
    batch = list(itertools.islice(gym.run_groups(rows, repeats=REPEATS, max_pending=len(rows)), GROUPS))
    seconds = time.perf_counter() - began
    if [group.rewards for group in batch] != [[1.0] * REPEATS] * GROUPS:
        raise RuntimeError("The batch is not whole.")
    time.sleep(ROW_SECONDS)  # Lets the cancelled rows end, before the other side's turn.
    return seconds


def main(argv: list[str]) -> list[Comparison]:
    # The slots hold just the fixed batch, so over-sampling gets no more of them.
    shard = {"name": "env", "backend": "python", "entrypoint": "benchmarks.groups:Sleeper", "replicas": 2}
    config = {"shards": [shard], "placement_strategy": "PACK", "max_in_flight": GROUPS * REPEATS // 2}
    with sg.local_cluster([{"CPU": 4}]), sg.build_sharded_gym_actors(config) as gym:
        ours, theirs = itertools.count(), itertools.count()
        contenders = {
            "over-sampled": lambda: seconds_to_batch(gym, prompts(GROUPS * 3 // 2, next(ours))),
            "fixed": lambda: seconds_to_batch(gym, prompts(GROUPS, next(theirs))),
        }
        got = interleave(contenders, ROUNDS)
    name = "Time to 64 groups, 10% of rows 20 times slower, over-sampled by half"
    return [Comparison(name, "waiting for a fixed 64", "s", got["over-sampled"], got["fixed"], inverse=True)]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
