"""An episode in a worker, one call of it, and what makes a call's result fit for a trainer."""

import contextvars
import math
import pickle
from typing import Any

from shardgym.backends.base import Backend, EpisodeEnv, RowFailedError
from shardgym.backends.masking import as_score, mask_of
from shardgym.backends.row_tags import TAG, RowTag
from shardgym.outcome import Failure
from shardgym.shards.episodes.wire import CALL, CLOSE, OPEN, RESET, STEP, VERIFY
from shardgym.shards.worker.row_loop import ROW
from shardgym.shipping import dumps

# A failure, and the pickle of a result.
Ending = tuple[Failure | None, bytes | None]

_ARGUMENT_COUNTS = {RESET: 0, STEP: 1, VERIFY: 1, CLOSE: None}
_SHAPES = {RESET: ("observation", "info"), STEP: ("observation", "reward", "terminated", "truncated", "info")}


class Hosted:
    """`holder` is the connection that opened it. `call` is the one whose work may be under way."""

    __slots__ = (
        "call",
        "context",
        "ending",
        "env",
        "holder",
        "id",
        "idle_since",
        "route",
        "thread",
        "timeout",
        "was_reset",
    )

    def __init__(
        self, holder: Any, id: int, route: str, timeout: float, context: contextvars.Context
    ) -> None:
        self.holder = holder
        self.id = id
        self.route = route
        self.timeout = timeout
        self.context = context
        self.env: EpisodeEnv | None = None
        self.thread: Any = None
        self.call: Call | None = None
        self.was_reset = self.ending = False
        self.idle_since = 0.0


class Call:
    """`began` is None until its code runs. Once it is `dropped`, nobody waits for its result.

    `left` are the seconds on its clock, and `age` those since it came. `thread` is set while it runs on one.
    """

    __slots__ = (
        "age",
        "began",
        "cpu",
        "dropped",
        "episode",
        "left",
        "number",
        "payload",
        "seconds",
        "tag",
        "thread",
        "verb",
    )

    def __init__(
        self, episode: Hosted, number: int, verb: str, payload: bytes, seconds: float, key: int
    ) -> None:
        self.tag = RowTag(key)
        self.episode = episode
        self.number = number
        self.verb = verb
        self.payload = payload
        self.seconds = self.left = seconds
        self.age = 0.0
        self.began: float | None = None
        self.dropped = False
        self.thread: Any = None
        self.cpu: float | None = None

    def show(self) -> None:
        """Make it the call that the current context works for."""
        ROW.set(self.number)
        TAG.set(self.tag)

    def invoke(self, backend: Backend) -> Any:
        """Run the env's code, in the episode's context. The result may be an awaitable."""
        self.show()
        episode, verb = self.episode, self.verb
        if verb == OPEN:
            episode.env = backend.episode(pickle.loads(self.payload), episode.route)
            return None
        if (env := episode.env) is None:
            return None
        if verb == CLOSE:
            episode.env = None
            return env.close()
        arguments: Any = None if verb == RESET else pickle.loads(self.payload)
        if verb == CALL:
            name, args, kwargs = arguments
            if env.has_tools or name not in _ARGUMENT_COUNTS:
                return env.call(name, args, kwargs)
            # A name may be the policy's choice, so the env's own methods get their checks by this way too.
            if _ARGUMENT_COUNTS[name] != len(args) + len(kwargs):
                raise TypeError(f"{name}() cannot be called with these arguments. Use episode.{name}.")
            verb = self.verb = name
            arguments = next(iter((*args, *kwargs.values())), None)
        if verb == RESET:
            episode.was_reset = False
            return env.reset()
        if not episode.was_reset:  # It would score a state that is not the row's.
            message = f"This episode has not been reset. Call reset() before {verb}(), and check it."
            raise RowFailedError(Failure("error", message, "ResetNeeded"))
        return env.step(arguments) if verb == STEP else env.verify(arguments)

    def conclude(self, result: Any) -> Ending:
        """Raises for a result of the wrong shape."""
        verb = self.verb
        if verb == VERIFY:
            return mask_of(as_score(result)), dumps(result, "result")
        if (shape := _SHAPES.get(verb)) is None:
            return None, dumps(result, "result") if verb == CALL else None
        if not isinstance(result, tuple | list) or len(result) != len(shape):
            given = (
                f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            )
            raise TypeError(f"{verb}() must return ({', '.join(shape)}), not {given}.")
        payload = dumps(result if isinstance(result, tuple) else tuple(result), "result")
        if verb == RESET:
            self.episode.was_reset = True
        elif not _is_reward(result[1]):
            message = f"The reward is {result[1]!r:.200}, which no loss can use."
            return Failure("masked", message, "InvalidReward"), payload
        return None, payload


def _is_reward(reward: Any) -> bool:
    """A finite number of any type, or a flat list or array of them, as an env with several aims gives."""
    try:
        if isinstance(reward, list | tuple) or getattr(reward, "ndim", 0) > 0:
            return len(reward) > 0 and all(map(math.isfinite, reward))
        return math.isfinite(reward)
    except (TypeError, ValueError, OverflowError):
        return False
