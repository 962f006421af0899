"""The turns of one episode, as chat messages. The tokens are the policy's business."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from shardgym import Episode
from shardgym.integrations.prompts import Message
from shardgym.integrations.turns import (
    as_text,
    episode_reward,
    is_the_policys_mistake,
    is_unsupported,
    tool_message,
    wrong_call,
)
from shardgym.outcome import Failure, Outcome

PLAYS = ("auto", "steps", "tools")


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
    """An outcome of the reward: the verifier's result, or with none the sum of the steps' rewards."""
    if not (reset := await episode.areset()).ok:
        return reset
    await policy.begin(_messages_of(reset.value[0]))
    conversation: list[Message] = []
    rewards: list[Any] = []
    while True:
        if isinstance(said := await policy.speak(), Failure):
            return Outcome(0, failure=said)
        if how != "tools":
            step = await episode.astep(said if said.get("tool_calls") else said["content"])
            how = "tools" if how == "auto" and is_unsupported(step) else "steps"
        if how == "steps":
            if not step.ok:
                return step
            observation, reward, terminated, truncated, info = step.value
            rewards.append(reward)
            conversation.append(said)
            if terminated or truncated or not await policy.hear(heard := _answer_to(said, observation, info)):
                return episode_reward(await episode.averify(conversation), rewards)
            conversation += heard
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
    answers = []
    for call in said.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if (mistake := wrong_call(name, arguments, tools)) is not None:
            result = {"error": mistake}
        elif (outcome := await episode.acall(name, **arguments)).failure is None:
            result = outcome.value
        elif is_the_policys_mistake(outcome.failure, name, arguments, tools):
            result = {"error": outcome.failure.message}
        else:
            return outcome.failure
        answers.append(tool_message(call["id"], name, result))
    return answers


def _answer_to(said: Message, observation: Any, info: Any) -> list[Message]:
    """A NeMo Gym server that steps gives the results of tools in `info`."""
    names = {call["id"]: call["function"]["name"] for call in said.get("tool_calls", ())}
    outputs = info.get("tool_outputs") or () if isinstance(info, Mapping) else ()
    answers = [tool_message(each["call_id"], names.get(each["call_id"]), each["output"]) for each in outputs]
    return answers + _messages_of(observation) or [{"role": "user", "content": ""}]


def _messages_of(observation: Any) -> list[Message]:
    listed = observation if isinstance(observation, list | tuple) else [observation]
    if all(isinstance(each, Mapping) and "role" in each for each in listed):
        return [dict(each) for each in listed]
    text = "" if observation is None else as_text(observation)
    return [{"role": "user", "content": text}] if text else []
