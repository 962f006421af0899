"""What any holder of the shards may ask of their owner, or tell it."""

from collections.abc import Mapping
from typing import NamedTuple

from shardgym.shards.control.policy import PolicyOrder


class Scale(NamedTuple):
    shard: str
    replicas: int
    drain_seconds: float | None


class Restart(NamedTuple):
    shard: str
    replica: int | None
    drain_seconds: float | None


Order = PolicyOrder | Scale | Restart


class Excuse(NamedTuple):
    """A row is to blame for this generation's death."""

    name: str
    generation: int


class Backlog(NamedTuple):
    """What one holder has not been able to send to one shard."""

    rows: int = 0
    episodes: int = 0
    longest_wait_seconds: float = 0.0


class Backlogs(NamedTuple):
    holder: str
    by_shard: Mapping[str, Backlog]


Notice = Excuse | Backlogs
