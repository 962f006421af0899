"""Episodes whose turns TRL runs, as its environments."""

import functools
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from shardgym import ShardSet
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.integrations.masking import MaskingRule
from shardgym.integrations.trl.background import running
from shardgym.integrations.trl.batch import Batch, FailureLog, Played
from shardgym.integrations.trl.play import Play, Terms
from shardgym.integrations.trl.samples import row_of
from shardgym.integrations.trl.tools import Tool, offered_tools

logger = logging.getLogger(__name__)


def environment_factory(
    gym: ShardSet,
    tools: Any = None,
    *,
    on_failure: Mapping[str, float] | None = None,
    give_up_after: float | None = None,
    timeout: float | None = None,
    route: str | None = None,
) -> type["Environment"]:
    """The `environment_factory` for a `GRPOTrainer`: each rollout is an episode of its row.

    `tools` is the env's class, or a list of functions, JSON schemas or NeMo Gym rows. Only their descriptions are
    read. Without it the model gets `step(action)` and `call(name, arguments)`. `timeout` is for each call.
    Raises `ShardConfigError`.
    """
    if not isinstance(gym, ShardSet):
        raise ShardConfigError(f"environment_factory takes a ShardSet, not {shown(gym)}.")
    gym.verify([], [], timeout=timeout, route=route)  # Refuses a bad option now, and not at the first step.
    terms = Terms(
        gym,
        MaskingRule(on_failure),
        FailureLog(give_up_after),
        timeout,
        route,
        lists_tools=tools is None,
        warn_once=functools.cache(logger.warning),
    )
    # TRL logs the reward under the class's name.
    return type(
        "episode", (Environment,), {"_terms": terms} | {t.name: _method(t) for t in offered_tools(tools)}
    )


class Environment:
    """TRL takes every public method but these two for a tool, and uses each instance for many rollouts."""

    _terms: ClassVar[Terms]
    _play: Play | None = None

    def reset(self, /, **sample: Any) -> str | None:
        if isinstance(sample.get("prompt"), str):
            raise ShardConfigError(
                "TRL plays episodes only from chat messages, and this prompt is text. "
                'Write it as [{"role": "user", "content": ...}].'
            )
        if self._play is not None:
            self._play.episode.close()
        self._play = Play(self._terms, row_of(sample))
        return self._play.reset()

    def get_reward(self) -> float | None:
        play = _play_of(self)
        if play.score is None:
            batch = _batch_being_scored(self)
            batch.require_no_functions_but(0)  # Any of ours would have scored the episode already.
            self._terms.failure_log.note(
                batch, [played.score if played else None for played in finish(batch)]
            )
        return None if play.is_withheld or play.score is None else play.score.reward


def finish(batch: Batch) -> list[Played | None]:
    """Score and close the batch's episodes, all at once. None for a sample that had none."""
    ours = {i: _play_of(each) for i, each in enumerate(batch.environments) if isinstance(each, Environment)}
    with running(play.finish(batch.completions[i]) for i, play in ours.items() if play.score is None) as done:
        done.result()
    played = {
        i: Played(batch.environments[i]._terms.gym, play.score) for i, play in ours.items() if play.score
    }
    return [played.get(index) for index in range(batch.size)]


def withhold_reward(environment: Environment) -> None:
    """Its `get_reward` gives None: the sample is masked, or a reward function gives that reward."""
    _play_of(environment).is_withheld = True


def _play_of(environment: Environment) -> Play:
    if environment._play is None:
        raise ShardConfigError("This environment has no episode yet. Call reset(**sample) first.")
    return environment._play


def _batch_being_scored(environment: Environment) -> Batch:
    """TRL calls `get_reward` with nothing, from a reward function of its own that has the batch.

    Without the completion, a verifier that reads the final answer would give 0. So it is read from that caller.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "get_reward":
            match frame.f_locals:
                case {"environments": [*environments], "kwargs": {"completions": _} as given} if (
                    environment in environments
                ):
                    return Batch({**given, "environments": environments})
    environment._terms.warn_once(
        "get_reward cannot see the completion, so verifiers get only its tool calls, and no final answer. "
        "Pass reward_funcs=reward_funcs(gym) to the trainer."
    )
    return Batch({"environments": [environment], "completions": [_play_of(environment).calls or ""]})


def _method(tool: Tool) -> Callable[..., Any]:
    async def method(self: Environment, /, **arguments: Any) -> str:
        return await _play_of(self).use(tool, arguments)

    parameters = tool.signature.parameters.values()
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__name__, method.__doc__ = tool.name, tool.doc
    method.__annotations__ = {each.name: each.annotation for each in parameters}
    method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    return method
