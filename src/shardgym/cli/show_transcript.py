"""One rollout as text: what was said, which tools were called, and how it ended."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardgym.cli.records import Record, reward_in

_PARAMS = "responses_create_params"
# Where Python environments keep a conversation, in the order in which it took place.
_CONVERSATIONS = ("prompt", "messages", "completion", "transcript")
_MOST_FIELD_CHARACTERS = 500


def result_in(record: Record) -> Any:
    return record["value"] if record["ok"] else record["failure"].get("result")


def has_prompt(result: Any) -> bool:
    return isinstance(result, dict) and isinstance(result.get(_PARAMS), dict)


def describe(record: Record, line: int, row: Mapping[str, Any] | None) -> Iterator[str]:
    """`row` is shown before the result, if given. Others' text is indented, so that none reads as a heading."""
    where = "/".join(str(record[key]) for key in ("shard", "replica") if record.get(key) is not None)
    seconds = record.get("seconds")
    yield f"Rollout {record['index']}: row {record['row']}, repeat {record['repeat']} (line {line} of the output)"
    facts = {"id": record.get("id"), "route": record["route"], "ran on": where or None, "seconds": seconds}
    yield from _fields({name: value for name, value in facts.items() if value is not None})
    if row is not None:
        is_task = isinstance(row.get("task_input"), dict) and "task_id" in row
        yield from _parts("row", {"task_id": row["task_id"], **row["task_input"]} if is_task else row)
    if (result := result_in(record)) is not None:
        yield from _parts("result" if record["ok"] else "result, which does not count", result)
    if not record["ok"]:
        yield from _failure(record["failure"])
    else:
        yield f"\nReward: {'none' if (reward := reward_in(record)) is None else reward}"


def _failure(failure: Mapping[str, Any]) -> Iterator[str]:
    if failure.get("traceback"):
        yield from _block("traceback", failure["traceback"])
    status = failure.get("http_status")
    details = [str(each) for each in (failure.get("type_name"), status and f"HTTP {status}") if each]
    yield "\n" + _one_line(f"Failed: {failure['kind']}" + f" ({', '.join(details)})" * bool(details))
    yield _indented(_text(failure.get("message")))


def _parts(title: str, value: Any) -> Iterator[str]:
    """The conversation in a row or a result, and then its other fields."""
    if _is_conversation(value):
        yield from _items(value)
        return
    if not isinstance(value, Mapping):
        yield from _block(title, value)
        return
    rest = dict(value)
    if has_prompt(value):
        yield from _request(rest.pop(_PARAMS))
    for key in _CONVERSATIONS:
        if _is_conversation(rest.get(key)):
            yield from _items(rest.pop(key))
    if isinstance(response := rest.get("response"), dict) and isinstance(response.get("output"), list):
        yield from _items(rest.pop("response")["output"])
        if has_prompt(value) or response.get("object") == "response":  # Its other fields repeat the request.
            rest |= {
                key: response[key] for key in ("incomplete_details", "error", "usage") if response.get(key)
            }
        elif own := {key: item for key, item in response.items() if key != "output"}:
            rest["response"] = own
    if has_prompt(value):  # Gym fills in every optional field, and adds numbers of its own.
        rest = {key: item for key, item in rest.items() if item is not None and not key.startswith("_ng_")}
    if rest:
        yield f"\n[{title}]"
        yield from _fields(rest)


def _request(params: Mapping[str, Any]) -> Iterator[str]:
    if isinstance(tools := params.get("tools"), list) and tools:
        names = (tool.get("name") or tool.get("type") if isinstance(tool, dict) else tool for tool in tools)
        yield from _block("tools", ", ".join(map(str, names)))
    if params.get("instructions"):
        yield from _block("instructions", params["instructions"])
    if isinstance(given := params.get("input"), list):
        yield from _items(given)
    elif given is not None:
        yield from _block("user", given)


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and all(isinstance(item, dict) for item in value)
        and any("role" in item for item in value)
    )


def _items(items: list[Any]) -> Iterator[str]:
    """Items of the Responses API, or chat messages."""
    names: dict[str, Any] = {}

    def call(call_id: Any, function: Mapping[str, Any]) -> Iterator[str]:
        names[str(call_id)] = function.get("name")
        yield from _block(_titled("tool call", function.get("name"), call_id), function.get("arguments"))

    for item in items:
        if not isinstance(item, dict):
            yield from _block("item", item)
        elif item.get("type") == "function_call":
            yield from call(item.get("call_id"), item)
        elif item.get("type") == "function_call_output" or item.get("role") == "tool":
            call_id = item.get("call_id", item.get("tool_call_id"))
            title = _titled("tool result", names.get(str(call_id), item.get("name")), call_id)
            yield from _block(title, _content(item.get("output", item.get("content"))))
        elif item.get("type") == "reasoning":
            yield from _block("reasoning", _content(item.get("content") or item.get("summary")))
        elif "role" in item:
            if thought := item.get("reasoning_content") or item.get("reasoning"):
                yield from _block("reasoning", thought)
            calls = item["tool_calls"] if isinstance(item.get("tool_calls"), list) else []
            if (content := _content(item.get("content"))) or not calls:
                yield from _block(str(item["role"]), content)
            for each in calls:
                if isinstance(each, dict) and isinstance(function := each.get("function", each), dict):
                    yield from call(each.get("id"), function)
                else:
                    yield from _block("tool call", each)
        else:
            yield from _block(str(item.get("type", "item")), _cut(_text(item)))


def _titled(what: str, name: Any, call_id: Any) -> str:
    return what + f": {name}" * bool(name) + f" ({call_id})" * bool(call_id)


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return _text(content)
    # What is no text may be a whole image.
    texts = (part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content)
    return "\n".join(
        text if isinstance(text, str) else _cut(_text(part))
        for part, text in zip(content, texts, strict=True)
    )


def _fields(fields: Mapping[str, Any]) -> Iterator[str]:
    """Text is given whole. Anything else, such as thousands of token ids, is cut."""
    for name, value in fields.items():
        text = value if isinstance(value, str) else _cut(json.dumps(value, ensure_ascii=False))
        label = f"  {_one_line(name)}:"
        yield f"{label}\n{_indented(text, 4)}" if "\n" in text else f"{label} {text}"


def _block(title: str, body: Any) -> Iterator[str]:
    yield f"\n[{_one_line(title)}]"
    yield _indented(_text(body) or "(empty)")


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str) -> str:
    more = len(text) - _MOST_FIELD_CHARACTERS
    return f"{text[:_MOST_FIELD_CHARACTERS]} [{more:,} characters left out]" if more > 0 else text


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def _indented(text: str, spaces: int = 2) -> str:
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return "\n".join(" " * spaces + line if line else line for line in lines)
