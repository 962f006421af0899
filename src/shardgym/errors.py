"""The errors that shardgym raises. All of them survive pickling."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

SetupKind = Literal["placement", "budget", "timeout", "error", "crashed", "runtime_env", "routes"]


class ShardGymError(Exception):
    """The root of every error that shardgym raises."""


@dataclass(frozen=True)
class ConfigProblem:
    """One thing to change. `path` is a key path, a file or a row."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class ShardConfigError(ShardGymError, ValueError):
    """A config, an argument or an input file is wrong. `problems` lists all that was found."""

    def __init__(self, problems: str | Iterable[ConfigProblem]) -> None:
        self.problems = (ConfigProblem("", problems),) if isinstance(problems, str) else tuple(problems)
        if len(self.problems) == 1:
            super().__init__(str(self.problems[0]))
        else:
            super().__init__("\n  ".join([f"{len(self.problems)} problems:", *map(str, self.problems)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,), self.__dict__


def bad_file(where: object, message: str) -> ShardConfigError:
    return ShardConfigError([ConfigProblem(str(where), message)])


@dataclass(frozen=True)
class SetupFailure:
    """Why one replica did not start."""

    shard: str
    replica: int
    node_id: str | None
    phase: str
    kind: SetupKind
    message: str
    host: str | None = None


class ShardSetupError(ShardGymError, RuntimeError):
    """The shards did not start, or do not host what they must. `failures` lists each failed replica."""

    def __init__(self, message: str, failures: Iterable[SetupFailure] = ()) -> None:
        super().__init__(message)
        self.failures = list(failures)


class UnroutableRowsError(ShardConfigError, ShardSetupError):
    """Some rows have no route. Either the data or the shards are wrong, so this is both kinds of error."""


class OutcomeError(ShardGymError, RuntimeError):
    """The value of a failed outcome was read."""


class ClosedError(ShardGymError, RuntimeError):
    """Work was given to something that has been shut down."""


class WouldHangError(ShardGymError, RuntimeError):
    """A callback made a call that waits for the very thread that runs the callback."""


class CPUCapacityError(ShardGymError, RuntimeError):
    """The workers do not fit the cluster's nodes. The message has each node's figures."""


class WorkerStartError(ShardGymError, RuntimeError):
    """A worker could not be imported or built, or did not start in time."""


class PoolTimeoutError(ShardGymError, TimeoutError):
    """The wait for a placement group, or for a worker to lease, ran out."""
