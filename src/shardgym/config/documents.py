"""From the text of a YAML or JSON file to plain values, within limits, with errors that name line and key."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import yaml

from shardgym.config.fields import shown
from shardgym.config.text import read_text
from shardgym.errors import bad_file

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader as _SafeLoader
else:
    from yaml import CSafeLoader as _SafeLoader

MOST_DEPTH = 64
MOST_VALUES = 100_000
MOST_CHARACTERS = 16 * 2**20

_TOO_DEEP = f"nests deeper than the depth limit of {MOST_DEPTH} levels. Flatten it."
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_NUMBER_STARTS = list("-+0123456789.")
_EXPONENT = r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+"
_KEY_IN_LINE = re.compile(r"[\s-]*([\w.-]+):(\s|$)")
# What a web page or a word processor puts in place of a space or a quote.
_LOOKALIKES = "\u00a0\u2002\u2003\u2007\u2009\u200b\u202f\u2060\u3000\ufeff"
_CURLY_QUOTED = re.compile(r"[\u201c\u201e][^\s\u201c\u201d]*[\u201c\u201d]|\u2018[^\s\u2018\u2019]*\u2019")


def _without(*names: str) -> dict[str, list[Any]]:
    return {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.rpartition(":")[2] not in names]
        for start, resolvers in _SafeLoader.yaml_implicit_resolvers.items()
    }


class RecipeLoader(_SafeLoader):
    """Scalars as OmegaConf reads them: `1e-5` is a number, and a date is text."""

    yaml_implicit_resolvers = _without("timestamp", "value")


class PlainLoader(_SafeLoader):
    """Numbers in base 10 only, so that `1:30:00` and `0123` stay text and do not become 5400 and 83."""

    yaml_implicit_resolvers = _without("timestamp", "value", "int", "float")


RecipeLoader.add_implicit_resolver(_FLOAT, re.compile(f"{_EXPONENT}$"), _NUMBER_STARTS)
PlainLoader.add_implicit_resolver(_INT, re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), _NUMBER_STARTS)
PlainLoader.add_implicit_resolver(
    _FLOAT, re.compile(rf"({_EXPONENT}|[-+]?[0-9]+\.[0-9]*|\.[0-9]+)$"), _NUMBER_STARTS
)


class _Dumper(yaml.SafeDumper):
    """Writes what `RecipeLoader` reads back, with lists indented and no aliases."""

    yaml_implicit_resolvers = RecipeLoader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(repr(value)))


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)


def key_path(keys: Iterable[object]) -> str:
    """A key path as messages show it, such as `shards[0].name`."""
    return "".join(f"[{key}]" if type(key) is int else f".{key}" for key in keys).removeprefix(".")


def read_document(path: str | os.PathLike[str], loader: type[_SafeLoader] = PlainLoader) -> Any:
    """What a YAML or JSON file holds; None if it is empty. Raises `ShardConfigError`."""
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")) and (as_json := _tidy_json(text, path)) is not None:
        text = as_json
    _Survey(path, text).run()
    try:
        documents = [document for document in yaml.load_all(text, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise bad_file(f"{path}:{line}", f"{error.problem}. Use plain YAML values.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise bad_file(path, f"holds a value that cannot be read: {error!s:.120}") from None
    if len(documents) > 1:
        raise bad_file(path, f"holds {len(documents)} YAML documents. Remove the '---' between them.")
    return documents[0] if documents else None


def as_mapping(document: Any, path: str | os.PathLike[str]) -> dict[Any, Any]:
    if document is None:
        raise bad_file(path, "is empty. Check that this is the right file.")
    if not isinstance(document, dict):
        found = "plain text" if isinstance(document, str) else shown(document)
        raise bad_file(path, f"must hold a mapping of 'key: value' lines, not {found}.")
    return document


def _tidy_json(text: str, path: str | os.PathLike[str]) -> str | None:
    """JSON in a form that YAML reads alike, line for line. None if the text is YAML's own flow style."""
    try:
        json.loads(text)
    except (RecursionError, ValueError) as error:
        if isinstance(error, json.JSONDecodeError) and os.fspath(path).lower().endswith(".json"):
            where = f"{path}:{error.lineno}"
            raise bad_file(where, f"is not valid JSON: {error.msg}, at column {error.colno}.") from None
        return None

    def rewrite(match: re.Match[str]) -> str:
        if match[1] is None:
            return {"NaN": "!!float .nan", "Infinity": "!!float .inf"}.get(match[0], "!!float -.inf")
        # YAML has no surrogate pairs, and wants a key and its colon on one line.
        quoted = json.dumps(json.loads(match[1]), ensure_ascii=False)
        quoted = re.sub(
            "[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", lambda odd: f"\\u{ord(odd[0]):04x}", quoted
        )
        return quoted if match[2] is None else f"{quoted}: {match[2]}"

    tokens = r'("[^"\\]*(?:\\.[^"\\]*)*")(?:(\s*):)?|NaN|-?Infinity'
    return re.sub(tokens, rewrite, text.replace("\t", " "))


@dataclass
class _Open:
    """A mapping or list whose end has not been seen. `lines` is None for a list."""

    anchor: str | None
    start: tuple[int, int]
    lines: dict[str, int] | None
    key: str | int | None = None
    height: int = 1


@dataclass
class _Survey:
    """One pass over the parser's events. It builds nothing, so it is safe on a file of any shape."""

    path: str | os.PathLike[str]
    text: str
    values: int = 0
    characters: int = 0
    line: int = 1
    stack: list[_Open] = field(default_factory=list)
    anchors: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    def run(self) -> None:
        try:
            for event in yaml.parse(self.text, _SafeLoader):
                self.line = event.start_mark.line + 1 if event.start_mark else self.line
                self._take(event)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            self.line = self.text.encode()[: error.position].count(b"\n") + 1
            self.stack.clear()
            raise self._error(
                "holds a control character. Remove it, or check that this is a text file."
            ) from None

    def _error(self, message: str, key: str | None = None) -> Exception:
        keys = [entry.key for entry in self.stack if entry.key is not None]
        where = key_path(keys[:12] + ([key] if key else []))
        return bad_file(f"{self.path}:{self.line}", f"{where}: {message}" if where else message)

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> Exception:
        """Without the parser's excerpt of the line, which may hold a secret."""
        lines = self.text.split("\n")
        mark = error.problem_mark
        if "nesting depth" in str(error.problem):  # The parser looks ahead, and may get there first.
            return self._error(_TOO_DEEP)
        self.line = min(mark.line + 1, len(lines)) if mark else self.line
        text = lines[self.line - 1]
        if re.match(r"[ -]*\t", text) or (mark and text[mark.column :].startswith("\t")):
            key = f" {match[1]!r}" if (match := _KEY_IN_LINE.match(text)) else " this line"
            return self._error(f"a tab indents{key}, and YAML allows only spaces. Replace the tab.")
        if text.startswith("```"):
            return self._error("has a Markdown fence. Remove the lines that begin with ```.")
        if any(line.lstrip().startswith("//") for line in lines[: self.line]):
            return self._error("is not valid YAML or JSON, as neither has // comments. Remove them.")
        began = error.context_mark.line + 1 if error.context_mark else self.line
        context = f" ({error.context}, from line {began})" if began != self.line else ""
        odd = any(character in "".join(lines[began - 1 : self.line]) for character in _LOOKALIKES)
        remedy = "Retype the spaces: some are no-break spaces" if odd else "Check the indentation and quotes"
        return self._error(f"is not valid YAML: {error.problem}{context}. {remedy}.")

    def _take(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.DocumentStartEvent):
            self.anchors.clear()
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent) and event.anchor in self.anchors:
            raise self._error(f"the anchor &{event.anchor} is set a second time. Rename one of them.")
        if isinstance(event, yaml.ScalarEvent):
            self._refuse_lookalikes(event)
            if event.anchor:
                self.anchors[event.anchor] = (1, len(event.value), 0)
            self._count(1, len(event.value), 0)
            self._advance(event.value, 0)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(f"the alias *{event.anchor} holds itself, or has no anchor before it.")
            self._count(*self.anchors[event.anchor])
            self._advance(f"*{event.anchor}", self.anchors[event.anchor][2])
        elif isinstance(event, yaml.CollectionStartEvent):
            start = (self.values, self.characters)
            self._count(1, 0, 1)
            mapping = isinstance(event, yaml.MappingStartEvent)
            self.stack.append(_Open(event.anchor, start, {} if mapping else None, None if mapping else 0))
        elif isinstance(event, yaml.CollectionEndEvent):
            done = self.stack.pop()
            if done.anchor:
                size = (self.values - done.start[0], self.characters - done.start[1])
                self.anchors[done.anchor] = (*size, done.height)
            self._advance(None, done.height)

    def _count(self, values: int, characters: int, height: int) -> None:
        self.values += values
        self.characters += characters
        if len(self.stack) + height > MOST_DEPTH:
            raise self._error(_TOO_DEEP)
        if self.values > MOST_VALUES or self.characters > MOST_CHARACTERS:
            raise self._error(
                f"with each alias expanded, the file passes the limit of {MOST_VALUES:,} keys and values or "
                f"{MOST_CHARACTERS >> 20} MiB of text. Move bulk data out of the config."
            )

    def _advance(self, text: str | None, height: int) -> None:
        """A key or a value has ended."""
        if not self.stack:
            return
        parent = self.stack[-1]
        parent.height = max(parent.height, height + 1)
        if parent.lines is None:
            parent.key = int(parent.key or 0) + 1
        elif parent.key is not None:
            parent.key = None
        elif text is None:
            raise self._error("a list or mapping stands where a key belongs. Quote text that has braces.")
        elif text in parent.lines and text != "<<":
            raise self._error(f"duplicate key, first set on line {parent.lines[text]}. Keep one.", text)
        else:
            parent.key = text
            parent.lines[text] = self.line

    def _refuse_lookalikes(self, event: yaml.ScalarEvent) -> None:
        """These parse, but to another key or value than the one that the eye sees."""
        text = event.value
        if event.style or text.isascii():
            return
        if text != text.strip(_LOOKALIKES) or re.search(f"(^-|:)[{_LOOKALIKES}]", text):
            raise self._error("has a no-break or zero-width space. Retype it with plain spaces.")
        if _CURLY_QUOTED.fullmatch(text):
            raise self._error("has curly quotes, which YAML keeps as part of the text. Use straight ones.")
