"""What a dispatcher keeps of each row, and of each group."""

from typing import TYPE_CHECKING

from shardgym.runtime.ledger import Row
from shardgym.shards.dispatch.crash_blame import Blame

if TYPE_CHECKING:
    from shardgym.shards.dispatch.connection import Connection


class ShardRow(Row):
    """`id` is the row's on its group's connection. A settled row has no `group`, so that both are freed."""

    shard: str
    route: str
    group: "Group | None" = None
    id = 0


class Group:
    """Rows that go to one replica together, and are retried together.

    While a retry is still possible the outcomes are held back, and `awaited` counts the rows that lack one.
    """

    attempts = 0
    queued_at = 0.0
    awaited: int | None = None
    connection: "Connection | None" = None
    blame = Blame()

    def __init__(self, rows: list[ShardRow], retries: int) -> None:
        self.rows = rows
        self.retries = retries
        for row in rows:
            row.group = self
