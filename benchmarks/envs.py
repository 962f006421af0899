"""The environments that the benchmarks run."""

import asyncio
import os
import time
from typing import Any

PAYLOAD_BYTES = 2048
SLOWDOWN = 5


def config(
    kind: str, replicas: int = 1, options: dict[str, Any] | None = None, **keys: Any
) -> dict[str, Any]:
    shard = {
        "name": "env",
        "backend": "python",
        "entrypoint": f"benchmarks.envs:{kind}",
        "replicas": replicas,
    }
    return {"shards": [{**shard, "options": options}], "placement_strategy": "PACK", **keys}


class NoOp:
    def run(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"reward": 1.0, "n": row["n"], "text": "x" * PAYLOAD_BYTES}


class AsyncNoOp:
    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"reward": 1.0, "n": row["n"], "text": "x" * PAYLOAD_BYTES}


class Uneven:
    """Replica 0 is the slow one."""

    def __init__(self, seconds: float, replica: int | None = None) -> None:
        replica = int(os.environ["SHARDGYM_REPLICA"]) if replica is None else replica
        self.seconds = seconds * (SLOWDOWN if replica == 0 else 1)

    def run(self, row: dict[str, Any]) -> int:
        time.sleep(self.seconds)
        return row["n"]


class AsyncUneven(Uneven):
    async def run(self, row: dict[str, Any]) -> int:
        await asyncio.sleep(self.seconds)
        return row["n"]


class Square:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        await asyncio.sleep(self.seconds)
        return {"reward": row["n"] ** 2, "text": "x" * PAYLOAD_BYTES}


class SquareAsTold:
    async def run(self, row: dict[str, Any]) -> dict[str, Any]:
        await asyncio.sleep(row["seconds"])
        return {"reward": row["n"] ** 2, "data": row["data"][::-1]}


class Tally:
    def reset(self, row: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        self.total = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.total += action
        return self.total, 1.0, False, False, {}


class Witness:
    """Writes down each step before it acts: its own episode, the one that the step was for, and the step's number."""

    def __init__(self, diary: str) -> None:
        self.diary = diary

    def reset(self, row: dict[str, Any]) -> tuple[None, dict[str, Any]]:
        self.episode, self.taken = row["n"], 0
        return None, {}

    def step(self, action: tuple[int, int, float]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode, number, seconds = action
        with open(self.diary, "a") as diary:
            diary.write(f"{self.episode} {episode} {number}\n")
        time.sleep(seconds)
        self.taken += 1
        return (self.episode, self.taken), 1.0, False, False, {}
