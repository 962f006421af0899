"""A row's prompt, in the form that TRL takes."""

import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]
_TEXT_PARTS = ("input_text", "output_text", "text")


def params_of(row: Mapping[str, Any]) -> Any:
    """A NeMo Gym row's own `responses_create_params`, or None."""
    holder = row["task_input"] if isinstance(row.get("task_input"), Mapping) else row
    params = holder.get("responses_create_params")
    return params if isinstance(params, Mapping) else None


def prompt_of(row: Mapping[str, Any]) -> str | list[Message]:
    """Its own `prompt`, else its NeMo Gym input, else an empty message for an episode to fill. Raises `ValueError`."""
    if (own := row.get("prompt")) is not None:
        if isinstance(own, str) or (own and isinstance(own, list) and all(map(_is_message, own))):
            return own
        raise ValueError("its `prompt` must be text, or a list of messages that each have a `role`.")
    params = params_of(row) or {}
    items = params.get("input") or ""
    messages = [{"role": "system", "content": params["instructions"]}] if params.get("instructions") else []
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        _add(messages, item)
    return messages or [{"role": "user", "content": ""}]


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" in message


def _add(messages: list[Message], item: Any) -> None:
    match item:
        case {"type": "reasoning"}:
            pass  # Chat templates leave out the reasoning of earlier turns.
        case {"type": "function_call", "name": name, "arguments": arguments}:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": name, "arguments": _arguments(arguments)}
            call = {"type": "function", "id": item.get("call_id"), "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "output": output}:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _text(output)})
        case {"role": role, "content": content}:
            messages.append({"role": "system" if role == "developer" else role, "content": _text(content)})
        case _:
            raise ValueError(f"its input has an item that is no message or tool call: {item!r:.100}")


def _arguments(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (TypeError, ValueError):  # Already a dict, or an earlier turn's malformed call.
        return arguments


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case list():
            return "".join(map(_text, content))
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
    named = content.get("type") if isinstance(content, Mapping) else content
    raise ValueError(f"its input has {named!r:.60}, and only text is converted. Leave such rows out.")
