"""Calling a replica without trusting Ray to notice that it is gone."""

import asyncio
from typing import Any

from shardgym.cluster.protocol import ActorUnreachableError, Cluster

# An actor is asked this many times within the silence that it is allowed.
BEATS = 4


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
