"""The one place that knows what Ray's errors mean."""

import re

from ray import exceptions

from shardgym.cluster.protocol import (
    ActorLostError,
    ActorUnreachableError,
    ClusterError,
    MethodError,
    MethodTimeoutError,
    RuntimeEnvError,
)

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MOST_CHARACTERS = 3000


def translate(error: BaseException) -> BaseException:
    """Our error for one that Ray raised. An expired `ray.get` of ours becomes a plain `TimeoutError`."""
    if isinstance(error, ClusterError):
        return error
    text = _COLOUR.sub("", str(error)).strip()[-_MOST_CHARACTERS:]
    # A `ray.get` that expires inside the method is a GetTimeoutError too, so this test comes first.
    if isinstance(error, exceptions.RayTaskError):
        timed_out = isinstance(error, TimeoutError) or isinstance(error.cause, TimeoutError)
        return MethodTimeoutError(text) if timed_out else MethodError(text)
    if isinstance(error, exceptions.GetTimeoutError):
        return TimeoutError(text)
    if isinstance(error, exceptions.UnserializableException):
        return MethodError(text)
    if isinstance(error, exceptions.RuntimeEnvSetupError):
        return RuntimeEnvError(text)
    if isinstance(error, exceptions.ActorUnavailableError | exceptions.NodeDiedError):
        return ActorUnreachableError(_gist(text))
    if isinstance(error, exceptions.RayActorError):
        node_died = "node has died" in text or "node was terminated" in text
        return ActorUnreachableError(_gist(text)) if node_died else ActorLostError(_gist(text))
    if isinstance(error, exceptions.OutOfMemoryError | exceptions.ActorUnschedulableError):
        return ActorLostError(text)
    return ClusterError(f"{type(error).__name__}: {text}")


def is_connection_error(error: BaseException) -> bool:
    """Whether a call failed on its way, with Ray not knowing the actor to be dead."""
    return isinstance(error, exceptions.ActorUnavailableError) and not isinstance(
        error, exceptions.RayTaskError
    )


def _gist(text: str) -> str:
    """Without the table of the actor's ids, and without Ray's list of guesses."""
    lines = [line for line in text.splitlines() if not line.startswith("\t")]
    return "\n".join(lines).partition(" Some common causes")[0].partition(" There are some potential")[0]
