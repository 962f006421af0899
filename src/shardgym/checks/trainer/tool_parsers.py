"""Which tool parser a model needs."""

import re
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolParserRule:
    model: re.Pattern[str]
    parser: str
    scaffolds: tuple[str, ...]


_lock = threading.Lock()
_rules: list[ToolParserRule] = []


def register_tool_parser(model: str, parser: str, *, scaffolds: Collection[str] = ()) -> None:
    """Say that models whose name matches a regular expression need this `TOOL_PARSER`.

    With `scaffolds`, only under those. Case is ignored, and a later rule wins over an earlier one.
    """
    names = (scaffolds,) if isinstance(scaffolds, str) else scaffolds
    rule = ToolParserRule(re.compile(model, re.IGNORECASE), parser, tuple(name.lower() for name in names))
    with _lock:
        _rules.insert(0, rule)


def rules_for(names: Iterable[str]) -> list[ToolParserRule]:
    """The rules for the first of a model's names that has any, the winner first."""
    with _lock:
        matches = ([rule for rule in _rules if rule.model.search(name)] for name in names)
        return next(filter(None, matches), [])


register_tool_parser(r"qwen-?3[-_]30b", "qwen3_coder", scaffolds=["cc"])
register_tool_parser(r"qwen-?3[-_]30b", "hermes", scaffolds=["oh", "ohsdk"])
register_tool_parser(r"qwen-?3[._][56](?![\db])", "qwen3_coder")
