"""The vector env."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv

from shardgym.backends.gymnasium.batching import Batcher
from shardgym.errors import ClosedError, ShardConfigError, ShardGymError
from shardgym.outcome import Failure
from shardgym.shipping import dumps
from shardgym.vector.errors import ReplicaLostError
from shardgym.vector.fleet import Fleet, Shard, raise_first
from shardgym.vector.options import Options, each_seed, take_mask
from shardgym.vector.spaces import observation_spaces, require_equal

logger = logging.getLogger(__name__)


class _ClosedEnvError(ClosedError, ClosedEnvironmentError):
    """Caught by code written for this library, and by code written for Gymnasium."""


class ShardVectorEnv(VectorEnv[Any, Any, Any]):
    """Gives what `SyncVectorEnv` gives, from envs that run in a shard's replicas.

    Any call raises `ReplicaLostError` for a lost replica, what an env raised, or `ClosedError`. Once a `step`
    or `reset` has raised or been interrupted, some envs have moved unseen, so a full `reset` must come next.
    """

    def __init__(self, shard: Shard, options: Options) -> None:
        self.autoreset_mode = options.autoreset_mode
        self.observation_mode = options.observation_mode
        self.copy = options.copy
        self.num_envs = shard.offer.num_envs
        self._truncates = options.on_replica_lost == "truncate"
        # A signal handler may come back in on the thread that is in a call.
        self._lock = threading.RLock()
        self._in_call = self._close_due = False
        self._pid = os.getpid()
        # Why only a full reset may come next, or None.
        self._needs_reset: str | None = "The envs have not been reset yet"
        self._ended: Any = np.zeros(self.num_envs, np.bool_)
        self._fleet = Fleet(
            shard,
            autoreset_mode=options.autoreset_mode.value,
            wrappers=options.wrappers,
            timeout=options.timeout,
            restart_timeout=options.restart_timeout,
        )
        self._connections = self._fleet.connections
        self._slices = [connection.indices for connection in self._connections]
        try:
            self._open()
        except BaseException:
            self._fleet.let_go()
            raise

    def _open(self) -> None:
        slices = self._fleet.open(self._connections)
        actions = [space for own in slices for space in own.action_spaces]
        observations = [space for own in slices for space in own.observation_spaces]
        require_equal(actions, "action", "All envs of a vector env need the same one.")
        self.observation_space, self.single_observation_space = observation_spaces(
            observations, self.observation_mode
        )
        self._observations = Batcher(observations[0], self.num_envs)
        self._actions = Batcher(actions[0], self.num_envs)
        self.single_action_space, self.action_space = actions[0], self._actions.batched
        self.metadata = {**slices[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = slices[0].render_mode

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. A full reset waits for lost replicas."""
        with self._turn():
            seeds, mask = each_seed(seed, self.num_envs), take_mask(options, self.num_envs)
            is_full = bool(mask.all())
            if not is_full:
                self._require_reset()
            messages = [
                self._fleet.encode(
                    ("reset", seeds[s.start : s.stop], mask[s.start : s.stop].tolist(), options)
                )
                for s in self._slices
            ]
            self._needs_reset = "The last reset() did not finish"
            # A full reset ends every episode anyway, so nothing went down with a replica that has crashed.
            replies = self._ask(
                "reset()",
                messages,
                messages,
                lambda loss: self._truncates or (is_full and loss.kind == "crashed"),
            )
            parts, infos = zip(*replies, strict=True)
            return self._record(parts, self._ended & ~mask, infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every env, with one message to each replica. No action is ever sent twice."""
        with self._turn():
            self._require_reset()
            if self.autoreset_mode is AutoresetMode.DISABLED and self._ended.any():
                raise ResetNeeded(
                    f"Envs {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is disabled. "
                    "Call reset(options={'reset_mask': terminated | truncated}) first."
                )
            messages = [
                self._fleet.encode(("step", part)) for part in self._actions.cut(actions, self._slices)
            ]
            self._needs_reset = "The last step() did not finish, so some envs have moved unseen"
            replies = self._ask("step()", messages, None, lambda _: self._truncates)
            parts, *columns, infos = zip(*replies, strict=True)
            rewards, terminated, truncated = map(np.concatenate, columns)
            observations, info = self._record(parts, terminated | truncated, infos)
            return observations, rewards, terminated, truncated, info

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute of this name, called with the arguments if it is callable."""
        with self._turn():
            messages = [self._fleet.encode(("call", name, args, kwargs))] * len(self._connections)
            replies = self._ask(f"call({name!r})", messages, None, lambda _: False)
            return tuple(value for reply in replies for value in reply)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set one value on every env, or one each from a list or tuple. Envs that replace lost ones get it too."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise ShardConfigError(
                f"Got {len(each)} values for {self.num_envs} envs. Give one for each, or one that is no list."
            )
        with self._turn():
            parts = [dumps(each[own.start : own.stop]) for own in self._slices]
            messages = [self._fleet.encode(("set_attr", name, part)) for part in parts]
            try:
                self._ask(f"set_attr({name!r})", messages, messages, lambda _: self._truncates)
            except ReplicaLostError:
                self._remember(name, parts)  # The other replicas have taken it.
                raise
            self._remember(name, parts)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Copies of the envs' generators."""
        return self.get_attr("np_random")

    def close_extras(self, **kwargs: Any) -> None:
        """Close the envs. The shard runs on, and can serve another vector env."""
        if os.getpid() == self._pid:
            with self._lock:
                self._close_due = self._in_call
                if not self._in_call:
                    self._fleet.close()

    def __repr__(self) -> str:
        shard = self._fleet.shard
        return f"{type(self).__name__}({shard.offer.env_id}, num_envs={self.num_envs}, shard={shard.name!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A vector env cannot be copied or pickled. Pass the ShardSet, and call vector_env there."
        )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise ClosedError(
                "A vector env does not work in a forked process. Open one in a Ray actor or task."
            )
        with self._lock:
            if not self._fleet.let_go.alive:
                raise _ClosedEnvError("This vector env has been closed. Call vector_env for a new one.")
            if self._in_call:
                raise ShardGymError(
                    "This thread is inside a call of the vector env. Only close() works here."
                )
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False
                if self._close_due:
                    self._fleet.close()

    def _require_reset(self) -> None:
        if self._needs_reset is not None:
            raise ResetNeeded(f"{self._needs_reset}. Call reset(), for all envs.")

    def _ask(
        self,
        during: str,
        messages: Sequence[bytes],
        again: Sequence[bytes] | None,
        is_bearable: Callable[[Failure], bool],
    ) -> list[Any]:
        """Each replica's reply.

        If every loss is bearable, the replacements are sent their message from `again`, or else a step with
        no actions, which ends the lost episodes.
        """
        fleet, before = self._fleet, self._needs_reset
        # Left as it is if we are interrupted, as a loss may then go unreported.
        self._needs_reset = before or f"The last {during} did not finish"
        replies, losses = fleet.ask(dict(zip(self._connections, messages, strict=True)))
        if losses and all(map(is_bearable, losses.values())):
            logger.warning("%s", fleet.lost(losses, f"in {during}", "Going on with new envs."))
            idle = fleet.encode(("step", None))
            more, losses = fleet.ask(
                {
                    connection: again[self._connections.index(connection)] if again else idle
                    for connection in losses
                }
            )
            replies.update(more)
        self._needs_reset = before
        if losses:
            remedy = "Raise timeout if the envs need longer. " * any(
                f.kind == "timeout" for f in losses.values()
            )
            if not self._truncates:
                self._needs_reset = "A replica was lost with its episodes"
                remedy += "To get flagged truncations instead, pass on_replica_lost='truncate'. "
            remedy += (
                "Call reset() to go on." if self._needs_reset else "The next step() flags their episodes."
            )
            raise fleet.lost(losses, f"in {during}", remedy)
        ordered = [replies[connection] for connection in self._connections]
        raise_first(ordered, during)
        return ordered

    def _record(self, parts: Sequence[Any], ended: Any, infos: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """Batch the observations and infos, and keep what a replacement would need."""
        for connection, part in zip(self._connections, parts, strict=True):
            connection.last = part, ended[connection.indices.start : connection.indices.stop]
        batched: dict[str, Any] = {}
        for own in infos:
            for index, info in own:
                batched = self._add_info(batched, info, index)
        observations = self._observations.join(parts)
        self._ended, self._needs_reset = ended, None
        return observations, batched

    def _remember(self, name: str, parts: Sequence[bytes]) -> None:
        for connection, part in zip(self._connections, parts, strict=True):
            connection.attributes.pop(name, None)  # They are set again in the order of their last change.
            connection.attributes[name] = part
