"""The turns of one episode, as chat messages. The tokens are the policy's business."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from shardgym import Episode
from shardgym.outcome import NOT_SUPPORTED, Failure, Outcome, reward_of

Message = dict[str, Any]
PLAYS = ("auto", "steps", "tools")
_REFUSED_ARGUMENTS = (400, 422)


class Policy(Protocol):
    async def begin(self, messages: list[Message]) -> None:
        """Take what follows the prompt, before the first turn."""

    async def speak(self) -> Message | Failure:
        """The next turn."""

    async def hear(self, messages: list[Message]) -> bool:
        """Take the environment's answer, unless there is no room for another turn."""


async def play(
    episode: Episode, policy: Policy, tools: Sequence[Mapping[str, Any]], how: str = "auto"
) -> Outcome:
    """An outcome of the reward: the sum of the steps' rewards, or with tools the verifier's result."""
    if not (reset := await episode.areset()).ok:
        return reset
    await policy.begin(_messages_of(reset.value[0]))
    conversation: list[Message] = []
    total = 0.0
    while True:
        if isinstance(said := await policy.speak(), Failure):
            return Outcome(0, failure=said)
        if how != "tools":
            step = await episode.astep(said if said.get("tool_calls") else said["content"])
            has_no_step = step.failure is not None and step.failure.type_name == NOT_SUPPORTED
            how = "tools" if how == "auto" and has_no_step else "steps"
        if how == "steps":
            if not step.ok:
                return step
            observation, reward, terminated, truncated, info = step.value
            if (number := reward_of(reward)) is None:
                return Outcome(0, reward)  # The masking rule says what is wrong with it.
            total += number
            if terminated or truncated or not await policy.hear(_answer_to(said, observation, info)):
                return Outcome(0, total)
        else:
            if isinstance(answers := await _call_tools(episode, said, tools), Failure):
                return Outcome(0, failure=answers)
            conversation += [said, *answers]
            if not answers or not await policy.hear(answers):
                return await episode.averify(conversation)


async def _call_tools(
    episode: Episode, said: Message, tools: Sequence[Mapping[str, Any]]
) -> list[Message] | Failure:
    """The policy is told of its own mistakes. Any other failure is the sample's."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    answers = []
    for call in said.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in schemas:  # A Python env would give any of its attributes, the answer too.
            result = {"error": f"There is no tool {name!r:.100}. The tools: {', '.join(schemas)}."}
        elif not isinstance(arguments, Mapping):
            result = {"error": "The arguments must be a JSON object."}
        elif (outcome := await episode.acall(name, **arguments)).failure is None:
            result = outcome.value
        elif _is_misuse(outcome.failure, arguments, schemas[name]):
            result = {"error": outcome.failure.message}
        else:
            return outcome.failure
        answers.append(_tool_message(call["id"], name, result))
    return answers


def _is_misuse(failure: Failure, arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> bool:
    names = arguments.keys()
    fits = names >= set(schema.get("required", ())) and names <= schema.get("properties", arguments).keys()
    return failure.kind == "error" and (failure.http_status in _REFUSED_ARGUMENTS or not fits)


def _answer_to(said: Message, observation: Any, info: Any) -> list[Message]:
    """A NeMo Gym server that steps gives the results of tools in `info`."""
    names = {call["id"]: call["function"]["name"] for call in said.get("tool_calls", ())}
    outputs = info.get("tool_outputs") or () if isinstance(info, Mapping) else ()
    answers = [_tool_message(each["call_id"], names.get(each["call_id"]), each["output"]) for each in outputs]
    return answers + _messages_of(observation) or [{"role": "user", "content": ""}]


def _tool_message(call_id: str, name: str | None, result: Any) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": name, "content": _as_text(result)}


def _messages_of(observation: Any) -> list[Message]:
    listed = observation if isinstance(observation, list | tuple) else [observation]
    if all(isinstance(each, Mapping) and "role" in each for each in listed):
        return [dict(each) for each in listed]
    text = "" if observation is None else _as_text(observation)
    return [{"role": "user", "content": text}] if text else []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_json)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
