"""Tools as TRL reads them: from the signature and the docstring of a method."""

import inspect
import json
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError
from shardgym.integrations.prompts import chat_tool, params_of, tools_of

_NO_TOOLS = frozenset({"reset", "verify", "close", "run", "get_reward"})
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
_HEADINGS = re.compile(r"(Args|Returns|Raises|\(choices):", re.IGNORECASE)


@dataclass(frozen=True)
class Tool:
    """`way` is how it reaches the episode: as a call of its name, as a step, or as a call that names the tool."""

    name: str
    doc: str
    signature: inspect.Signature
    way: Literal["call", "step", "named"] = "call"


def offered_tools(given: Any) -> list[Tool]:
    """From a class, or a list of functions, JSON schemas or NeMo Gym rows. Raises `ShardConfigError`."""
    if given is None:
        return list(_FOR_ANY_ENV)
    if isinstance(given, type):
        members = inspect.getmembers(given, inspect.isfunction)
        given = [member for name, member in members if not name.startswith("_") and name not in _NO_TOOLS]
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise ShardConfigError(
            f"tools must be a class, or a list of functions, schemas or NeMo Gym rows, not {shown(given)}."
        )
    tools: dict[str, Tool] = {}
    for tool in (tool for each in given for tool in _tools_in(each)):
        if tool.name.startswith("_") or tool.name in ("reset", "get_reward"):
            raise ShardConfigError(f"TRL cannot offer a tool named {tool.name!r}. {_GENERIC}")
        if tools.setdefault(tool.name, tool).signature != tool.signature:
            raise ShardConfigError(f"Two tools are named {tool.name!r}, with different arguments. {_GENERIC}")
    if not tools:
        raise ShardConfigError(f"No tool was found in `tools`. {_GENERIC}")
    return list(tools.values())


def _tools_in(given: Any) -> list[Tool]:
    if callable(given):
        return [_of_function(given)]
    if not isinstance(given, Mapping):
        raise ShardConfigError(f"A tool is a function, a JSON schema or a NeMo Gym row, not {shown(given)}.")
    is_row = params_of(given) is not None or "tools" in given or "prompt" in given
    try:
        schemas = tools_of(given) if is_row else [chat_tool(given)]
    except ValueError as error:
        raise ShardConfigError(str(error)) from None
    return [_of_schema(schema["function"]) for schema in schemas]


def _of_function(function: Callable[..., Any]) -> Tool:
    from transformers.utils import get_json_schema

    try:
        get_json_schema(function)
    except Exception as error:
        raise ShardConfigError(f"TRL cannot describe a tool to the model: {error}") from None
    signature = inspect.signature(function, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    is_step = function.__name__ == "step"
    if is_step and len(parameters) != 1:
        raise ShardConfigError(f"step must take one argument, the action, and it takes {len(parameters)}.")
    doc = inspect.getdoc(function) or ""
    return Tool(function.__name__, doc, inspect.Signature(parameters), "step" if is_step else "call")


def _of_schema(schema: Mapping[str, Any]) -> Tool:
    name = schema["name"]
    shape = schema.get("parameters") or {}
    parameters, lines = [], []
    for argument, spec in (shape.get("properties") or {}).items():
        if not argument.isidentifier() or keyword.iskeyword(argument) or argument == "self":
            raise ShardConfigError(
                f"The tool {name} has an argument {argument!r}, which no method can. {_GENERIC}"
            )
        default = inspect.Parameter.empty if argument in (shape.get("required") or ()) else None
        spec = spec if isinstance(spec, Mapping) else {}
        hint = _TYPES.get(str(spec.get("type")), Any)
        hint = list[Any] if hint is list else hint
        parameters.append(
            inspect.Parameter(argument, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        )
        # What a type hint cannot say, such as an enum or nested fields, the model reads in the description.
        told = ("description", "title") if hint is Any else ("description", "title", "type")
        rest = {key: value for key, value in spec.items() if key not in told}
        text = f"{spec.get('description') or argument} {json.dumps(rest, ensure_ascii=False) if rest else ''}"
        lines.append(f"    {argument}: {_one_line(text)}")
    doc = "\n".join([_one_line(schema.get("description") or name), "", "Args:", *lines])
    return Tool(name, doc, inspect.Signature(parameters))


def _one_line(text: str) -> str:
    """With nothing that would begin a section of the docstring."""
    return _HEADINGS.sub(r"\1 -", " ".join(text.split()))


_GENERIC = "Leave out `tools`: the model then reads each row's own, and names them to one tool, `call`."


def _generic(name: str, way: Literal["step", "named"], doc: str, /, **hints: Any) -> Tool:
    kind, defaults = inspect.Parameter.KEYWORD_ONLY, {"arguments": None}
    parameters = [
        inspect.Parameter(key, kind, default=defaults.get(key, inspect.Parameter.empty), annotation=hint)
        for key, hint in hints.items()
    ]
    return Tool(name, doc, inspect.Signature(parameters), way)


_FOR_ANY_ENV = (
    _generic(
        "step", "step", "Take an action in the environment.\n\nArgs:\n    action: The action.", action=Any
    ),
    _generic(
        "call",
        "named",
        "Call a tool that the task lists.\n\nArgs:\n    name: The tool's name.\n    arguments: Its arguments.",
        name=str,
        arguments=dict,
    ),
)
