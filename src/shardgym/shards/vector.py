"""Opening a vector env on a running `gymnasium` shard."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardgym.backends.base import Catalog
from shardgym.backends.gymnasium.wire import Offer
from shardgym.cluster.protocol import ClusterError
from shardgym.config.fields import did_you_mean
from shardgym.errors import ClosedError, ShardConfigError
from shardgym.runtime.calls import ask_briefly
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.control.restart_policy import restart_wait_seconds
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.vector.fleet import ReplicaView

if TYPE_CHECKING:
    from shardgym.vector.env import ShardVectorEnv

# The vector env asks again until its own deadline.
_OPENING_SECONDS = 2.0


class _RunningShard:
    """The table, as a vector env reads it. Records are replaced whole, so any thread may look."""

    def __init__(self, holder: object, dispatcher: Dispatcher, name: str, offer: Offer) -> None:
        self.name = name
        self.offer = offer
        self._holder = holder  # A borrowed ShardSet lets go when it is collected.
        self._dispatcher = dispatcher

    def replicas(self) -> list[int]:
        records = dict(self._dispatcher.table.of(self.name))
        staying = [
            n
            for n, each in records.items()
            if not each.status.is_draining and each.status.state != "starting"
        ]
        return sorted(staying or records)[: self.offer.num_envs]

    def _record(self, replica: int) -> ReplicaRecord:
        table = self._dispatcher.table
        return table.of(self.name).get(replica) or table.removed[f"{self.name}/{replica}"]

    def replica(self, replica: int) -> ReplicaView:
        record = self._record(replica)
        status = record.status
        if self._dispatcher.closed or (status.state == "stopped" and not record.removed):
            raise ClosedError("The shards of this vector env have been shut down. Build new ones.")
        if status.state == "ready":
            return ReplicaView(record.generation, record.extra["gymnasium"].endpoint, False, "")
        given_up = status.state == "failed" or record.removed
        detail = status.detail if given_up or record.death is None else record.death.reason
        return ReplicaView(record.generation, None, given_up, detail)

    def open_port(self, replica: int) -> bool:
        cluster, actor = self._dispatcher.cluster, self._record(replica).actor
        with contextlib.suppress(ClusterError):
            if actor is not None:
                cluster.loop_thread.run(ask_briefly(cluster, actor, _OPENING_SECONDS, "open_port"))
                return True
        return False

    def pause(self, seconds: float) -> None:
        # On the loop, so that a fake cluster's time passes too.
        self._dispatcher.loop_thread.run(asyncio.sleep(seconds))


def open_vector_env(
    holder: object,
    dispatcher: Dispatcher,
    catalogs: Mapping[str, Catalog],
    shard: str,
    options: dict[str, Any],
) -> "ShardVectorEnv":
    """Raises `ShardConfigError` for a bad argument, and what building the envs raises."""
    offers = {name: c.extra["gymnasium"] for name, c in catalogs.items() if "gymnasium" in c.extra}
    if not isinstance(shard, str) or shard not in offers:
        known = isinstance(shard, str) and shard in catalogs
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
    start_seconds = dispatcher.table.start_seconds(shard)
    restart_timeout = restart_wait_seconds(row_timeout=offer.rollout_timeout, start_seconds=start_seconds)
    checked = read_options(options, timeout=offer.rollout_timeout, restart_timeout=restart_timeout)
    return ShardVectorEnv(_RunningShard(holder, dispatcher, shard, offer), checked)
