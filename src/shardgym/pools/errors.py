"""The errors of CPU pools."""

from shardgym.errors import ShardGymError


class CPUCapacityError(ShardGymError, RuntimeError):
    """The workers do not fit the cluster's nodes. The message has each node's figures."""


class WorkerStartError(ShardGymError, RuntimeError):
    """A worker could not be imported or built, or did not start in time."""


class PoolTimeoutError(ShardGymError, TimeoutError):
    """The wait for a placement group, or for a worker to lease, ran out."""
