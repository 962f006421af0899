"""How a pool reaches its hosts: in this process, or in Ray actors."""

import asyncio
import contextlib
from typing import Any, Protocol

from shardgym.cluster.protocol import ActorSpec, ActorUnreachableError, Cluster, ClusterError
from shardgym.pools.host import Host
from shardgym.pools.processes import CLOSE_GRACE_SECONDS, WarmParent

_CLOSE_SECONDS = CLOSE_GRACE_SECONDS + 3


class HostConnection(Protocol):
    async def call(self, method: str, *args: Any, seconds: float) -> Any:
        """Call a method of the `Host`, making one if there is none. Raises `ClusterError` if it is lost."""

    async def reset(self) -> None:
        """Drop the host and its processes, at once."""

    async def close(self) -> None:
        """Drop the host, and give an idle worker time for its `close()`."""


class LocalConnection:
    """All the local connections of a pool share one warm parent."""

    def __init__(self, parent: WarmParent) -> None:
        self._parent = parent
        self._host = Host(parent)

    async def call(self, method: str, *args: Any, seconds: float) -> Any:
        return await getattr(self._host, method)(*args)

    async def reset(self) -> None:
        await self._host.dismiss()
        if not self._parent.proven:
            await self._parent.close()

    async def close(self) -> None:
        await self._host.close()


class ActorConnection:
    def __init__(self, cluster: Cluster, spec: ActorSpec) -> None:
        self._cluster = cluster
        self._spec = spec
        self._actor: Any = None

    async def call(self, method: str, *args: Any, seconds: float) -> Any:
        if self._actor is None:
            self._actor = await self._cluster.spawn(self._spec)
        try:
            async with asyncio.timeout(seconds):
                return await self._cluster.call(self._actor, method, *args)
        except TimeoutError:
            message = f"The actor for bundle {self._spec.bundle} did not answer in {seconds:g} s."
            raise ActorUnreachableError(message) from None

    async def reset(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(ClusterError):
                await self._cluster.kill(actor)

    async def close(self) -> None:
        if self._actor is not None:
            with contextlib.suppress(ClusterError):
                await self.call("close", seconds=_CLOSE_SECONDS)
        await self.reset()
