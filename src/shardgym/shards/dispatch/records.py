"""What a dispatcher keeps of each shard, row and group."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardgym.runtime.ledger import Row
from shardgym.shards.dispatch.crash_blame import Blame

if TYPE_CHECKING:
    from shardgym.shards.dispatch.connection import Connection

_BLAMELESS = Blame()


@dataclass(frozen=True)
class QueueSettings:
    shard: str
    rollout_timeout: float
    max_in_flight: int
    health_timeout: float
    job_id: str = ""
    is_elastic: bool = False


class ShardRow(Row):
    """A row that has a route. `id` is its own on its group's connection, once it has been sent.

    It has a `group` from when that is formed until it is settled: the two would keep each other alive.
    """

    __slots__ = ("group", "id")

    shard: str
    route: str
    group: "Group | None"
    id: int


class Group:
    """Rows that go to one replica together, and are retried together.

    While a retry is still possible the outcomes are held back, and `awaited` counts the rows that lack one.
    Its wait counts from `since`, which a retry moves on by the time that it ran. Once it has been sent, and until
    it is queued again, it has a `connection`, and has `waited` so many seconds.
    """

    __slots__ = (
        "attempts",
        "awaited",
        "blame",
        "connection",
        "priority",
        "queued_at",
        "retries",
        "rows",
        "since",
        "waited",
    )

    def __init__(self, rows: list[ShardRow], retries: int, since: float) -> None:
        self.rows = rows
        self.retries = retries
        self.priority = rows[0].call.priority
        self.since = since
        self.attempts = 0
        self.queued_at = self.waited = 0.0
        self.awaited: int | None = None
        self.connection: Connection | None = None
        self.blame = _BLAMELESS
        for row in rows:
            row.group = self
