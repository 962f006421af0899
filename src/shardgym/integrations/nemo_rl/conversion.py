"""From a NeMo Gym result to NeMo RL's message log. This runs in the replicas, so it has arrays and no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardgym.integrations.nemo_rl import media
from shardgym.integrations.nemo_rl.experts import experts_of
from shardgym.integrations.tokens import TokenError, Turn, turns_of
from shardgym.outcome import Failure, is_reward
from shardgym.row_values import given

Message = dict[str, Any]

TOOL_CALL_PATTERNS = ("<tool_call>", "</tool_call>", "<function_call>", "</function_call>")
THINKING_TAGS = ("<think>", "</think>")
_TOKEN_KEYS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs", "routed_experts")
# The shards give these to a row that lacks them. The trainer would make a histogram of each, and fail on ours.
_NUMBERS = ("_ng_task_index", "_ng_rollout_index")


@dataclass(frozen=True)
class Rollout:
    """`result` is Gym's, with text in place of tokens. With a `failure`, it cannot be trained on."""

    result: dict[str, Any]
    messages: list[Message] = field(default_factory=list)
    failure: Failure | None = None


def user_message(token_ids: Any) -> Message:
    """All that the policy did not write is the user's, tools' answers too."""
    return {"role": "user", "content": "", "token_ids": np.array(token_ids, np.int64)}


def assistant_message(token_ids: Sequence[int] = (), logprobs: Sequence[float] = ()) -> Message:
    return {
        "role": "assistant",
        "content": "",
        "token_ids": np.array(token_ids, np.int64),
        "generation_logprobs": np.array(logprobs, np.float32),
        "is_invalid_tool_call": False,
        "has_malformed_thinking": False,
    }


@dataclass(frozen=True)
class Converter:
    """The shards' `postprocess`. `experts_dtype` is set for router replay."""

    tokenizer: Any
    tool_call_patterns: Sequence[str] = TOOL_CALL_PATTERNS
    thinking_tags: Sequence[str] = THINKING_TAGS
    experts_dtype: str | None = None

    def __call__(self, row: Any, result: Any) -> Rollout:
        kept = dict(result) if isinstance(result, Mapping) else {}
        for key in _NUMBERS:
            if given(row, key) is None:
                kept.pop(key, None)
        response = kept.get("response")
        output = response.get("output") if isinstance(response, Mapping) else None
        items = []
        if isinstance(response, Mapping) and isinstance(output, list | tuple):
            items = [dict(item) for item in output if isinstance(item, Mapping)]
            kept["response"] = {**response, "output": items}
        try:
            return Rollout(kept, self._messages(kept), _unusable_components(kept))
        except TokenError as error:
            return Rollout(kept, failure=Failure("error", str(error), type(error).__name__))
        finally:
            for item in items:
                for key in _TOKEN_KEYS:
                    item.pop(key, None)

    def _messages(self, result: dict[str, Any]) -> list[Message]:
        turns = turns_of(result)
        seen = (result["response"].get(key) for key in ("output", "agent_input", "seed_obs"))
        if medium := next(filter(None, map(media.medium_in, seen)), None):
            raise TokenError(f"The environment gave the policy a part of the type {medium!r}. {media.REMEDY}")
        self._add_texts([turn.item for turn in turns])
        messages = []
        for turn in turns:
            answer = assistant_message(turn.generation_ids, turn.logprobs) | self._flags(turn)
            messages += [user_message(turn.context_ids), answer]
        if self.experts_dtype is not None:
            for message, experts in zip(messages, experts_of(turns, self.experts_dtype), strict=True):
                message["routed_experts"] = experts
        return messages

    def _add_texts(self, items: list[Any]) -> None:
        for part in ("prompt", "generation"):
            texts = self.tokenizer.batch_decode([item[f"{part}_token_ids"] for item in items])
            for item, text in zip(items, texts, strict=True):
                item[f"{part}_str"] = text

    def _flags(self, turn: Turn) -> dict[str, bool]:
        """A call that is left in the text was never made. Reasoning may have each tag once, and an answer none."""
        text, allowed_tags = _first_text(turn.item.get("content")), 0
        if text is None and turn.item.get("type") == "reasoning":
            text, allowed_tags = _first_text(turn.item.get("summary")), 1
        text = text or ""
        return {
            "is_invalid_tool_call": any(pattern in text for pattern in self.tool_call_patterns),
            "has_malformed_thinking": any(text.count(tag) > allowed_tags for tag in self.thinking_tags),
        }


def _first_text(parts: Any) -> str | None:
    first = parts[0] if isinstance(parts, list) and parts else None
    text = first.get("text") if isinstance(first, Mapping) else None
    return text if isinstance(text, str) else None


def _unusable_components(result: Mapping[str, Any]) -> Failure | None:
    components = result.get("reward_components") or {}
    if isinstance(components, Mapping) and all(map(is_reward, components.values())):
        return None
    return Failure(
        "masked", f"The reward_components are {components!r:.200}, which no loss can use.", "InvalidReward"
    )
