"""The owner's hold on a replica's actor: what its errors mean, and ending it in a bounded time."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardgym.cluster.protocol import (
    ActorLostError,
    Cluster,
    ClusterError,
    MethodTimeoutError,
    RuntimeEnvError,
)
from shardgym.disks import rays_disk_hint
from shardgym.redaction import redact
from shardgym.runtime.calls import ask, ask_briefly
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.messages import CLOSE_SECONDS, Assignment, Death, death_of_actor

STOP_SECONDS = CLOSE_SECONDS + 2
# A restart waits this long at most for finished rows' results to be fetched.
_MOST_HAND_OVER_SECONDS = 60.0


class ActorHandle:
    """`actor` is None between two actors."""

    def __init__(self, cluster: Cluster, assignment: Assignment, numbers: Iterator[int]) -> None:
        self.actor: Any = None
        self.number = 0
        self._cluster = cluster
        self._assignment = assignment
        self._numbers = numbers

    def adopt(self, actor: Any) -> None:
        self.actor, self.number = actor, next(self._numbers)

    async def tell(self, method: str, *args: Any) -> None:
        """If there is an actor. Raises `ClusterError`."""
        if self.actor is not None:
            await ask(self._cluster, self.actor, self._assignment.health_timeout, method, *args)

    def death_from(self, error: ClusterError, record: ReplicaRecord) -> Death:
        status = record.status
        if isinstance(error, ActorLostError):
            death = death_of_actor(error, status.place)
            if record.generation and death.reachable and status.phase == "starting the actor":
                death = replace(death, reason=f"{death.reason} {rays_disk_hint(status.host)}")
        elif isinstance(error, RuntimeEnvError):
            death = Death(f"The runtime env could not be set up: {error}", "runtime_env")
        else:
            death = Death(str(error), "timeout" if isinstance(error, MethodTimeoutError) else "error")
        return replace(death, reason=redact(death.reason, self._assignment.secrets))

    async def retire(self, death: Death) -> None:
        """Let it hand over its results, and kill it unless the death is warm."""
        if self.actor is not None:
            clock = asyncio.get_running_loop().time
            deadline = clock() + _MOST_HAND_OVER_SECONDS
            while death.reachable and await self.call_briefly("hand_over", death.warm):
                if death.warm or clock() > deadline:  # A warm actor keeps its results.
                    break
            if not death.warm:
                await self._cluster.kill(self.actor)
                self.actor = None

    async def call_briefly(self, method: str, *args: Any) -> Any:
        with contextlib.suppress(ClusterError):
            return await ask_briefly(self._cluster, self.actor, STOP_SECONDS, method, *args)

    async def wait_gone(self, seconds: float) -> None:
        """Wait, for a bounded time, until the killed actor has stopped answering."""
        with contextlib.suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(seconds):
                while self.actor is not None:
                    await self._cluster.call(self.actor, "hello")
                    await asyncio.sleep(0.01)
