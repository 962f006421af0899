"""Calling an actor without trusting Ray to notice that it is gone."""

from typing import Any

from shardgym.cluster.protocol import ActorUnreachableError, Cluster
from shardgym.cluster.silence import answer_within


async def ask(cluster: Cluster, actor: Any, silence_seconds: float, method: str, *args: Any) -> Any:
    """The method's result. Raises `ClusterError`, also if there is no answer for `silence_seconds`."""
    return await answer_within(
        silence_seconds,
        cluster.call(actor, method, *args),
        lambda: ActorUnreachableError(f"it has not answered for {silence_seconds:g} s"),
    )
