"""One rollout on an episode, from its reset to its score."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from shardgym import Episode, ShardSet
from shardgym.errors import ShardConfigError
from shardgym.integrations.masking import MaskingRule, Score
from shardgym.integrations.prompts import tools_of
from shardgym.integrations.trl.batch import FailureLog
from shardgym.integrations.trl.tools import Tool
from shardgym.integrations.turns import (
    as_text,
    episode_reward,
    is_the_policys_mistake,
    is_unsupported,
    tool_message,
    wrong_call,
)
from shardgym.outcome import Failure, Outcome

_OVER = "The episode is over. Call no more tools."
_NO_STEP = "The model has taken no step yet: check its chat template, and max_completion_length."


@dataclass
class Terms:
    """What a factory's environments share. `stepped` has the routes on which a step has passed."""

    gym: ShardSet
    rule: MaskingRule
    failure_log: FailureLog
    timeout: float | None
    route: str | None
    lists_tools: bool
    warn_once: Callable[[str], None]
    stepped: set[str | None] = field(default_factory=set)


class Play:
    def __init__(self, terms: Terms, row: Any) -> None:
        self._terms = terms
        self._tools = tools_of(row) if terms.lists_tools else []
        self.episode: Episode = terms.gym.episode(row, timeout=terms.timeout, route=terms.route)
        self._turn = asyncio.Lock()  # TRL starts all the calls of one message at once.
        self._failure: Failure | None = None
        self._rewards: list[Any] = []
        self._has_begun = self._is_over = False
        self.calls: list[dict[str, Any]] = []
        self.score: Score | None = None
        self.is_withheld = False

    def reset(self) -> str | None:
        outcome = self.episode.reset()
        self._failure = failure = outcome.failure
        if failure is not None:
            if failure.kind == "timeout" and self.episode.replica is None:
                # No episode of this batch ends before all have begun, so each further one would wait as long.
                raise ShardConfigError(
                    f"TRL keeps an episode open for each sample of a batch. {failure.message}"
                )
            return None
        self._has_begun = True
        observation, _ = outcome.value
        parts = [] if observation is None else [as_text(observation)]
        if self._tools:
            parts.append(f"\n\nThe tools for `call`: {as_text([tool['function'] for tool in self._tools])}")
        return "".join(parts) or None

    async def use(self, tool: Tool, arguments: dict[str, Any]) -> str:
        """What the model is told. Raises for a call that it got wrong, and TRL tells it that."""
        tool.signature.bind(**arguments)
        name, given = tool.name, arguments
        if tool.way == "named":
            name, given = arguments["name"], arguments.get("arguments") or {}
            if (mistake := wrong_call(name, given, self._tools)) is not None:
                raise ValueError(mistake)
        async with self._turn:
            if self._failure is not None or self._is_over:
                raise RuntimeError(_OVER)
            if tool.way == "step":
                outcome = await self.episode.astep(next(iter(given.values()), None))
            else:
                outcome = await self.episode.acall(name, **given)
            if (failure := outcome.failure) is not None:
                if is_unsupported(outcome) or is_the_policys_mistake(failure, name, given, self._tools):
                    raise ValueError(failure.message)
                self._failure = failure
                raise RuntimeError(_OVER)
            told = self._stepped(outcome) if tool.way == "step" else as_text(outcome.value)
            call = {"type": "function", "function": {"name": name, "arguments": given}}
            self.calls += [{"role": "assistant", "tool_calls": [call]}, tool_message(None, name, told)]
            return told

    def _stepped(self, outcome: Outcome) -> str:
        observation, reward, terminated, truncated, _ = outcome.value
        self._terms.stepped.add(outcome.route)
        self._rewards.append(reward)
        self._is_over = bool(terminated or truncated)
        return as_text(observation) + f"\n\n{_OVER}" * self._is_over

    async def finish(self, completion: Any) -> None:
        """TRL has no hook for closing, so the episode ends here."""
        try:
            self.score = await self._scored(completion)
        finally:
            await self.episode.aclose()

    async def _scored(self, completion: Any) -> Score:
        rule = self._terms.rule
        if self._failure is not None:
            return rule.of_failure(self._failure, has_answered=self._has_begun)
        outcome = await self.episode.averify(
            _unwrapped(completion) if self._terms.lists_tools else completion
        )
        # To take no step earns 0, but only where steps are known to be what earns.
        takes_steps = outcome.route in self._terms.stepped
        if outcome.failure is not None and is_unsupported(outcome) and not takes_steps:
            return rule.of_failure(replace(outcome.failure, message=f"{outcome.failure.message} {_NO_STEP}"))
        return rule.score(episode_reward(outcome, self._rewards))


def _unwrapped(completion: Any) -> Any:
    """With each use of `call` as a call of the tool that it names, which is what a verifier looks for."""
    if not isinstance(completion, list):
        return completion

    def own(call: Any) -> Any:
        match call:
            case {"function": {"name": "call", "arguments": {"name": str(name)} as given}}:
                return {**call, "function": {"name": name, "arguments": given.get("arguments") or {}}}
        return call

    return [
        {**message, "tool_calls": list(map(own, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
        for message in completion
    ]
