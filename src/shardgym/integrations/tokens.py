"""The exact tokens of a NeMo Gym rollout, over all its turns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.errors import ShardGymError
from shardgym.outcome import Outcome

_NEEDS_TOKENS = (
    "Use a policy that gives token ids, such as vLLM, through "
    "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml."
)


class TokenError(ShardGymError, ValueError):
    """A result does not hold one exact sequence of tokens, so nothing can be trained on it."""


@dataclass(frozen=True)
class Tokens:
    """`prompt_ids` is the first turn's prompt. The other three have an entry for each token after it.

    `mask` is 1 where the policy wrote the token, and 0 where the environment did. There `logprobs` is 0.
    """

    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    mask: list[int]


@dataclass(frozen=True)
class Turn:
    """One generation. `context_ids` is what its prompt adds to the turn before it, and `item` is Gym's own."""

    context_ids: list[int]
    generation_ids: list[int]
    logprobs: list[float]
    item: Mapping[str, Any] = field(repr=False)


def tokens_of(result: Any) -> Tokens:
    """The tokens of a NeMo Gym result, or of an outcome that has one.

    Raises `TokenError` if it has none, if they are malformed, or if a turn's prompt does not extend the turn
    before it. Raises `OutcomeError` for a failed outcome.
    """
    first, *later = turns_of(result.value if isinstance(result, Outcome) else result)
    ids, logprobs, mask = first.generation_ids, first.logprobs, [1] * len(first.generation_ids)
    for turn in later:
        ids += turn.context_ids + turn.generation_ids
        logprobs += [0.0] * len(turn.context_ids) + turn.logprobs
        mask += [0] * len(turn.context_ids) + [1] * len(turn.generation_ids)
    return Tokens(first.context_ids, ids, logprobs, mask)


def turns_of(result: Any) -> list[Turn]:
    """The turns in which the policy wrote something: at least one. Raises `TokenError` as `tokens_of` does."""
    response = result.get("response") if isinstance(result, Mapping) else None
    output = response.get("output") if isinstance(response, Mapping) else None
    if not isinstance(output, list | tuple):
        raise TokenError(
            "This result has no response.output, where NeMo Gym puts the tokens. If `postprocess` is set, keep it."
        )
    turns: list[Turn] = []
    history: list[int] = []
    for item in output:
        if not isinstance(item, Mapping) or item.get("generation_token_ids") in (None, [], ()):
            continue
        number = len(turns) + 1
        prompt = _ids(item, "prompt_token_ids", number)
        generated = _ids(item, "generation_token_ids", number)
        if prompt[: len(history)] != history:
            raise TokenError(_departure(history, prompt, number))
        turns.append(Turn(prompt[len(history) :], generated, _logprobs(item, len(generated), number), item))
        history = prompt + generated
    if not turns:
        raise TokenError(
            f"None of this result's {len(output)} output items has generated tokens. {_NEEDS_TOKENS}"
        )
    return turns


def _ids(item: Mapping[str, Any], key: str, turn: int) -> list[int]:
    ids = item.get(key)
    if not isinstance(ids, list | tuple) or set(map(type, ids)) != {int} or min(ids) < 0:
        raise TokenError(
            f"Turn {turn} has {ids!r:.60} as its {key}, and no list of token ids. {_NEEDS_TOKENS}"
        )
    return list(ids)


def _logprobs(item: Mapping[str, Any], count: int, turn: int) -> list[float]:
    values = item.get("generation_log_probs")
    if not isinstance(values, list | tuple) or len(values) != count:
        raise TokenError(
            f"Turn {turn} lacks a log-probability for each of its {count} tokens. {_NEEDS_TOKENS}"
        )
    if not set(map(type, values)) <= {float, int} or not all(map(math.isfinite, values)):
        raise TokenError(
            f"Turn {turn} has a log-probability that is no finite number. Check the policy's weights."
        )
    return list(map(float, values))


def _departure(history: list[int], prompt: list[int], turn: int) -> str:
    pairs = enumerate(zip(history, prompt, strict=False))
    at = next((index for index, (was, now) in pairs if was != now), len(prompt))
    return (
        f"The history was tokenized anew: at token {at}, the prompt of turn {turn} has {prompt[at : at + 4]} where the "
        f"policy had seen or written {history[at : at + 4]}. Use a chat template that leaves earlier turns as they "
        "were, reasoning included, and a policy server that keeps their token ids."
    )
