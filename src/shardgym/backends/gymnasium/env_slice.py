"""One replica's share of a vector env."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from shardgym.backends.gymnasium.batching import Batcher
from shardgym.backends.gymnasium.wire import LOST_FLAG, Description, Order
from shardgym.shipping import dumps

Env = gymnasium.Env[Any, Any]
# Infos travel apart, each with its env's index: the dtype of a batched info depends on who gave it first.
Infos = list[tuple[int, dict[str, Any]]]


class EnvSlice:
    """Its public methods are the requests. `current` is the index of the env that is being called."""

    def __init__(self, order: Order) -> None:
        self.current: int | None = None
        self._indices = order.indices
        self._mode = AutoresetMode(order.autoreset_mode)
        self._envs: list[Env] = []
        self._observations: list[Any] = [None] * len(order.indices)
        self._ended = [False] * len(order.indices)
        # The envs whose episode went down with an earlier replica, and has not been ended yet.
        self._orphans: set[int] = set()

    def fill(self, order: Order, make: Callable[[], Env]) -> None:
        """Build the envs. Call `close` even if this raises."""
        wrappers = pickle.loads(order.wrappers)
        for index in self._indices:
            self.current = index
            self._envs.append(make())
            for wrapper in wrappers:
                self._envs[-1] = wrapper(self._envs[-1])
        self.current = None
        self._observation_batcher = Batcher(self._envs[0].observation_space, len(self._envs))
        self._action_batcher = Batcher(self._envs[0].action_space, len(self._envs))
        for name, values in order.attributes.items():
            self.set_attr(name, values)
        if order.last is not None:
            self._observations = list(self._observation_batcher.unstack(order.last[0]))
            self._ended = order.last[1].tolist()
            self._orphans = set(range(len(self._envs)))

    def describe(self) -> Description:
        first = self._envs[0]
        return Description(
            _interned(env.observation_space for env in self._envs),
            _interned(env.action_space for env in self._envs),
            dict(first.metadata),
            first.render_mode,
        )

    def reset(self, seeds: Sequence[int | None], mask: Sequence[bool], options: Any) -> tuple[Any, Infos]:
        infos: Infos = []
        for position, env in self._each():
            if mask[position]:
                self._observations[position], info = env.reset(seed=seeds[position], options=options)
                self._ended[position] = False
                self._orphans.discard(position)
                if info:
                    infos.append((self._indices[position], _snapshot(info)))
        return self._observation_batcher.stack(self._observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Infos]:
        """An orphan takes no action, so a slice of orphans needs no `actions`."""
        count, observations, orphans = len(self._envs), self._observations, self._orphans
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        resets_now = self._mode is AutoresetMode.SAME_STEP
        due = self._ended if self._mode is AutoresetMode.NEXT_STEP else [False] * count
        each_action = (
            itertools.repeat(None, count) if actions is None else self._action_batcher.unstack(actions)
        )
        infos: Infos = []
        for i, (index, env, action) in enumerate(zip(self._indices, self._envs, each_action, strict=True)):
            self.current = index
            info: dict[str, Any]
            if due[i]:
                observations[i], info = env.reset()
            elif i in orphans:
                truncated[i], info = True, {LOST_FLAG: True}
            else:
                observations[i], rewards[i], terminated[i], truncated[i], info = env.step(action)
            if resets_now and (terminated[i] or truncated[i]):
                flag = {LOST_FLAG: True} if i in orphans else {}
                infos.append((index, {"final_obs": observations[i], "final_info": _snapshot(info), **flag}))
                observations[i], info = env.reset()
            if info:
                infos.append((index, _snapshot(info)))
        self.current = None
        orphans.clear()
        self._ended = (terminated | truncated).tolist()
        return self._observation_batcher.stack(observations), rewards, terminated, truncated, infos

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        found = (env.get_wrapper_attr(name) for _, env in self._each())
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, pickled_values: bytes) -> None:
        values = pickle.loads(pickled_values)
        for position, env in self._each():
            env.set_wrapper_attr(name, values[position])

    def close(self) -> None:
        envs, self._envs = self._envs, []
        close_all(envs)

    def _each(self) -> Iterator[tuple[int, Env]]:
        for position, env in enumerate(self._envs):
            self.current = self._indices[position]
            yield position, env
        self.current = None


def close_all(closables: Sequence[Any]) -> None:
    """Close each one, and then raise the first error."""
    errors = []
    for closable in closables:
        try:
            closable.close()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _interned(spaces: Iterable[Any]) -> list[Any]:
    """With one object for those that are the same, so that the bounds of an image are sent once."""
    seen: dict[bytes, Any] = {}
    return [seen.setdefault(dumps(space), space) for space in spaces]


def _snapshot(info: dict[str, Any]) -> dict[str, Any]:
    """Copy what Gymnasium copies when it batches an info: an env may write to the same dict or array again."""
    kept = dict(info)
    for key, value in info.items():
        if isinstance(value, dict):
            kept[key] = _snapshot(value)
        elif isinstance(value, np.ndarray):
            kept[key] = value.copy()
    return kept
