"""The nodes to which nothing is moved, until they have shown that they work again."""

import asyncio
import contextlib

from shardgym.cluster.protocol import ActorSpec, Cluster, ClusterError
from shardgym.runtime.beacon import Beacon

# Most suspects are cleared before this, by the actor that replaces the lost one.
_PAUSE_SECONDS = 3.0


async def is_listed(cluster: Cluster, node_id: str) -> bool:
    """Whether the cluster still believes the node to be alive."""
    return any(node.id == node_id for node in await cluster.nodes())


class Suspects:
    """The proof is a new actor there that answers. Used on the loop only."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._trials: dict[str, asyncio.Task[None]] = {}

    def __contains__(self, node_id: str) -> bool:
        return node_id in self._trials

    def add(self, node_id: str) -> None:
        if node_id not in self._trials:
            self._trials[node_id] = asyncio.create_task(self._try(node_id))

    def discard(self, node_id: str) -> None:
        if (trial := self._trials.pop(node_id, None)) is not None:
            trial.cancel()

    def close(self) -> None:
        for node_id in list(self._trials):
            self.discard(node_id)

    async def _try(self, node_id: str) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(ClusterError):
                if await is_listed(self._cluster, node_id):  # A dead one stays suspect.
                    await self._greet(node_id)
                    del self._trials[node_id]
                return

    async def _greet(self, node_id: str) -> None:
        session = self._cluster.session()
        try:
            await session.call(await session.spawn(ActorSpec(Beacon, (), node_id=node_id)), "wait", 0)
        finally:
            await asyncio.shield(session.close())
