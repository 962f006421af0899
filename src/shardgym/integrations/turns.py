"""What holds for an episode, whichever trainer plays its turns."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.outcome import NOT_SUPPORTED, Failure, Outcome, is_reward

_REFUSALS = (400, 404, 422)


def as_text(value: Any) -> str:
    """An observation or a tool's result, for the policy to read."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)
    except (TypeError, ValueError):  # Keys that are tuples, or a cycle.
        return str(value)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def tool_message(call_id: str | None, name: str | None, result: Any) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "name": name, "content": as_text(result)}


def wrong_call(name: object, arguments: object, tools: Sequence[Mapping[str, Any]]) -> str | None:
    """What the policy is told of a call that must not run. A Python env would give any attribute, the answer too."""
    names = [tool["function"]["name"] for tool in tools]
    if name not in names:
        return f"There is no tool {name!r:.100}. The tools: {', '.join(names) or 'none'}."
    return None if isinstance(arguments, Mapping) else "The arguments must be a JSON object."


def is_the_policys_mistake(
    failure: Failure, name: str, arguments: Mapping[str, Any], tools: Sequence[Mapping[str, Any]]
) -> bool:
    """A tool that refuses a call has answered it, and the episode goes on. Any other failure is the sample's."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    schema, given = schemas.get(name, {}), arguments.keys()
    fits = set(schema.get("required") or ()) <= given <= schema.get("properties", arguments).keys()
    refused = failure.http_status in _REFUSALS or failure.type_name in ("UnknownTool", "ToolError")
    return failure.kind == "error" and (refused or (failure.type_name == "TypeError" and not fits))


def is_unsupported(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.type_name == NOT_SUPPORTED


def episode_reward(verified: Outcome, step_rewards: Sequence[Any]) -> Outcome:
    """The verifier's outcome, or the sum of the steps' rewards if there is no verifier."""
    if not is_unsupported(verified):
        return verified
    for reward in step_rewards:
        if not is_reward(reward):
            return Outcome(0, reward)  # The masking rule says what is wrong with it.
    return Outcome(0, math.fsum(step_rewards))
