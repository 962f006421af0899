"""What a trainer has generated, as the Responses object that Gym's verifiers read."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.backends.nemo_gym.prompt_end import THOUGHT, as_list, echo_end, is_generated, prompt_end
from shardgym.outcome import Failure

_FORMS = "Give text, a list of chat messages, or a Responses object."
_ROLES = ("assistant", "tool", "user", "system", "developer")
_UNFINISHED = ("failed", "cancelled", "queued", "in_progress")


def response_of(completion: Any, request: Mapping[str, Any], parses_reasoning: bool) -> dict[str, Any]:
    """`request` is the row's `responses_create_params`. Raises `RowFailedError` for what is no completion.

    With `parses_reasoning`, text between `<think>` tags is no part of the answer, as in Gym's model server.
    """
    given = _plain(completion)
    if isinstance(given, str):
        given = {"role": "assistant", "content": given}
    if isinstance(given, Mapping) and "role" in given:
        given = [given]
    if is_conversation := isinstance(given, list | tuple):
        given = {"output": given}
    if not isinstance(given, Mapping):
        raise _malformed(f"The completion is {completion!r:.100}.")
    if not isinstance(given.get("output"), list | tuple):
        raise _malformed(f"The completion has no `output` list and no `role`, only {list(given)!r:.200}.")
    if given.get("error") or given.get("status") in _UNFINISHED:
        cause = given.get("error") or given["status"]
        raise _malformed(
            f"The completion's generation did not finish ({cause!s:.200}).", "Generate it again."
        )
    output = _after_prompt(_messages(given["output"]), request.get("input"), is_conversation)
    # A generation may reach its limit before it has said anything.
    if not any(map(is_generated, output)) and given.get("status") != "incomplete":
        raise _malformed("The completion holds no message of the assistant, other than the prompt's.")
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": time.time(),
        "status": "completed",
        "model": request.get("model") or "policy",
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
        **{key: value for key, value in given.items() if value is not None},
        "output": list(_items(output, parses_reasoning)),
    }


def _malformed(problem: str, remedy: str = _FORMS) -> RowFailedError:
    return RowFailedError(Failure("error", f"{problem} {remedy}", "InvalidCompletion"))


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else value


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"


def _messages(given: Sequence[Any]) -> list[Mapping[str, Any]]:
    """Chat messages and Responses items, which may be mixed."""
    messages = [_plain(each) for each in given]
    for message in messages:
        if not isinstance(message, Mapping):
            raise _malformed(f"The completion holds {message!r:.100} in place of a message.")
        if _is_chat(message) and message.get("role") not in _ROLES:
            problem = f"A message of the completion has the role {message.get('role')!r:.60}."
            raise _malformed(problem, f"Use one of {', '.join(_ROLES)}.")
    return messages


def _is_chat(message: Mapping[str, Any]) -> bool:
    return message.get("type") in (None, "message")


def _after_prompt(
    messages: list[Mapping[str, Any]], prompt: Any, is_conversation: bool
) -> list[Mapping[str, Any]]:
    """Verifiers would take the prompt's text for an answer."""
    end = (prompt_end if is_conversation else echo_end)(messages, prompt)
    if end is None:
        raise _malformed(
            "The completion begins with a prompt that differs from the row's, so its end cannot be told.",
            "Give only the generated messages.",
        )
    while is_conversation and end < len(messages) and not is_generated(messages[end]):
        end += 1
    return messages[end:]


def _items(messages: list[Mapping[str, Any]], parses_reasoning: bool) -> Iterator[Mapping[str, Any]]:
    unanswered: list[Any] = []
    for message in messages:
        if not _is_chat(message):
            yield message
        elif message.get("type") and message.get("id") and _has_parts(message):
            yield from _thoughts_apart(message) if parses_reasoning else [message]
        elif message["role"] == "assistant":
            calls = [_call(each) for each in as_list(message.get("tool_calls"))]
            unanswered = [call["call_id"] for call in calls]
            yield from _said(message, parses_reasoning, bool(calls))
            yield from calls
        elif message["role"] == "tool":
            yield _tool_output(message, unanswered)
        else:
            content = message.get("content")
            parts = [_input_part(part) for part in content] if isinstance(content, list) else None
            yield {"type": "message", "role": message["role"], "content": parts or _text(content)}


def _has_parts(message: Mapping[str, Any]) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and all(
        isinstance(part, Mapping) and ("annotations" in part or "refusal" in part) for part in parts
    )


def _thoughts_apart(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A whole Responses message keeps its other fields, such as token ids."""
    parts, thoughts = [], []
    for part in message["content"]:
        found = THOUGHT.findall(text := _text(part.get("text")))
        parts.append({**part, "text": THOUGHT.sub("", text)} if found else part)
        thoughts += found
    if thoughts:
        yield _reasoning(thoughts)
    yield {**message, "content": parts}


def _reasoning(thoughts: list[str]) -> dict[str, Any]:
    summary = [{"type": "summary_text", "text": thought} for thought in thoughts]
    return {"type": "reasoning", "id": _new_id("rs"), "summary": summary}


def _said(message: Mapping[str, Any], parses_reasoning: bool, has_calls: bool) -> Iterator[dict[str, Any]]:
    apart = message.get("reasoning_content") or message.get("reasoning")
    refusal = _text(message.get("refusal"))
    if "content" not in message and not (has_calls or apart or refusal):
        raise _malformed(f"A message of the assistant has no `content`, only {list(message)!r:.200}.")
    text, thoughts = _text(message.get("content")), [_text(apart)] if apart else []
    if parses_reasoning:
        thoughts += THOUGHT.findall(text)
        text = THOUGHT.sub("", text)
    if thoughts:
        yield _reasoning(thoughts)
    parts: list[dict[str, Any]] = []
    if text or not (thoughts or has_calls or refusal):
        parts.append({"type": "output_text", "text": text, "annotations": []})
    if refusal:
        parts.append({"type": "refusal", "refusal": refusal})
    if parts:
        yield {
            "type": "message",
            "id": _new_id("msg"),
            "role": "assistant",
            "status": "completed",
            "content": parts,
        }


def _text(content: Any) -> str:
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in as_list(content)]
    if not all(isinstance(text, str) for text in texts):
        raise _malformed(
            f"A message has the content {content!r:.100}.", "Give text, or a list of text parts."
        )
    return "".join(map(str, texts))


def _input_part(part: Any) -> Mapping[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "image_url" and isinstance(image := part.get("image_url"), Mapping):
        return {"type": "input_image", "image_url": image.get("url"), "detail": image.get("detail") or "auto"}
    return part if str(kind).startswith("input_") else {"type": "input_text", "text": _text(part)}


def _call(given: Any) -> dict[str, Any]:
    """Chat templates leave out the id, and have the arguments as a mapping."""
    call = _plain(given)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        remedy = 'Write it as {"function": {"name": ..., "arguments": ...}}.'
        raise _malformed(f"The tool call {call!r:.200} names no function.", remedy)
    call_id, arguments = str(call.get("id") or _new_id("call")), function.get("arguments")
    return {
        "type": "function_call",
        "id": call_id,
        "call_id": call_id,
        "name": function["name"],
        "arguments": _as_json({} if arguments is None else arguments),
        "status": "completed",
    }


def _tool_output(message: Mapping[str, Any], unanswered: list[Any]) -> dict[str, Any]:
    """One with no id answers the first call that is still open."""
    call_id = str(message.get("tool_call_id") or next(iter(unanswered), ""))
    if not call_id:
        raise _malformed("A tool's message answers no call.", "Put it after the message that has the call.")
    if call_id in unanswered:
        unanswered.remove(call_id)
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    is_text = parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
    output = _text(parts) if is_text else _as_json(content)
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def _as_json(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, ValueError) as error:
        raise _malformed(f"A tool's arguments or output: {error}.", "Give text or plain data.") from None
