"""verl's policy, and the exact tokens of its conversation. What it generated is never tokenized again."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser
from verl.tools.schemas import OpenAIFunctionToolSchema

from shardgym.errors import ShardConfigError
from shardgym.integrations.prompts import Message, text_of
from shardgym.outcome import Failure


class Transcript:
    """A `playing.Policy` for one sample. `loop` is the verl agent loop that plays it."""

    def __init__(self, loop: Any, sampling_params: Mapping[str, Any], generation_seconds: float) -> None:
        self.turns = 0
        self._loop = loop
        self._limits = loop.rollout_config
        self._sampling_params = dict(sampling_params)
        self._generation_seconds = generation_seconds
        self._request_id = uuid.uuid4().hex  # verl keeps its turns on one server, for the prefix cache.
        self._prompt: list[Message] = []
        self._messages: list[Message] = []
        self._tools: list[dict[str, Any]] | None = None
        self._parser: Any = None
        self._ids: list[int] = []
        self._mask: list[int] = []
        self._logprobs: list[float] | None = [] if sampling_params.get("logprobs") else None
        self._routed_experts: Any = None
        self._fields: dict[str, Any] = {}
        self._metrics = {"generate_sequences": 0.0, "num_preempted": -1}
        self._began = time.monotonic()

    def prepare(self, prompt: Any, tools: list[dict[str, Any]]) -> None:
        """Raises `ValueError` for a prompt that is more than text, and `ShardConfigError`."""
        self._prompt = [
            {key: value for key, value in message.items() if value is not None}  # Parquet fills these in.
            | {"content": text_of(message.get("content"))}
            for message in prompt
        ]
        if tools:
            self._tools = tools
            try:
                self._parser = ToolParser.get_tool_parser(
                    self._limits.multi_turn.format, self._loop.tokenizer
                )
            except ValueError as error:
                raise ShardConfigError(
                    f"{error}. Set actor_rollout_ref.rollout.multi_turn.format to one of verl's, such as hermes."
                ) from None
            if stops := self._parser.stop_token_ids:
                given = self._sampling_params.get("stop_token_ids") or ()
                self._sampling_params["stop_token_ids"] = sorted({*given, *stops})

    async def begin(self, messages: list[Message]) -> None:
        """Raises `ValueError` for a prompt that is too long. verl's own method would cut off its beginning."""
        repeats_the_prompt = messages[: len(self._prompt)] == self._prompt
        self._messages = messages if repeats_the_prompt else self._prompt + messages
        build = self._loop.continuous_token_builder.build_initial_tokens
        ids = await asyncio.to_thread(build, self._messages, tools=self._tools)
        if len(ids) > self._limits.prompt_length:
            raise ValueError(
                f"With its tools and first observation, the prompt has {len(ids)} tokens. "
                f"Raise data.max_prompt_length, which is {self._limits.prompt_length}."
            )
        self._ids = ids

    async def speak(self) -> Message | Failure:
        room = self._limits.response_length - len(self._mask)
        if isinstance(output := await self._generate(room), Failure):
            return output
        ids = list(output.token_ids[:room])
        logprobs = None if self._logprobs is None else list(output.log_probs or ())[:room]
        merged, self._mask, self._logprobs = await self._loop.ct_merge_assistant_token(
            self._ids, ids, self._mask, self._logprobs, assistant_logprobs=logprobs
        )
        self._ids = merged.token_ids
        self.turns += 1
        self._keep_statistics(output)
        self._messages.append(message := await self._message_of(ids))
        return message

    async def hear(self, messages: list[Message]) -> bool:
        limits = self._limits.multi_turn
        if self.turns == limits.max_assistant_turns or self.turns - 1 == (limits.max_user_turns or None):
            return False
        merged, mask, logprobs = await self._loop.ct_merge_context_msg(
            self._messages,
            self._messages + messages,
            self._ids,
            self._mask,
            self._logprobs,
            tools=self._tools,
        )
        if len(mask) >= self._limits.response_length:
            return False
        self._messages += messages
        self._ids, self._mask, self._logprobs = merged.token_ids, mask, logprobs
        return True

    def output(self, verdict: Mapping[str, Any], step: int) -> Any:
        ids, mask, logprobs = self._ids, self._mask, self._logprobs
        if not mask:  # The failure came before the first turn, and verl needs a token to put its reward on.
            filler = self._loop.tokenizer.eos_token_id
            ids, mask, logprobs = [*(ids or [filler]), filler], [0], None if logprobs is None else [0.0]
        seconds_elsewhere = time.monotonic() - self._began - self._metrics["generate_sequences"]
        defaults = {"min_global_steps": step, "max_global_steps": step, "turn_scores": [], "tool_rewards": []}
        return AgentLoopOutput(
            prompt_ids=ids[: -len(mask)],
            response_ids=ids[-len(mask) :],
            response_mask=mask,
            response_logprobs=logprobs,
            routed_experts=None if self._routed_experts is None else self._routed_experts[: len(ids)],
            reward_score=verdict["score"],
            num_turns=2 * self.turns,
            metrics={**self._metrics, "tool_calls": seconds_elsewhere},
            extra_fields={**defaults, **self._fields, "reward_extra_info": dict(verdict)},
        )

    async def _generate(self, room: int) -> Any:
        """A fault of the policy's server is `crashed`, so that no penalty for a `timeout` falls on the answer."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._generation_seconds) as limit:
                output = await self._loop.server_manager.generate(
                    request_id=self._request_id,
                    prompt_ids=list(self._ids),
                    sampling_params={**self._sampling_params, "max_tokens": room},
                )
        except Exception as error:
            late = f"no answer in generation_timeout ({self._generation_seconds:g} s)"
            cause = late if limit.expired() else repr(error)
            return Failure("crashed", f"verl's rollout server failed: {cause}", "PolicyFailed")
        finally:
            self._metrics["generate_sequences"] += time.monotonic() - began
        if output.stop_reason in ("abort", "aborted") or not output.token_ids:
            return Failure("cancelled", "verl's rollout server gave up this turn.", "GenerationAborted")
        return output

    def _keep_statistics(self, output: Any) -> None:
        """verl tells a sample's staleness from the weights of its first and its last turn."""
        if output.routed_experts is not None:  # Each turn's cover all the tokens before it.
            self._routed_experts = output.routed_experts
        if output.num_preempted is not None:
            self._metrics["num_preempted"] = max(self._metrics["num_preempted"], 0) + output.num_preempted
        for key, value in output.extra_fields.items():
            if key.startswith("spec_num_"):
                self._fields[key] = self._fields.get(key, 0) + value
            elif value is not None and not (key == "min_global_steps" and key in self._fields):
                self._fields[key] = value

    async def _message_of(self, ids: list[int]) -> Message:
        tokenizer = self._loop.tokenizer
        text, calls = "", []
        if self._tools:
            text, calls = await self._parser.extract_tool_calls(ids, list(map(_for_parser, self._tools)))
        if not calls:
            text = await asyncio.to_thread(tokenizer.decode, ids, skip_special_tokens=True)
            return {"role": "assistant", "content": text}
        for token in tokenizer.all_special_tokens:
            text = text.replace(token, "")
        tool_calls = [
            {
                "id": call.tool_call_id or f"call_{self.turns}_{number}",
                "type": "function",
                "function": {"name": call.name, "arguments": _as_object(call.arguments)},
            }
            for number, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": text, "tool_calls": tool_calls}


def _as_object(arguments: str) -> Any:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return arguments


def _type_of(parameter: Mapping[str, Any]) -> Any:
    """Some parsers read a value by its type, and as JSON for `object`."""
    kinds = [each.get("type", "object") for each in parameter.get("anyOf", ()) if each.get("type") != "null"]
    return kinds[0] if len(kinds) == 1 else "object"


def _for_parser(tool: Mapping[str, Any]) -> Any:
    """verl's schema wants a type for each parameter, which one with `anyOf` or `$ref` lacks."""
    schema = tool["function"].get("parameters", {})
    properties = {
        name: {"type": _type_of(each), **each} for name, each in schema.get("properties", {}).items()
    }
    parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    return OpenAIFunctionToolSchema(type="function", function={**tool["function"], "parameters": parameters})
