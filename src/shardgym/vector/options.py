"""The options of a vector env, and the checks of its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from shardgym.config.fields import Section, shown
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.shipping import dumps

_MODES = {spelling: mode for mode in AutoresetMode for spelling in (mode.value, mode.name, mode.name.lower())}


@dataclass(frozen=True)
class Options:
    """`wrappers` are pickled. `copy` is taken as Gymnasium takes it, but results are always new arrays."""

    autoreset_mode: AutoresetMode
    observation_mode: str | tuple[Space[Any], Space[Any]]
    on_replica_lost: str
    timeout: float
    restart_timeout: float
    wrappers: bytes
    copy: bool


def read_options(given: Mapping[str, Any], *, timeout: float, restart_timeout: float) -> Options:
    """The keywords are the defaults. Raises `ShardConfigError`."""
    problems: list[ConfigProblem] = []
    values = dict(given)
    if isinstance(values.get("autoreset_mode"), AutoresetMode):
        values["autoreset_mode"] = values["autoreset_mode"].value
    read = Section(values, "", problems)
    read.reject_unknown([field.name for field in fields(Options)])
    pair = values.get("observation_mode")
    is_pair = isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(space, Space) for space in pair)
    options = Options(
        autoreset_mode=_MODES[read.choice("autoreset_mode", list(_MODES), AutoresetMode.NEXT_STEP.value)],
        observation_mode=values["observation_mode"]
        if is_pair
        else read.choice("observation_mode", ("same", "different"), "same"),
        on_replica_lost=read.choice("on_replica_lost", ("raise", "truncate"), "raise"),
        timeout=read.number("timeout", timeout),
        restart_timeout=read.number("restart_timeout", restart_timeout),
        wrappers=_pickle_wrappers(read),
        copy=bool(values.get("copy", True)),
    )
    if problems:
        raise ShardConfigError(problems)
    return options


def _pickle_wrappers(read: Section) -> bytes:
    wrappers = read.values["wrappers"] if "wrappers" in read else ()
    if not isinstance(wrappers, list | tuple) or not all(map(callable, wrappers)):
        read.note("wrappers", "must be a list of functions or classes that take an env and return one.")
        return b""
    try:
        return dumps(wrappers)
    except Exception as error:
        read.note("wrappers", f"cannot be pickled for the replicas: {error}. Build that part in the wrapper.")
        return b""


def each_seed(seed: Any, num_envs: int) -> Sequence[int | None]:
    """Raises `ShardConfigError`."""
    if seed is None:
        return [None] * num_envs
    if isinstance(seed, int | np.integer):
        seed = range(int(seed), int(seed) + num_envs)
    if not isinstance(seed, list | tuple | range | np.ndarray):
        raise ShardConfigError(f"seed must be a whole number, a list of them or None, not {shown(seed)}.")
    if len(seed) != num_envs:
        raise ShardConfigError(
            f"Got {len(seed)} seeds for {num_envs} envs. Give one for each, or one number."
        )
    return [int(own) if isinstance(own, np.integer) else own for own in seed]


def take_mask(options: dict[str, Any] | None, num_envs: int) -> Any:
    """Which envs a reset is for. Raises `TypeError` or `ShardConfigError`.

    The mask is removed from the caller's dict, as by Gymnasium's vector envs: its wrappers act on that.
    """
    if options is None or "reset_mask" not in options:
        return np.ones(num_envs, np.bool_)
    mask = options["reset_mask"]
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        found = f"an array of {mask.dtype}" if isinstance(mask, np.ndarray) else shown(mask)
        raise TypeError(f"options['reset_mask'] must be a numpy array of bools, not {found}.")
    if mask.shape != (num_envs,):
        raise ShardConfigError(f"options['reset_mask'] must have shape ({num_envs},), not {mask.shape}.")
    if not mask.any():
        raise ShardConfigError(
            "options['reset_mask'] has no True in it. Skip the reset when no env needs one."
        )
    return options.pop("reset_mask")
