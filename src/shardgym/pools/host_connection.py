"""How a pool reaches its hosts: in this process, or in Ray actors."""

import asyncio
import contextlib
from typing import Any, Protocol

from shardgym.cluster.head import SilentHeadError
from shardgym.cluster.protocol import (
    ActorSilentError,
    ActorSpec,
    ActorUnreachableError,
    Cluster,
    ClusterError,
    MethodError,
)
from shardgym.cluster.silence import answer_within
from shardgym.pools.cuts import CutError, ask_across
from shardgym.pools.host import Host
from shardgym.pools.processes import CLOSE_GRACE_SECONDS, WarmParent
from shardgym.runtime.calls import ask_briefly

_CLOSE_SECONDS = CLOSE_GRACE_SECONDS + 3
_RECONNECT_SECONDS = 3.0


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
        try:
            return await getattr(self._host, method)(*args)
        except Exception as error:  # As it would come from an actor.
            raise MethodError(f"{type(error).__name__}: {error}") from error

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
        self._spawning: asyncio.Task[Any] | None = None

    async def call(self, method: str, *args: Any, seconds: float) -> Any:
        if self._actor is None:
            self._actor = await self._spawn(seconds)
        try:
            return await ask_across(self._cluster, self._actor, seconds, method, *args)
        except ActorUnreachableError as error:
            # Ray may fail a call only once the link is back.
            if not isinstance(error, ActorSilentError | CutError) and await self._answers():
                raise CutError(f"The link to its host was cut: {error}") from None
            raise

    async def _answers(self) -> bool:
        try:
            await ask_briefly(self._cluster, self._actor, _RECONNECT_SECONDS, "check")
        except ClusterError:
            return False
        return True

    async def _spawn(self, seconds: float) -> Any:
        """One that outlasts the wait is taken up by the next, as its actor would fill the bundle."""
        spawning = self._spawning = self._spawning or asyncio.create_task(self._cluster.spawn(self._spec))
        try:
            return await answer_within(
                seconds, asyncio.shield(spawning), lambda: SilentHeadError.after(seconds)
            )
        finally:
            if spawning.done():
                self._spawning = None

    async def reset(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(ClusterError):
                await self._cluster.kill(actor)

    async def close(self) -> None:
        if self._spawning is not None:  # The session ends whatever comes of it.
            self._spawning.cancel()
        if self._actor is not None:
            with contextlib.suppress(ClusterError):
                await ask_briefly(self._cluster, self._actor, _CLOSE_SECONDS, "close")
        await self.reset()
