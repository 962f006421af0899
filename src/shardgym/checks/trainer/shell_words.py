"""Splitting a shell script into commands and words, and expanding them, without running anything.

python-dotenv misreads `$A/x` and `if`. This is as much shell as run files need: add no more to it.
"""

import ast
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

#: Stands for what only running the script could tell, such as `$(date)`. No shell value can hold it.
UNKNOWN = "\0"

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PARAMETER = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?:(:?)([-=+?])(.*))?", re.DOTALL)
_OPERATOR = re.compile(r"&&|\|\||;;|[;&|\n()]")
# In words that are joined by NUL, so that a `<<` inside quotes or arithmetic does not match.
_HERE_DOCUMENT = re.compile(r"(?:^|\0)[\w./-]*<<-?\0?\\?['\"]?([\w-]+)")
_INNER_HERE_DOCUMENT = re.compile(r"(?<!<)<<-? *['\"]?([A-Za-z_]\w*)\b.*\n(?:.*\n)*?\t*\1$", re.MULTILINE)
_CLOSERS = {"'": "'", '"': '"', "`": "`", "${": "}", "$(": ")", "(": ")", "$'": "'"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
}
_LONGEST_VALUE = 2**17


class ShellSyntaxError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Command:
    """Words as they are written. `after` is the operator before the command, such as `&&`."""

    line: int
    after: str
    words: list[str] = field(default_factory=list)


def commands(text: str) -> Iterator[Command]:
    """Raises `ShellSyntaxError` for a quote or bracket that is never closed."""
    at, line = 0, 1
    command = Command(line, "\n")
    terminator = None
    while at < len(text):
        start = at
        if text[at] in " \t" or text.startswith("\\\n", at):
            at += 1 + (text[at] == "\\")
        elif text[at] == "#":
            at = text.find("\n", at) % (len(text) + 1)
        elif not text.startswith("((", at) and (match := _OPERATOR.match(text, at)):
            at = match.end()
            continued = match[0] == "\n" and not command.words and command.after in ("&&", "||", "|")
            if here := _HERE_DOCUMENT.search("\0".join(command.words)):
                terminator = here[1]
            if terminator and match[0] == "\n":
                end = re.compile(rf"^\t*{terminator}$", re.MULTILINE).search(text, at)
                at, terminator = end.end() if end else len(text), None
            if not continued:
                yield command
                command = Command(line, match[0])
        else:
            try:
                at = _word_end(text, at)
            except (IndexError, RecursionError):
                name = text[start:].partition("=")[0].split()[0][:60]
                raise ShellSyntaxError(
                    line, f"{name}: a quote or bracket is never closed. Close it."
                ) from None
            command.line = command.line if command.words else line
            command.words.append(text[start:at])
        line += text.count("\n", start, at)
    yield command


def _word_end(text: str, at: int) -> int:
    if text.startswith("((", at):
        return _closed(text, at + 1, "(")
    while at < len(text) and text[at] not in " \t\n;&|)":
        if text[at] == "(":
            if text[at - 1] != "=":
                break
            at = _closed(text, at + 1, "(")
        else:
            at = _part_end(text, at, quoted=False)
    return at


def _part_end(text: str, at: int, quoted: bool) -> int:
    """The end of one character, escape, quoted text or expansion."""
    if text[at] == "\\":
        return min(at + 2, len(text))
    for opener in ("${", "$(", "`") if quoted else ("${", "$(", "$'", "`", "'", '"'):
        if text.startswith(opener, at):
            return _closed(text, at + len(opener), opener)
    return at + 1


def _closed(text: str, at: int, opener: str) -> int:
    while text[at] != _CLOSERS[opener]:
        if opener in ("'", "$'", "`"):
            at += 2 if text[at] == "\\" and opener != "'" else 1
        elif text[at] == "(" and opener in ("(", "$("):
            at = _closed(text, at + 1, "(")
        elif opener == "$(" and (here := _INNER_HERE_DOCUMENT.match(text, at)):
            at = here.end()
        elif text[at] == "#" and opener in ("(", "$(") and text[at - 1] in " \t\n(":
            at = text.find("\n", at) % (len(text) + 1)
        else:
            at = _part_end(text, at, quoted=opener == '"')
    return at + 1


@dataclass
class Expander:
    """Expands words against the script's own variables, then those that it inherits.

    `unset` collects the variables that were read as empty, and `refused` those that `${NAME:?}` insists on.
    `exported` is the environment that the script starts in.
    """

    variables: MutableMapping[str, str]
    exported: Mapping[str, str]
    removed: set[str] = field(default_factory=set)
    unset: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)

    def lookup(self, name: str) -> str | None:
        return self.variables.get(name, None if name in self.removed else self.exported.get(name))

    def expand(self, word: str, *, quoted: bool = False, braced: bool = False) -> str:
        parts = []
        at = 0
        if not quoted and (home := re.match(r"~[\w.-]*(?=/|$)", word)):
            parts, at = [os.path.expanduser(home[0])], home.end()
        while at < len(word):
            if word[at] == "$" and (name := _NAME.match(word, at + 1)):
                parts.append(self._parameter(name[0], quoted))
                at = name.end()
            elif word[at] == "$" and re.match(r"[\d@*#?$!-]", word[at + 1 : at + 2]):
                parts.append(UNKNOWN)
                at += 2
            elif braced and word.startswith("\\}", at):
                parts.append("}")
                at += 2
            else:
                # Inside `"${X:-"a b"}"`, the inner quotes are quotes again.
                end = _part_end(word, at, quoted and word[at] != '"')
                parts.append(self._part(word[at:end], quoted))
                at = end
        return "".join(parts) if sum(map(len, parts)) <= _LONGEST_VALUE else UNKNOWN

    def _part(self, part: str, quoted: bool) -> str:
        if len(part) == 1:
            return part
        if part[0] == "\\":
            return "" if part[1] == "\n" else part if quoted and part[1] not in '$`"\\' else part[1]
        if part[0] in "'\"":
            return part[1:-1] if part[0] == "'" else self.expand(part[1:-1], quoted=True)
        if part.startswith("${"):
            return self._parameter(part[2:-1], quoted)
        if part.startswith("$'") and "\\" not in part:
            return part[2:-1]
        if part.startswith("$((") and part.endswith("))"):
            return self._arithmetic(self.expand(part[3:-2], quoted=True))
        return UNKNOWN

    def _parameter(self, text: str, quoted: bool) -> str:
        if not (match := _PARAMETER.fullmatch(text)):
            return UNKNOWN
        name, colon, action, word = match.groups()
        value = self.lookup(name)
        if value is not None and UNKNOWN in value:
            return UNKNOWN
        absent = value is None or (bool(colon) and not value)
        if action == "+":
            return "" if absent else self.expand(word, quoted=quoted, braced=True)
        if not absent:
            if action in ("=", "?") and name not in self.variables:
                # The script has asked for this one by name, so the inherited value is a setting of the job.
                self.variables[name] = value or ""
            return value or ""
        if action in (None, "?"):
            (self.refused if action else self.unset).append(name)
            return UNKNOWN if action else ""
        value = self.expand(word, quoted=quoted, braced=True)
        if action == "=":
            self.variables[name] = value
        return value

    def _arithmetic(self, text: str) -> str:
        def value(node: Any) -> int:
            if isinstance(node, ast.Constant) and type(node.value) is int:
                return node.value
            if isinstance(node, ast.Name):
                return int(self._parameter(node.id, True) or 0)
            if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
                return -value(node.operand)
            result = _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
            if abs(result) >= 2**53:
                raise OverflowError
            return result

        try:
            return str(value(ast.parse(text.strip()[:1000], mode="eval").body))
        except (SyntaxError, ValueError, KeyError, AttributeError, ArithmeticError, RecursionError):
            return UNKNOWN
