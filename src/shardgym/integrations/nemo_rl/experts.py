"""The experts that a MoE policy chose for each token, for NeMo RL's router replay."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardgym.integrations.tokens import TokenError, Turn

DTYPES = ("int8", "int16", "int32")
#: For such a token, the trainer's own router chooses.
UNKNOWN = -1
_ENVELOPE = "nrlre1"


def experts_of(turns: Sequence[Turn], dtype: str) -> list[Any]:
    """A [tokens, layers, top-k] array for each turn's context and for its generation. Raises `TokenError`."""
    parts: list[Any] = []
    start = 0
    for number, turn in enumerate(turns, 1):
        middle = start + len(turn.context_ids)
        end = middle + len(turn.generation_ids)
        chosen = _decoded(turn.item.get("routed_experts"), number)
        if chosen.ndim != 3 or len(chosen) < end or (parts and chosen.shape[1:] != parts[0].shape[1:]):
            raise TokenError(
                f"Turn {number} has {end} tokens, and routed_experts of the shape {chosen.shape}."
            )
        if parts:  # A generation's last token passes through the model only in the next turn's prompt.
            parts[-1][-1] = chosen[start - 1]
        parts += [chosen[start:middle].astype(dtype), chosen[middle:end].astype(dtype)]
        start = end
    return parts


def _decoded(given: Any, turn: int) -> Any:
    if given is None:
        raise TokenError(
            f"Turn {turn} has no routed_experts, which policy.router_replay needs. "
            "Start vLLM with enable_return_routed_experts."
        )
    try:
        if not isinstance(given, str):
            return np.array(given, dtype=np.int32)
        envelope, dtype, shape, data = given.split(":")
        if envelope != _ENVELOPE or dtype not in DTYPES:
            raise ValueError(f"they begin with {given[:20]!r}")
        return np.frombuffer(base64.b64decode(data), dtype).reshape([int(size) for size in shape.split("x")])
    except (ValueError, TypeError, OverflowError) as error:
        raise TokenError(f"The routed_experts of turn {turn} cannot be read: {error}.") from None
