"""Cutting a batch into the parts that replicas get, and joining theirs.

A part of a space that is made of arrays is a small batch itself, which is quick to pickle. Any other part
is a list with one item for each env.
"""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from shardgym.errors import ShardConfigError

# Matched exactly: a subclass may have registered its own way to be batched.
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Batcher:
    """For batches of `count` items of one space."""

    def __init__(self, space: Space[Any], count: int) -> None:
        self._space = space
        self._count = count
        self._is_arrays = _is_arrays(space)

    @functools.cached_property
    def batched(self) -> Space[Any]:
        return batch_space(self._space, self._count)

    def stack(self, items: list[Any]) -> Any:
        """One replica's items as a part."""
        return self._concatenate(items) if self._is_arrays else items

    def unstack(self, part: Any) -> Iterable[Any]:
        return part if type(part) is list else iterate(self.batched, part)

    def join(self, parts: Sequence[Any]) -> Any:
        """The whole batch. It shares no memory with the parts."""
        if self._is_arrays:
            return _join(parts)
        return self._concatenate(copy.deepcopy([item for part in parts for item in part]))

    def cut(self, batch: Any, slices: Sequence[range]) -> list[Any]:
        """Each slice's part. Raises `ShardConfigError` if the batch has another size."""
        if self._is_arrays and _holds_arrays(self._space, batch, self._count):
            return [_cut(self._space, batch, slice(own.start, own.stop)) for own in slices]
        items = list(iterate(self.batched, batch))
        if len(items) != self._count:
            raise ShardConfigError(f"Got {len(items)} actions for {self._count} envs. Give one for each env.")
        return [items[own.start : own.stop] for own in slices]

    def _concatenate(self, items: list[Any]) -> Any:
        empty: Any = create_empty_array(self._space, self._count)
        return concatenate(self._space, items, empty)


def _is_arrays(space: Any) -> bool:
    if type(space) in (spaces.Dict, spaces.Tuple):
        children = space.values() if type(space) is spaces.Dict else space
        return len(space) > 0 and all(map(_is_arrays, children))
    return type(space) in _ARRAY_SPACES


def _holds_arrays(space: Any, batch: Any, count: int) -> bool:
    if type(space) is spaces.Dict:
        return all(_holds_arrays(child, batch[key], count) for key, child in space.items())
    if type(space) is spaces.Tuple:
        return all(_holds_arrays(child, batch[key], count) for key, child in enumerate(space))
    return type(batch) is np.ndarray and batch.shape[:1] == (count,)


def _cut(space: Any, batch: Any, own: slice) -> Any:
    if type(space) is spaces.Dict:
        return {key: _cut(child, batch[key], own) for key, child in space.items()}
    if type(space) is spaces.Tuple:
        return tuple(_cut(child, batch[key], own) for key, child in enumerate(space))
    return batch[own]


def _join(parts: Sequence[Any]) -> Any:
    if type(parts[0]) is dict:
        return {key: _join([part[key] for part in parts]) for key in parts[0]}
    if type(parts[0]) is tuple:
        return tuple(map(_join, zip(*parts, strict=True)))
    return np.concatenate(parts)
