"""Telling that a borrower has died, by an actor that dies with it. A heartbeat would stop under a held GIL."""

import asyncio
import contextlib
from typing import Any

from shardgym.cluster.protocol import ActorSpec, ActorUnreachableError, Cluster, ClusterError, Site

_WATCH_SECONDS = 60.0
# Ray calls an actor unavailable long before it says that its node has died.
_MOST_MISSES = 15


class Beacon:
    """The object in that actor."""

    def __init__(self, site: Site) -> None:
        pass

    async def wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class BeaconHolder:
    """The borrower's side. A beacon is a process, so it is lit only when needed. Used on the loop only."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._beacon: asyncio.Task[Any] | None = None
        self._killing: asyncio.Task[None] | None = None

    async def light(self) -> Any:
        """Its handle, without waiting for its start. Raises `ClusterError`."""
        if self._beacon is None or (self._beacon.done() and self._beacon.exception()):
            self._beacon = asyncio.create_task(self._cluster.spawn(ActorSpec(Beacon, ())))
        return await asyncio.shield(self._beacon)

    def put_out(self) -> None:
        """Kill it, without waiting. The next `light` starts another."""

        async def kill(beacon: asyncio.Task[Any]) -> None:
            with contextlib.suppress(ClusterError):
                await self._cluster.kill(await beacon)

        if self._beacon is not None:
            self._killing = asyncio.create_task(kill(self._beacon))
            self._beacon = None

    async def wait_until_out(self) -> None:
        if self._killing is not None:
            await asyncio.shield(self._killing)


async def outlive(cluster: Cluster, beacon: Any) -> None:
    """Return once the beacon is gone."""
    misses = 0
    while misses < _MOST_MISSES:
        try:
            await cluster.call(beacon, "wait", _WATCH_SECONDS)
            misses = 0
        except ActorUnreachableError:
            misses += 1
            await asyncio.sleep(1)
        except ClusterError:
            return
