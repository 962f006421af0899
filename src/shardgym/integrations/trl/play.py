"""One rollout on an episode, from its reset to its score."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any

from shardgym import Episode, ShardSet
from shardgym.errors import ShardConfigError
from shardgym.integrations.masking import MaskingRule, Score
from shardgym.integrations.trl.batch import FailureLog
from shardgym.integrations.trl.prompts import params_of
from shardgym.integrations.trl.tools import Tool
from shardgym.outcome import NOT_SUPPORTED, Failure, Outcome

_OVER = "The episode is over. Call no more tools."


@dataclass
class Terms:
    """What a factory's environments share. `stepped` has the routes on which a step has passed."""

    gym: ShardSet
    rule: MaskingRule
    timeout: float | None
    route: str | None
    lists_tools: bool
    stepped: set[str | None] = field(default_factory=set)
    failure_log: FailureLog = field(default_factory=FailureLog)
    has_warned: bool = False


class Play:
    def __init__(self, terms: Terms, row: Any) -> None:
        self._terms = terms
        self._row = row
        self.episode: Episode = terms.gym.episode(row, timeout=terms.timeout, route=terms.route)
        self._turn = asyncio.Lock()  # TRL starts all the calls of one message at once.
        self._failure: Failure | None = None
        self._rewards: list[Any] = []
        self._is_over = False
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
        observation, _ = outcome.value
        parts = [] if observation is None else [_as_text(observation)]
        if self._terms.lists_tools and (listed := (params_of(self._row) or {}).get("tools")):
            parts.append(f"\n\nThe tools for `call`: {_as_text(listed)}")
        return "".join(parts) or None

    async def use(self, tool: Tool, arguments: dict[str, Any]) -> str:
        """What the model is told. Raises for a call that it got wrong, and TRL tells it that."""
        tool.signature.bind(**arguments)
        async with self._turn:
            if self._failure is not None or self._is_over:
                raise RuntimeError(_OVER)
            outcome = await self._send(tool, arguments)
            if (failure := outcome.failure) is not None:
                if _is_the_models_mistake(failure):
                    raise ValueError(failure.message)
                self._failure = failure
                raise RuntimeError(_OVER)
            told = self._stepped(outcome) if tool.way == "step" else _as_text(outcome.value)
            call = {"type": "function", "function": {"name": tool.name, "arguments": arguments}}
            self.calls += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": told}]
            return told

    async def _send(self, tool: Tool, arguments: dict[str, Any]) -> Outcome:
        if tool.way == "step":
            return await self.episode.astep(next(iter(arguments.values()), None))
        if tool.way == "call":
            return await self.episode.acall(tool.name, **arguments)
        name, inner = arguments["name"], arguments.get("arguments") or {}
        # An env's other methods may give its answer away, so the model may call only what its row lists.
        listed = [each.get("name") for each in (params_of(self._row) or {}).get("tools") or ()]
        if name not in listed:
            raise ValueError(
                f"There is no tool {name!r}. This task lists: {', '.join(map(str, listed)) or 'none'}."
            )
        return await self.episode.acall(name, **inner)

    def _stepped(self, outcome: Outcome) -> str:
        observation, reward, terminated, truncated, _ = outcome.value
        self._terms.stepped.add(outcome.route)
        self._rewards.append(reward)
        self._is_over = bool(terminated or truncated)
        return _as_text(observation) + f"\n\n{_OVER}" * self._is_over

    async def finish(self, completion: Any) -> None:
        """TRL has no hook for closing, so the episode ends here."""
        try:
            self.score = await self._scored(completion)
        finally:
            await self.episode.aclose()

    async def _scored(self, completion: Any) -> Score:
        rule = self._terms.rule
        if self._failure is not None:
            return rule.of_failure(self._failure)
        outcome = await self.episode.averify(
            _unwrapped(completion) if self._terms.lists_tools else completion
        )
        has_no_verifier = outcome.failure is not None and outcome.failure.type_name == NOT_SUPPORTED
        # To take no step earns 0, but only where steps are known to be what earns.
        if not has_no_verifier or outcome.route not in self._terms.stepped:
            return rule.score(outcome)
        scores = list(map(rule.of_result, self._rewards))
        return next((s for s in scores if s.failure), Score(sum(score.reward or 0.0 for score in scores)))


def _is_the_models_mistake(failure: Failure) -> bool:
    """A tool that refuses a call has answered it. Any other failure is the environment's, and masks the sample."""
    refused = failure.http_status in (400, 404, 422) or failure.type_name in ("UnknownTool", "ToolError")
    return failure.kind == "error" and (refused or failure.type_name == NOT_SUPPORTED)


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


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
