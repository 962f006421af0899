"""The spaces of a vector env, from those of its envs."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from shardgym.errors import ShardSetupError


def observation_spaces(
    each: Sequence[Space[Any]], mode: str | tuple[Space[Any], Space[Any]]
) -> tuple[Space[Any], Space[Any]]:
    """The batch's space and one env's. Raises `ShardSetupError` if the envs cannot be batched in this mode."""
    single = mode[1] if isinstance(mode, tuple) else each[0]
    if mode == "same":
        require_equal(each, "observation", "If that is meant, pass observation_mode='different'.")
        return batch_space(single, len(each)), single
    for index, space in enumerate(each):
        if not is_space_dtype_shape_equiv(space, single):
            raise ShardSetupError(
                f"Env {index} has observation space {space}, which differs from {single} in shape or dtype. "
                "Only the bounds may differ."
            )
    return mode[0] if isinstance(mode, tuple) else batch_differing_spaces(list(each)), single


def require_equal(each: Sequence[Space[Any]], kind: str, remedy: str) -> None:
    for index, space in enumerate(each):
        if space is not each[0] and space != each[0]:
            raise ShardSetupError(f"Env {index} has {kind} space {space}, but env 0 has {each[0]}. {remedy}")
