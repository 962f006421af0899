"""Where a row's prompt ends in a conversation. Either may be chat messages, Responses items, or a mix."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
_Step = tuple[str, str]  # Who acts, and the text or the tool's name.

THOUGHT = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_SETTING = ("system", "developer")
_OWN = ("assistant", "call")


def is_generated(message: Message) -> bool:
    kind = message.get("type") or "message"
    return message.get("role") == "assistant" if kind == "message" else not str(kind).endswith("_output")


def prompt_end(messages: Sequence[Message], prompt: Any) -> int | None:
    """How many of the messages are the prompt, or come before it. None if that cannot be told."""
    asked, given = _asked(prompt), _steps(messages)
    size = len(asked)
    first = next((each for each in messages if each.get("role") not in _SETTING), None)
    if first is None or not asked:
        return 0
    if is_generated(first) and not (given[:1] == asked[:1] and any(who == "user" for who, _ in given)):
        return 0
    for start in range(len(given) - size + 1):  # A trainer may put examples of its own first.
        if given[start : start + size] == asked:
            return _messages_in(messages, start + size)
    # A template may have reworded the user's turns. Then a later one could be the real question.
    rest = itertools.dropwhile(lambda step: step[0] == "user", given[size:])
    if _outline(given[:size]) == _outline(asked) and all(who != "user" for who, _ in rest):
        return _messages_in(messages, size)
    return None


def echo_end(output: Sequence[Message], prompt: Any) -> int | None:
    """`prompt_end` for a response's output, which is left whole unless it repeats the prompt's own answers."""
    asked = _asked(prompt)
    if any(who in _OWN for who, _ in asked) and _steps(output)[: len(asked)] == asked:
        return prompt_end(output, prompt)
    return 0


def _asked(prompt: Any) -> list[_Step]:
    listed = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_list(prompt)
    return _steps([each for each in listed if isinstance(each, Mapping)])


def _steps(messages: Sequence[Message]) -> list[_Step]:
    return [step for message in messages for step in _steps_of(message)]


def _steps_of(message: Message) -> Iterator[_Step]:
    """Templates add and drop system messages and reasoning, and rewrite ids and JSON, so those are left out."""
    kind, role = message.get("type"), message.get("role")
    if kind == "function_call":
        yield "call", str(message.get("name"))
    elif kind == "function_call_output" or role == "tool":
        yield "tool", ""
    elif role in ("user", "assistant"):
        parts = (_field(part, "text", part) for part in as_list(message.get("content")))
        text = "".join(THOUGHT.sub("", "".join(part for part in parts if isinstance(part, str))).split())
        if text or role == "user":
            yield role, text
        for call in as_list(message.get("tool_calls")):
            yield "call", str(_field(_field(call, "function", call), "name", None))


def _outline(steps: list[_Step]) -> list[_Step]:
    return [(who, what if who in _OWN else "") for who, what in steps]


def _messages_in(messages: Sequence[Message], steps: int) -> int | None:
    """How many messages make up this many steps. None if those end inside a message."""
    totals = list(itertools.accumulate(len(_steps([each])) for each in messages))
    return totals.index(steps) + 1 if steps in totals else None


def _field(holder: Any, name: str, default: Any) -> Any:
    return holder.get(name, default) if isinstance(holder, Mapping) else getattr(holder, name, default)


def as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value] * (value is not None)
