"""Environments whose rows say how large a result to give."""

import asyncio

import shardgym as sg
from tests.envs import config, shard


class Sized:
    """`made` counts the bytes of its results, in this process."""

    made = 0

    async def run(self, row):
        await asyncio.sleep(row.get("sleep", 0))
        if "raises" in row:
            raise ValueError(f"first {'word ' * row['raises']}last")
        Sized.made += row.get("result", 0)
        return {
            "reward": row.get("reward", 1.0),
            "got": len(row.get("blob", "")),
            "blob": bytes(row.get("result", 0)),
        }

    async def verify(self, row, completion):
        return await self.run(row)

    def make(self, size, ignored=None):
        return bytes(size)

    def reset(self, row):
        return len(row.get("blob", "")), {}

    def step(self, row):
        return bytes(row.get("result", 0)), 1.0, False, False, {"got": len(row.get("blob", ""))}


class SyncSized:
    def run(self, row):
        Sized.made += row.get("result", 0)
        return {"got": len(row.get("blob", "")), "blob": bytes(row.get("result", 0))}


def build(cluster=None, kind="Sized", replicas=1, shard_keys=None, postprocess=None, **keys):
    one = shard(entrypoint=f"{__name__}:{kind}", replicas=replicas, **(shard_keys or {}))
    return sg.build_sharded_gym_actors(config(one, **keys), cluster=cluster, postprocess=postprocess)
