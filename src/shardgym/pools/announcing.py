"""What `shardgym status` is told of a pool's workers, and of the items that have reached its owner."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardgym.cluster.protocol import Cluster
from shardgym.pools.item import is_awaited
from shardgym.status.notices import Load, LogPlace, Member, Part
from shardgym.status.posting import Announcer, note_log_place

if TYPE_CHECKING:
    from shardgym.pools.supervisor import PoolSupervisor

# Which workers are busy changes with each batch, and would have the roster posted at each tick.
_READY = ("idle", "busy")


class PoolAnnouncer(Announcer):
    def __init__(
        self, cluster: Cluster, pool: "PoolSupervisor", job_id: str, name: str, secrets: Iterable[str]
    ) -> None:
        super().__init__(cluster, job_id, secrets, self._parts)
        self._pool, self._name = pool, name
        self._logs: dict[str, list[LogPlace]] = {}

    def _parts(self) -> list[Part]:
        members = []
        for slot in self._pool.slots:
            status = slot.status
            note_log_place(self._logs, status.worker, status.node_id, status.host, status.log_dir)
            members.append(
                Member(
                    number=status.worker,
                    state="ready" if status.state in _READY else status.state,
                    host=status.host,
                    restarts=status.restarts,
                    detail=self.brief(slot.problem) if slot.problem else "",
                    serial=False,
                )
            )
        restarts = sum(member["restarts"] for member in members)
        return [
            Part(name=self._name, kind="pool", members=members, restarts=restarts, models={}, logs=self._logs)
        ]

    def loads(self) -> dict[str, Load]:
        """A worker runs one item of its batch, so the rest of that counts as queued. So does a lease that waits."""
        pool = self._pool
        shares, now = pool.queue.turns.shares, pool.queue.clock()
        items = sum(map(is_awaited, pool.ledger.open_rows()))
        running = sum(slot.state == "busy" for slot in pool.slots)
        leases = sum(not lease.ended for share in shares for lease in share.leases)
        oldest = min((share.items[0].read_at for share in shares if share.items), default=now)
        load = Load(running=running, queued=max(items - running, 0) + leases, longest_wait=now - oldest)
        return {self._name: load}
