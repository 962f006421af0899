"""What the trainer gets for each row, and above all for one that failed.

NeMo RL counts masked samples in its baseline, and takes for a group the samples whose prompts have the same
tokens. The peers' mean alone would not do: it shrinks their deviation, by which advantages are divided, and the
trainer's penalties change it afterwards. So a masked row also gets a prompt that no other has. Its answer has no
token, as some of the trainer's loops never read `mask_sample`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardgym import Failure, Outcome
from shardgym.integrations.masking import MaskingRule, Score, with_peers_mean
from shardgym.integrations.nemo_rl import experts
from shardgym.integrations.nemo_rl.conversion import (
    Converter,
    Message,
    Rollout,
    assistant_message,
    user_message,
)

# Ids that any vocabulary has, and fewer than any chat prompt: the single controller cuts a group's prompts at the
# length of the first.
_LONE_PROMPT_IDS, _LONE_PROMPT_LENGTH = 32, 4


@dataclass(frozen=True)
class Sample:
    row: Mapping[str, Any]
    rollout: Rollout
    score: Score

    @property
    def is_good(self) -> bool:
        return self.score.failure is None


class Samples:
    """Without `masks_flagged`, a result that has only the environment's `instance_config.mask_sample` is good."""

    def __init__(self, convert: Converter, rule: MaskingRule, masks_flagged: bool) -> None:
        self._convert = convert
        self._rule = rule
        self._masks_flagged = masks_flagged
        self._lone_prompts = itertools.count()
        self._experts_shape: tuple[int, ...] | None = None

    def read(self, row: Mapping[str, Any], outcome: Outcome) -> Sample:
        failure = outcome.failure
        given = outcome.value if failure is None else failure.result
        rollout = given if isinstance(given, Rollout) else self._convert(row, given)
        if rollout.messages and "routed_experts" in rollout.messages[0]:
            self._experts_shape = rollout.messages[0]["routed_experts"].shape[1:]
        if failure is None or (not self._masks_flagged and _is_only_flagged(failure, rollout)):
            failure = rollout.failure
        score = self._rule.of_result(rollout.result) if failure is None else self._rule.of_failure(failure)
        return Sample(row, rollout, score)

    def good(self, sample: Sample) -> dict[str, Any]:
        return _result(sample.rollout.messages, {**sample.rollout.result, "reward": sample.score.reward})

    def failed(self, group: Mapping[int, Sample]) -> dict[int, dict[str, Any]]:
        """The results of those of a whole group's samples that are not good."""
        samples = list(group.values())
        rewards = _filled([sample.score.reward for sample in samples])
        components = _components(samples)
        prompts = (sample.rollout.messages[0]["token_ids"] for sample in samples if sample.rollout.messages)
        prompt = next(prompts, None)
        results = {}
        for (index, sample), reward, parts in zip(group.items(), rewards, components, strict=True):
            if (failure := sample.score.failure) is None:
                continue
            if sample.score.reward is None:
                messages = self._without_answer(None)
            else:
                messages = sample.rollout.messages or self._without_answer(prompt)
            results[index] = _result(messages, _full_result(sample, failure, reward, parts))
        return results

    def _without_answer(self, prompt: Any) -> list[Message]:
        if prompt is None:
            number = next(self._lone_prompts)
            prompt = [
                number // _LONE_PROMPT_IDS**place % _LONE_PROMPT_IDS for place in range(_LONE_PROMPT_LENGTH)
            ]
        messages = [user_message(prompt), assistant_message()]
        if self._experts_shape is not None:
            for message in messages:
                shape = (len(message["token_ids"]), *self._experts_shape)
                message["routed_experts"] = np.full(shape, experts.UNKNOWN, self._convert.experts_dtype)
        return messages


def _filled(rewards: Sequence[float | None]) -> list[float]:
    """The mean of equal rewards may be off in its last bit, and the trainer's histogram fails on so small a range."""
    known = [reward for reward in rewards if reward is not None] or [0.0]
    return [min(max(reward, min(known)), max(known)) for reward in with_peers_mean(rewards)]


def _is_only_flagged(failure: Failure, rollout: Rollout) -> bool:
    """A failed judge or verifier has a name, or a status."""
    is_flagged = _instance_config(rollout.result).get("mask_sample")
    return bool(is_flagged and failure.kind == "masked" and not failure.type_name and not failure.http_status)


def _instance_config(result: Mapping[str, Any]) -> Mapping[str, Any]:
    config = result.get("instance_config")
    return config if isinstance(config, Mapping) else {}


def _components(group: Sequence[Sample]) -> list[dict[str, float]]:
    """For each sample. A reward from `on_failure` is shared out evenly, as the trainer checks their sum."""
    given = [
        (sample.rollout.result.get("reward_components") or {}) if sample.is_good else {} for sample in group
    ]
    names = dict.fromkeys(name for parts in given for name in parts)

    def part(sample: Sample, parts: Mapping[str, Any], name: str) -> float | None:
        if sample.is_good:
            return float(parts.get(name, 0.0))
        return None if sample.score.reward is None else sample.score.reward / len(names)

    columns = {
        name: with_peers_mean([part(sample, parts, name) for sample, parts in zip(group, given, strict=True)])
        for name in names
    }
    return [{name: column[place] for name, column in columns.items()} for place in range(len(group))]


def _full_result(sample: Sample, failure: Failure, reward: float, parts: dict[str, float]) -> dict[str, Any]:
    is_masked = sample.score.reward is None
    # The trainer makes a histogram of each number, and fails on one that is not finite.
    kept = {
        key: value
        for key, value in sample.rollout.result.items()
        if key != "reward_components" and (not isinstance(value, float) or math.isfinite(value))
    }
    response = kept.get("response")
    has_output = isinstance(response, Mapping) and isinstance(response.get("output"), list)
    adds_up = bool(parts) and math.isclose(math.fsum(parts.values()), reward, rel_tol=1e-5, abs_tol=1e-6)
    return {
        "responses_create_params": sample.row.get("responses_create_params"),
        **kept,
        "response": response if has_output else {"output": []},
        "reward": reward,
        **({"reward_components": parts} if adds_up else {}),
        "mask_sample": is_masked,
        "instance_config": {**_instance_config(kept), "mask_sample": is_masked},
        "shardgym_failure": {"kind": failure.kind, "message": str(failure)},
    }


def _result(messages: list[Message], full_result: dict[str, Any]) -> dict[str, Any]:
    return {"message_log": messages, "input_message_log": messages[:1], "full_result": full_result}
