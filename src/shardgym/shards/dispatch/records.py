"""The unit of dispatch: rows that go to one replica together, and are retried together."""

from collections.abc import Callable
from dataclasses import dataclass

from shardgym.outcome import Failure

# A row's index, route and pickle.
Row = tuple[int, str, bytes]
# A row's index, route, shard, replica, failure, pickled result, seconds and attempts.
Settled = tuple[int, str | None, str | None, int | None, Failure | None, bytes | None, float, int]


@dataclass(eq=False)
class Call:
    """One `run_rollouts`. `deliver` is called on the loop, with each batch of settled rows."""

    timeout: float | None
    retries: int
    deliver: Callable[[list[Settled]], None]
    cancelled: bool = False


class Group:
    """`held` keeps outcomes back while a retry is still possible. `strikes` are the deaths, each a replica's
    name and generation, in which the group was a suspect; `cohort` is how many suspects the last one had, and
    `proven` whether the group's own code caused it."""

    __slots__ = (
        "attempts",
        "call",
        "cohort",
        "held",
        "poison",
        "proven",
        "queued_at",
        "rows",
        "shard",
        "strikes",
    )

    def __init__(self, call: Call, shard: str, rows: list[Row]) -> None:
        self.call = call
        self.shard = shard
        self.rows = rows
        self.attempts = 0
        self.queued_at = 0.0
        self.held: list[Settled] | None = None
        self.strikes: tuple[tuple[str, int], ...] = ()
        self.cohort = 0
        self.proven = False
        self.poison = False
