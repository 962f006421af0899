"""Rollouts whose turns NeMo Gym's agents run."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym import ShardSet
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.integrations.masking import MaskingRule, Score
from shardgym.integrations.prompts import Message, params_of
from shardgym.integrations.tokens import TokenError, Tokens, tokens_of
from shardgym.integrations.trl.batch import PLAYED, Played
from shardgym.integrations.trl.rewards import reward_funcs
from shardgym.integrations.trl.samples import row_in
from shardgym.outcome import Failure, Outcome

logger = logging.getLogger(__name__)


def rollouts(
    gym: ShardSet,
    *scorers: Any,
    on_failure: Mapping[str, float] | None = None,
    give_up_after: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`rollout_func` and `reward_funcs` for a `GRPOTrainer`, whose data set must come from `dataset`.

    Further `scorers` are as for `reward_funcs`. `options` are `timeout`, `route`, `retries`, `priority` and
    `deadline`, as for `ShardSet.run_rollouts`. Raises `ShardConfigError`.
    """
    if not isinstance(gym, ShardSet):
        raise ShardConfigError(f"rollouts takes a ShardSet, not {shown(gym)}.")
    rule = MaskingRule(on_failure)
    gym.verify([], [], **options)  # Refuses a bad option now, and not at the first step.
    warn_once = functools.cache(logger.warning)

    def rollout_func(prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        rows = [_with_sampling(row_in(prompt), trainer) for prompt in prompts]
        if not trainer.use_vllm:
            warn_once(
                "TRL sends the policy's server no new weights. Set use_vllm=True and vllm_mode='server'."
            )
        repeats = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        # With several processes, each may have only a part of a prompt's group.
        terms = {"group_size": repeats if len(rows) % repeats == 0 else 1, **options}
        outcomes = sorted(gym.run_rollouts(rows, **terms), key=lambda outcome: outcome.index)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        # TRL needs a token of each, and this one's mask keeps it from the loss.
        blank = Tokens([tokenizer.pad_token_id], [tokenizer.pad_token_id], [0.0], [0])
        samples = [_sample(outcome, rule, blank) for outcome in outcomes]
        return {
            "prompt_ids": [tokens.prompt_ids for tokens, _ in samples],
            "completion_ids": [tokens.completion_ids for tokens, _ in samples],
            "logprobs": [tokens.logprobs for tokens, _ in samples],
            "env_mask": [tokens.mask for tokens, _ in samples],
            PLAYED: [
                Played(gym, score, _turns(tokens, tokenizer) if scorers else None)
                for tokens, score in samples
            ],
        }

    return {
        "rollout_func": rollout_func,
        "reward_funcs": reward_funcs(gym, *scorers, on_failure=on_failure, give_up_after=give_up_after),
    }


def _with_sampling(row: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """The loss takes the tokens to have been drawn with the trainer's settings."""
    if (params := params_of(row)) is not None:
        params.update(temperature=trainer.temperature, top_p=trainer.top_p)
        if limits := [
            limit for limit in (params.get("max_output_tokens"), trainer.max_completion_length) if limit
        ]:
            params["max_output_tokens"] = min(limits)
    return row


def _turns(tokens: Tokens, tokenizer: Any) -> list[Message] | None:
    """For further scorers to read. None for a single turn, which TRL decodes as it should."""
    if len(set(tokens.mask)) == 1:
        return None
    runs = itertools.groupby(zip(tokens.mask, tokens.completion_ids, strict=True), lambda pair: pair[0])
    return [
        {
            "role": "assistant" if is_written else "tool",
            "content": tokenizer.decode([token for _, token in run], skip_special_tokens=True),
        }
        for is_written, run in runs
    ]


def _sample(outcome: Outcome, rule: MaskingRule, blank: Tokens) -> tuple[Tokens, Score]:
    failure = outcome.failure
    try:
        tokens = tokens_of(outcome.value if failure is None else failure.result)
    except TokenError as error:
        return blank, rule.of_failure(failure or Failure.from_exception(error))
    score = rule.score(outcome)
    return blank if score.reward is None else tokens, score
