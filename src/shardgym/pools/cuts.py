"""Telling a cut link from a lost process, as a cut is charged to no item."""

from typing import Any

from shardgym.cluster.protocol import ActorSilentError, ActorUnreachableError, Cluster
from shardgym.runtime.calls import ask

_PROBE_SECONDS = 1.0


class CutError(ActorUnreachableError):
    """The call was lost with the link to the actor's host."""


async def ask_across(cluster: Cluster, actor: Any, silence_seconds: float, method: str, *args: Any) -> Any:
    """As `ask`, which rides out a short cut. After a longer one it raises `CutError`."""
    try:
        return await ask(cluster, actor, silence_seconds, method, *args)
    except ActorUnreachableError as error:
        # Ray says the same of a node whose processes have died, which an item may have caused.
        if not isinstance(error, ActorSilentError) and await cluster.delay(actor, _PROBE_SECONDS) == "cut":
            raise CutError(f"The link to its host is cut: {error}") from None
        raise
