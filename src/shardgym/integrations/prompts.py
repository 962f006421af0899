"""A row's prompt and tools, in the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from shardgym.row_values import given, unfilled

Message = dict[str, Any]
NO_PROMPT: list[Message] = [{"role": "user", "content": ""}]
_TEXT_PARTS = ("input_text", "output_text", "text")


def params_of(row: Mapping[str, Any]) -> Any:
    """A NeMo Gym row's own `responses_create_params`, or None."""
    holder = row["task_input"] if isinstance(row.get("task_input"), Mapping) else row
    params = holder.get("responses_create_params")
    return params if isinstance(params, Mapping) else None


def tools_of(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of its NeMo Gym request, or its own `tools`. Raises `ValueError` for one that is no function."""
    for holder in (params_of(row) or {}, row):
        tools = given(holder, "tools")
        if hasattr(tools, "tolist"):
            tools = unfilled(tools)
        if tools:
            return list(map(chat_tool, tools))
    return []


def chat_tool(tool: Any) -> dict[str, Any]:
    """From a JSON schema in chat or Responses form. Raises `ValueError`."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"The tool {tool!r:.100} is no function with a name. Take it out.")
    kept = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
    return {"type": "function", "function": {"name": "", "description": "", **kept}}


def prompt_of(row: Mapping[str, Any]) -> str | list[Message]:
    """Its NeMo Gym input, else its own `prompt`, else an empty message for an episode to fill. Raises `ValueError`.

    Some of Gym's rows have a `prompt` too, which is for their verifier.
    """
    params = params_of(row) or {}
    items = params.get("input") or ""
    if not items and row.get("prompt") is not None:
        return _own_prompt(row)
    messages = [{"role": "system", "content": params["instructions"]}] if params.get("instructions") else []
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        _add(messages, item)
    return messages or NO_PROMPT


def _own_prompt(row: Mapping[str, Any]) -> str | list[Message]:
    if key := next((key for key in ("image", "images") if row.get(key)), None):
        raise ValueError(
            f"it has {key!r}, and only text is converted. If that is no picture, give the key another name."
        )
    if isinstance(own := row["prompt"], str):
        return own
    if not (own and isinstance(own, list) and all(map(_is_message, own))):
        raise ValueError("its `prompt` must be text, or a list of messages that each have a `role`.")
    for message in own:
        text_of(message.get("content"))
    return own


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
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text_of(output)})
        case {"role": role, "content": content}:
            messages.append({"role": "system" if role == "developer" else role, "content": text_of(content)})
        case _:
            raise ValueError(f"its input has an item that is no message or tool call: {item!r:.100}")


def _arguments(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (TypeError, ValueError):  # Already a dict, or an earlier turn's malformed call.
        return arguments


def text_of(content: Any) -> str:
    """Raises `ValueError` for images and the like."""
    match content:
        case None:
            return ""
        case str():
            return content
        case list():
            return "".join(map(text_of, content))
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
    named = content.get("type") if isinstance(content, Mapping) else content
    raise ValueError(f"its prompt has {named!r:.60}, and only text is converted. Leave such rows out.")
