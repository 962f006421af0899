"""A row as one episode: played whole by the policy that it names, or stepped by the trainer."""

import copy
import difflib
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardgym.backends.base import EpisodeEnv, StartError, call_member
from shardgym.backends.gymnasium.env_slice import Env
from shardgym.backends.python.backend import import_object
from shardgym.config.fields import Section, shown
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.row_values import given, present, whole

_KEYS = ("seed", "policy", "policy_kwargs", "reset_options", "max_steps", "record")
_COUNTS = ("seed", "max_steps")
_RESET_KEYS = ("seed", "reset_options")
# A row may carry keys of its own, so only one that is this like ours counts as a slip: not `record_id`.
_SLIP_LIKENESS = 0.81
_RANDOM = "random"


@dataclass(frozen=True)
class Episode:
    """`policy` is None for random actions."""

    seed: int
    policy: Callable[[Any], Any] | None
    reset_options: dict[str, Any] | None
    max_steps: int | None
    record: bool


def read_episode(row: Any) -> Episode:
    """Raises `ShardConfigError` with all that is wrong in the row."""
    if not isinstance(row, Mapping):
        raise ShardConfigError(
            f'A row must be a mapping such as {{"seed": 0, "policy": ...}}, not {shown(row)}.'
        )
    problems: list[ConfigProblem] = []
    values = {key: value.item() if isinstance(value, np.generic) else value for key, value in row.items()}
    values = {key: whole(value) if key in _COUNTS else value for key, value in present(values).items()}
    read = Section(values, "row", problems)
    for key in values:
        if isinstance(key, str) and (meant := _meant(key)) and meant not in row:
            read.note(key, f"unknown key. Did you mean {meant!r}?")
    seed = values.get("seed")
    if seed is None:
        seed = secrets.randbits(53)  # All that a JSON number is sure to hold.
    elif type(seed) is not int or seed < 0:
        read.note("seed", f"must be a whole number, 0 or more, not {shown(seed)}.")
    if not isinstance(values.get("record"), bool | None):
        read.note("record", f"must be true or false, not {shown(values['record'])}.")
    options = dict(read.section("reset_options").values) if "reset_options" in read else None
    max_steps = read.integer("max_steps", None)
    policy, kwargs = _find_policy(read), read.section("policy_kwargs").values
    if policy is None and kwargs and not problems:
        read.note("policy_kwargs", "has no effect on the random policy. Name a policy.")
    if problems:
        raise ShardConfigError(problems)
    if isinstance(policy, type):
        policy = policy(**kwargs)
    elif kwargs:
        policy = functools.partial(policy, **kwargs)
    return Episode(seed, policy, options, max_steps, bool(values.get("record")))


@functools.lru_cache(maxsize=1024)
def _meant(key: str) -> str | None:
    near = [] if key in _KEYS else difflib.get_close_matches(key.lower(), _KEYS, 1, _SLIP_LIKENESS)
    return near[0] if near else None


def _find_policy(read: Section) -> Any:
    policy = read.values.get("policy")
    if policy is None or (isinstance(policy, str) and policy == _RANDOM):
        return None
    if isinstance(policy, str) and ":" in policy:
        try:
            policy = import_object(policy, "policy")
        except StartError as error:
            read.note("policy", str(error))
            return None
    if not callable(policy):
        wanted = f"a function of an observation, a class, 'pkg.mod:name' or {_RANDOM!r}"
        read.note("policy", f"must be {wanted}, not {shown(policy)}.")
    return policy


def play(env: Env, episode: Episode) -> dict[str, Any]:
    policy = _random_policy(env, episode.seed) if episode.policy is None else episode.policy
    observation, info = env.reset(seed=episode.seed, options=episode.reset_options)
    # Copies, as an env or a policy may write to the same array again.
    observations = [copy.deepcopy(observation)] if episode.record else []
    actions, rewards = [], []
    total, steps, terminated, truncated = 0.0, 0, False, False
    while not (terminated or truncated):
        action = policy(observation)
        if episode.record:
            actions.append(copy.deepcopy(action))
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        steps += 1
        truncated = truncated or steps == episode.max_steps
        if episode.record:
            observations.append(copy.deepcopy(observation))
            rewards.append(float(reward))
    result = {
        "reward": total,
        "steps": steps,
        "terminated": bool(terminated),
        "truncated": bool(truncated),
        "seed": episode.seed,
        "info": info,
    }
    if episode.record:
        result.update(observations=observations, actions=actions, rewards=rewards)
    return result


class SteppedEnv(EpisodeEnv):
    """Raises `ShardConfigError` for a bad row. Its `options` may be named `reset_options`, as for a rollout."""

    def __init__(self, make: Callable[[], Env], row: Any) -> None:
        if isinstance(row, Mapping):
            options = given(row, "reset_options" if given(row, "options") is None else "options")
            if not isinstance(options, Mapping | None):
                raise ShardConfigError(f"row.options: must be a mapping, not {shown(options)}.")
            kept = {key: row[key] for key in row if key == "seed" or _meant(str(key)) in _RESET_KEYS}
            row = kept if options is None else {**kept, "reset_options": options}
        self._episode = read_episode(row)
        self._seeded = given(row, "seed") is not None
        self._env = make()

    def reset(self) -> Any:
        seed = self._episode.seed if self._seeded else None
        return self._env.reset(seed=seed, options=copy.deepcopy(self._episode.reset_options))

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call_member(self._env.get_wrapper_attr, name, args, kwargs)

    def close(self) -> None:
        self._env.close()


def _random_policy(env: Env, seed: int) -> Callable[[Any], Any]:
    env.action_space.seed(seed)
    return lambda _: env.action_space.sample()
