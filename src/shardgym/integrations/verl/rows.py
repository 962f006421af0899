"""How a row travels in a verl data set, and the prompt and the tools that it holds."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError

ROW_KEY = "gym_row"
_REMEDY = f"Put json.dumps(row) into extra_info.{ROW_KEY}, as shardgym.integrations.verl.records does."


def records(
    rows: Iterable[Mapping[str, Any]], *, data_source: str = "shardgym", agent_name: str | None = None
) -> list[dict[str, Any]]:
    """A record of a verl data set for each row, ready for parquet. `agent_name` chooses verl's agent loop.

    The prompt is the row's `responses_create_params`, or else its `prompt`: text or chat messages.
    Raises `ShardConfigError` for a row that is not JSON, or whose prompt is missing or more than text.
    """
    made = []
    for index, row in enumerate(rows):
        try:
            prompt, text = _prompt_of(row), json.dumps(row)
        except (TypeError, ValueError) as error:
            raise ShardConfigError(f"row {index}: {error}") from None
        made.append(
            {
                "data_source": data_source,
                "prompt": prompt,
                "reward_model": {"style": "rule", "ground_truth": ""},
                "extra_info": {"index": index, ROW_KEY: text},
                **({} if agent_name is None else {"agent_name": agent_name}),
            }
        )
    return made


def row_in(extra_info: Any) -> dict[str, Any]:
    """The row of a sample. Raises `ValueError`."""
    given = extra_info.get(ROW_KEY) if isinstance(extra_info, Mapping) else None
    if given is None:
        raise ValueError(f"The sample has no row. {_REMEDY}")
    if isinstance(given, Mapping):
        if _has_none(given):
            raise ValueError(
                f"The row holds None, which parquet puts in for the keys of other rows. {_REMEDY}"
            )
        return dict(given)
    try:
        row = json.loads(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The row is not JSON ({error}). {_REMEDY}") from None
    if not isinstance(row, dict):
        raise ValueError(f"The row is {shown(row)}, and no mapping. {_REMEDY}")
    return row


def tools_of(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The row's tools, in the form that chat templates take. Raises `ValueError` for one that is no function."""
    tools = []
    for tool in _request_of(row).get("tools") or row.get("tools") or ():
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            raise ValueError(f"The tool {tool!r:.100} is no function with a name. Take it out of the row.")
        kept = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
        tools.append({"type": "function", "function": {"name": "", "description": "", **kept}})
    return tools


def text_of(content: Any) -> str:
    """A message's content. Raises `ValueError` for images and the like."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"The prompt has a part of the type {kind!r}, and only text is supported.")
    return "".join(part["text"] for part in content)


def _request_of(row: Mapping[str, Any]) -> Mapping[str, Any]:
    fields = row["task_input"] if isinstance(row.get("task_input"), Mapping) else row
    return fields.get("responses_create_params") or {}


def _prompt_of(row: Mapping[str, Any]) -> list[dict[str, str]]:
    if not isinstance(row, Mapping):
        raise TypeError(f"It is {shown(row)}, and no mapping.")
    request = _request_of(row)
    if not (given := request.get("input") or row.get("prompt")):
        raise ValueError(
            "It has no prompt. Give it `responses_create_params` with an `input`, or a `prompt`."
        )
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if not isinstance(item, Mapping) or "role" not in item or item.get("tool_calls"):
            raise ValueError(f"Its prompt has {item!r:.100}, and only messages of text are supported.")
        role = "system" if item["role"] == "developer" else item["role"]
        messages.append({"role": role, "content": text_of(item.get("content"))})
    return messages


def _has_none(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_none, value.values()))
    return any(map(_has_none, value)) if isinstance(value, list | tuple) else value is None
