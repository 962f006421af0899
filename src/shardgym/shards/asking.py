"""Calling a replica without trusting Ray to notice that it is gone."""

import asyncio
from typing import Any

from shardgym.cluster.seam import ActorUnreachableError, Cluster, ClusterError
from shardgym.shards.wire import BEATS, Death


async def ask(cluster: Cluster, actor: Any, silence_seconds: float, method: str, *args: Any) -> Any:
    """The method's result. Raises `ClusterError`, also if there is no answer for `silence_seconds`."""
    call = asyncio.ensure_future(cluster.call(actor, method, *args))
    try:
        # In parts, so that a stall of this process counts as one part, and not as the replica's silence.
        for _ in range(BEATS):
            if (await asyncio.wait([call], timeout=silence_seconds / BEATS))[0]:
                return call.result()
    finally:
        if not call.cancel() and not call.cancelled():
            call.exception()
    raise ActorUnreachableError(f"it has not answered for {silence_seconds:g} s")


def death_of_actor(error: ClusterError, node_id: str | None) -> Death:
    node = f"node {node_id[:8]}" if node_id else "its node"
    if isinstance(error, ActorUnreachableError):
        return Death(f"The replica's actor, or {node}, is lost: {error}", reachable=False)
    return Death(f"The replica's actor on {node} died: {error}")
