"""Starting the shards and the actor, from the arguments that NeMo RL passes."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import ray

from shardgym import ShardConfigError, ShardSetupError, build_sharded_gym_actors
from shardgym.cluster.ray.private import refuse_client
from shardgym.config.fields import Section
from shardgym.errors import ConfigProblem, ShardGymError
from shardgym.integrations.masking import FailureStreak, MaskingRule
from shardgym.integrations.nemo_rl import experts, media, recipe
from shardgym.integrations.nemo_rl.actor import end_with, new_actor
from shardgym.integrations.nemo_rl.conversion import THINKING_TAGS, TOOL_CALL_PATTERNS, Converter
from shardgym.integrations.nemo_rl.samples import Samples


def spinup_nemo_gym_actor(
    env_configs: Mapping[str, Any],
    base_urls: Iterable[str | None],
    model_name: str,
    *,
    tokenizer: Any,
    enable_router_replay: bool = False,
    routed_experts_dtype: str = "int16",
    use_fastokens: bool = False,
    on_failure: Mapping[str, float] | None = None,
    give_up_after: float | None = None,
    retries: int = 0,
    timeout: float | None = None,
    deadline: float | None = None,
) -> Any:
    """Start the shards of `env_configs["nemo_gym"]`, and return a Ray actor that stands in for NeMo RL's.

    A failed row is masked, unless `on_failure` has a reward for its kind, and `give_up_after` is the seconds
    of nothing but failures that end the run. `retries`, `timeout` and `deadline` are as for
    `ShardSet.run_rollouts`. `use_fastokens` has no effect, as nothing is encoded here.
    Raises `ShardConfigError` before anything starts, or `ShardSetupError` after all has been torn down.
    """
    block, rule, streak = recipe.block_of(env_configs), MaskingRule(on_failure), FailureStreak(give_up_after)
    problems: list[ConfigProblem] = []
    given = {"retries": retries, "timeout": timeout, "deadline": deadline}
    arguments = Section({**given, "routed_experts_dtype": routed_experts_dtype}, "", problems)
    options = {key: arguments.number(key, None) for key in ("timeout", "deadline")}
    options["retries"] = arguments.integer("retries", 0, least=0)
    dtype = (
        arguments.choice("routed_experts_dtype", experts.DTYPES, "int16") if enable_router_replay else None
    )
    convert = _converter(Section(block, "env.nemo_gym", problems), tokenizer, dtype)
    if problems:
        raise ShardConfigError(problems)
    plan = recipe.plan_of(block)
    if not ray.is_initialized():
        raise ShardSetupError("No Ray is connected. Call NeMo RL's init_ray() first.")
    try:
        refuse_client()
    except ShardGymError as error:
        raise ShardSetupError(str(error)) from None
    plan = recipe.with_gym_venv(plan)
    samples = Samples(convert, rule, env_configs.get("should_mask_flagged_samples") is not False)
    with contextlib.ExitStack() as undo:
        actor = new_actor()
        undo.callback(ray.kill, actor)
        loaded = actor.load.remote()
        gym = build_sharded_gym_actors(plan, base_urls=base_urls, model_name=model_name, postprocess=convert)
        if gym.dry_run:  # Left without shards, the actor says why it takes no rows.
            undo.pop_all()
            return actor
        undo.callback(gym.shutdown)
        try:
            ray.get([loaded, actor.attach.remote(gym, samples, streak, options)], timeout=plan.spinup_timeout)
        except ray.exceptions.RayError as error:
            raise ShardSetupError(f"The actor that the trainer calls did not start: {error}") from None
        end_with(actor, gym)
        undo.pop_all()
    return actor


def _converter(block: Section, tokenizer: Any, experts_dtype: str | None) -> Converter:
    if block.values.get("tokenizer_config"):
        block.note("tokenizer_config", f"is set, by policy.is_vlm, for images or video. {media.REMEDY}")
    if hasattr(tokenizer, "image_processor"):
        message = f"{type(tokenizer).__name__} is a multimodal processor. {media.REMEDY}"
        block.problems.append(ConfigProblem("tokenizer", message))
    elif not callable(getattr(tokenizer, "batch_decode", None)):
        message = f"must be the policy's tokenizer, with batch_decode, not {type(tokenizer).__name__}."
        block.problems.append(ConfigProblem("tokenizer", message))
    patterns = block.texts("invalid_tool_call_patterns") or TOOL_CALL_PATTERNS
    return Converter(tokenizer, patterns, block.texts("thinking_tags") or THINKING_TAGS, experts_dtype)
