"""Opening a vector env on a running `gymnasium` shard."""

import asyncio
from typing import TYPE_CHECKING, Any

from shardgym.backends.gymnasium.wire import Offer
from shardgym.config.fields import did_you_mean
from shardgym.errors import ClosedError, ShardConfigError
from shardgym.shards.dispatcher import Dispatcher
from shardgym.shards.policy import restart_wait_seconds
from shardgym.vector.fleet import Peer

if TYPE_CHECKING:
    from shardgym.shards.shard_set import ShardSet
    from shardgym.vector.env import ShardVectorEnv


class _RunningShard:
    """The roster, as a vector env reads it. Entries are replaced whole, so any thread may look."""

    def __init__(self, shard_set: "ShardSet", dispatcher: Dispatcher, name: str, offer: Offer) -> None:
        self.name = name
        self.offer = offer
        self._holder = shard_set  # A borrowed ShardSet lets go when it is collected.
        self._dispatcher = dispatcher

    def peer(self, replica: int) -> Peer:
        entry = self._dispatcher.roster.entries[f"{self.name}/{replica}"]
        status = entry.status
        if self._dispatcher.closed or status.state == "stopped":
            raise ClosedError("The shards of this vector env have been shut down. Build new ones.")
        if status.state == "ready":
            return Peer(entry.generation, entry.extra["gymnasium"].endpoint, False, "")
        given_up = status.state == "failed"
        detail = status.detail if given_up or entry.death is None else entry.death.reason
        return Peer(entry.generation, None, given_up, detail)

    def pause(self, seconds: float) -> None:
        # On the loop, so that a fake cluster's time passes too.
        self._dispatcher.portal.run(asyncio.sleep(seconds))


def open_vector_env(
    shard_set: "ShardSet", dispatcher: Dispatcher, shard: str, **options: Any
) -> "ShardVectorEnv":
    """Raises `ShardConfigError` for a bad argument, and what building the envs raises."""
    offers = {name: c.extra["gymnasium"] for name, c in shard_set.catalogs.items() if "gymnasium" in c.extra}
    if not isinstance(shard, str) or shard not in offers:
        known = isinstance(shard, str) and shard in shard_set.catalogs
        cause = (
            f"Shard {shard!r} does not have backend: gymnasium." if known else f"There is no shard {shard!r}."
        )
        raise ShardConfigError(
            f"{cause}{did_you_mean(shard, offers)} Gymnasium shards: {', '.join(offers) or 'none'}."
        )
    try:
        from shardgym.vector.env import ShardVectorEnv
        from shardgym.vector.options import read_options
    except ModuleNotFoundError as error:
        raise ShardConfigError(
            f"{error}, which vector_env needs. Install shardgym[gymnasium] here."
        ) from None

    offer: Offer = offers[shard]
    start_seconds = max(status.start_seconds or 0 for status in shard_set.status() if status.shard == shard)
    restart_timeout = restart_wait_seconds(row_timeout=offer.rollout_timeout, start_seconds=start_seconds)
    checked = read_options(options, timeout=offer.rollout_timeout, restart_timeout=restart_timeout)
    return ShardVectorEnv(_RunningShard(shard_set, dispatcher, shard, offer), checked)
