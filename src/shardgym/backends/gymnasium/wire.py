"""What crosses between a vector env and a worker. Each request gets one reply before the next is sent."""

from dataclasses import dataclass
from typing import Any

from shardgym.backends.wire import Endpoint
from shardgym.outcome import Failure

LOST_FLAG = "replica_lost"


@dataclass(frozen=True)
class Offer:
    """What a replica publishes in its catalog."""

    env_id: str
    num_envs: int
    rollout_timeout: float
    health_timeout: float
    endpoint: Endpoint


@dataclass(frozen=True)
class Order:
    """The slice that a vector env asks a replica for.

    For a replica that replaces a lost one, `attributes` are the pickled values of each `set_attr` so far, and
    `last` has the last observations, and which episodes had ended with them.
    """

    indices: range
    autoreset_mode: str
    wrappers: bytes
    attributes: dict[str, bytes]
    last: tuple[Any, Any] | None


@dataclass(frozen=True)
class Description:
    """A slice's envs. Equal spaces may be one object."""

    observation_spaces: list[Any]
    action_spaces: list[Any]
    metadata: dict[str, Any]
    render_mode: str | None


@dataclass(frozen=True)
class Raised:
    """The reply to a request that raised. `pickled` is the exception itself, if it can travel."""

    failure: Failure
    env_index: int | None
    pickled: bytes | None


def spread(num_envs: int, replicas: int) -> list[range]:
    """Each replica's env indices. The first replicas take one more each if the split is uneven."""
    size, left_over = divmod(num_envs, replicas)
    starts = [replica * size + min(replica, left_over) for replica in range(replicas + 1)]
    return list(map(range, starts, starts[1:]))
