"""What a vector env raises. This imports no Gymnasium, so the names are there without it."""

from collections.abc import Iterable

from shardgym.errors import ShardGymError
from shardgym.outcome import Failure


class ReplicaLostError(ShardGymError, RuntimeError):
    """Replicas crashed, ran past the timeout, or did not come back.

    `failures` has one entry for each, of kind `crashed` or `timeout`. `env_indices` are the envs they held.
    """

    def __init__(
        self, message: str, failures: Iterable[Failure] = (), env_indices: Iterable[int] = ()
    ) -> None:
        super().__init__(message)
        self.failures = list(failures)
        self.env_indices = list(env_indices)


class RemoteEnvError(ShardGymError, RuntimeError):
    """An env raised in its replica.

    The env's own exception is raised where it can travel, with this as its cause. `env_index` is None if no
    one env was being called.
    """

    def __init__(self, message: str, failure: Failure | None = None, env_index: int | None = None) -> None:
        super().__init__(message)
        self.failure = failure
        self.env_index = env_index
