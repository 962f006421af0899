"""Following shell files command by command: the variables that sourcing them would leave, and their slips."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from shardgym.checks.report import Finding, fatal, warn
from shardgym.checks.trainer import templates
from shardgym.checks.trainer.shell_words import UNKNOWN, Command, Expander, ShellSyntaxError, commands
from shardgym.config.text import decode
from shardgym.errors import bad_file

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)
_MISWRITTEN = re.compile(r"([A-Z_][A-Z0-9_.-]*)( ?=|:)|[\w.-]+=")
_REDIRECTION = re.compile(r"\d*>\S+")
_DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_BLOCK_STARTS = ("if", "for", "while", "until", "case", "{")
_BLOCK_ENDS = ("fi", "done", "esac", "}")
_IN_BLOCK = ("then", "else", "elif", "do")
_ODD_CHARACTERS = "\u00a0\u200b\u202f\u201c\u201d\u2018\u2019"


class Layer(IntEnum):
    """The user's most direct word comes first."""

    OVERRIDE = 0
    RUN_FILE = 1
    TEMPLATE = 2


@dataclass(frozen=True)
class Origin:
    layer: Layer
    where: str


@dataclass
class RunEnv:
    """`unknown` says why a variable's value cannot be told without running the file.

    `templates` were read beneath it. `lacks_templates` says that it lists others.
    `by_model` has, of unknown variables that the model decides, the values for a MoE and for a dense one.
    """

    path: Path
    values: dict[str, str] = field(default_factory=dict, repr=False)
    unknown: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict, repr=False)
    templates: list[Path] = field(default_factory=list)
    lacks_templates: bool = False
    by_model: dict[str, tuple[str, str]] = field(default_factory=dict)


def _prefixed_program(words: list[str]) -> str | None:
    """The program of a line such as `CUDA_VISIBLE_DEVICES=0 python train.py`."""
    program = next((word for word in words if not ASSIGNMENT.fullmatch(word)), words[0])
    # `NAME= word` has the same form, and is a slip far more often.
    return program if program != words[0] and words[0][-1] != "=" and shutil.which(program) else None


def _extends(value: str | None, before: str) -> bool:
    """Whether a list of paths or flags has only grown."""
    return bool(re.search(rf"(^|[:, ]){re.escape(before)}($|[:, ])", value or ""))


class _Variables(dict[str, str]):
    """`before` has what each one that was assigned or unset held at first."""

    def __init__(self, values: Mapping[str, str]) -> None:
        super().__init__(values)
        self.before: dict[str, str | None] = {}

    def __setitem__(self, name: str, value: str) -> None:
        self.before.setdefault(name, self.get(name))
        super().__setitem__(name, value)

    def unset(self, name: str) -> None:
        self.before.setdefault(name, self.pop(name, None))


class Reader:
    def __init__(self, env: RunEnv, pinned: dict[str, str], exported: Mapping[str, str]) -> None:
        self.modules: list[str] = []
        #: The variables that the run file read while they were not set.
        self.wanted: set[str] = set()
        #: The launcher runs under `set -u`. That can be held against a template once all are there.
        self.stops_at_unset = False
        self._env = env
        self._pinned = pinned
        self._variables = _Variables(pinned)
        self._expander = Expander(self._variables, exported)
        self._reasons: dict[str, str] = {}
        self._depth = 0
        self._at = Origin(Layer.OVERRIDE, "an override")
        env.origins.update(dict.fromkeys(pinned, self._at))

    def read(self, path: str, data: bytes, layer: Layer) -> None:
        text, self._depth, self._at = decode(data, path), 0, Origin(layer, path)
        if text.encode(errors="replace") != data:
            problem = f"{path} has CRLF line ends, a BOM or UTF-16, which a shell would read into the values."
            self._env.findings.append(warn(problem, "Convert it with dos2unix."))
        try:
            for command in commands(text):
                self._at = Origin(layer, f"{path}:{command.line}")
                self._take(command)
        except ShellSyntaxError as error:
            raise bad_file(f"{path}:{error.line}", str(error)) from None
        except (IndexError, RecursionError):
            raise bad_file(self._at.where, "has quotes that are unbalanced or nest too deep.") from None

    def read_beneath(self, path: str, data: bytes) -> dict[str, str]:
        """Read a template that cannot change what the run file set. Returns the variables that it adds."""
        pinned, before = self._pinned, dict(self._variables)
        own = (name for name, origin in self._env.origins.items() if origin.layer is Layer.RUN_FILE)
        self._pinned = {name: before[name] for name in own if before.get(name)} | pinned
        self.read(path, data, Layer.TEMPLATE)
        self._pinned = pinned
        return {name: value for name, value in self._variables.items() if name not in before}

    def _take(self, command: Command) -> None:
        words = list(command.words)
        if words[:1] == ["function"]:
            del words[:2]
        while words and words[0] in (*_BLOCK_STARTS, *_BLOCK_ENDS, *_IN_BLOCK):
            word = words.pop(0)
            self._depth = max(self._depth + (word in _BLOCK_STARTS) - (word in _BLOCK_ENDS), 0)
        if not words:
            return
        certain = not self._depth and command.after not in ("&&", "||", "|", "(")
        self._run(words)
        line = f"line {command.line}" if self._at.layer is Layer.RUN_FILE else self._at.where
        for name, before in list(self._variables.before.items()):
            if name in self._pinned:
                self._variables[name] = self._pinned[name]
            elif not certain and name == templates.MODULES:
                self.modules = [UNKNOWN]
            elif before != self._variables.get(name):
                self._note_change(name, before, line, certain)
                self._env.by_model.pop(name, None)
                if certain and (choice := templates.choice_by_model(name, words)):
                    self._env.by_model[name] = choice
        for name in self._expander.unset if certain else ():
            if self.stops_at_unset:
                self._note(fatal, f"${name} is not set, which stops the launcher. {self._remedy}")
            else:
                self._note(warn, f"${name} is not set, and reads as empty. {self._remedy}")
        for name in self._expander.refused if certain else ():
            self._note(fatal, f"${name} is required, and is not set. {self._remedy}")
        if self._at.layer is Layer.RUN_FILE:
            self.wanted.update(self._expander.unset, self._expander.refused)
        self._variables.before.clear()
        self._expander.unset.clear()
        self._expander.refused.clear()

    @property
    def _remedy(self) -> str:
        where = "above this line" if self._at.layer is Layer.RUN_FILE else f"in {self._env.path}"
        return f"Export it, or set it {where}."

    def _note_change(self, name: str, before: str | None, line: str, certain: bool) -> None:
        earlier = self._env.origins.get(name, self._at)
        self._env.origins[name] = self._at
        self._reasons[name] = f"its value on {line} is known only once the file runs"
        if not certain:
            self._variables[name] = UNKNOWN
            self._reasons[name] = f"{line} sets it only under a condition"
        elif self._at.layer is Layer.TEMPLATE and self._is_inherited(name):
            self._env.origins[name] = Origin(Layer.TEMPLATE, f"the environment, over {self._at.where}")
        elif before and earlier.layer < self._at.layer and not _extends(self._variables.get(name), before):
            self._note(
                warn,
                f"{name} overwrites the value from {earlier.where}, as templates are read last. "
                f'For a default, write : "${{{name}:=value}}".',
            )

    def _is_inherited(self, name: str) -> bool:
        is_new = self._variables.before[name] is None
        return is_new and name in os.environ and self._variables.get(name) == os.environ[name]

    def _run(self, words: list[str]) -> None:
        head, *rest = words
        declares = head in _DECLARATIONS
        if head == "local" and self._depth:
            return
        if program := _prefixed_program(words):
            name = head.partition("=")[0]
            self._note(warn, f"{name} is set only for the command {program!r}. If that is a slip, quote it.")
        elif head == "unset":
            self._expander.removed.update(rest)
            for name in rest:
                self._variables.unset(name)
        elif head == ":":
            for word in rest:
                self._expander.expand(word)
        elif head in ("source", "."):
            self._note(warn, "another file is sourced here, and is not read. Check the two joined as one.")
        elif declares or ASSIGNMENT.fullmatch(head):
            self._assign([word for word in rest if word[0] != "-"] if declares else words, declares)
        elif miswritten := _MISWRITTEN.match(" ".join(words[:2])):
            name = miswritten[0].rstrip(" =:")
            self._note(fatal, f"{name}: a shell would not assign this. Write NAME=value, with no spaces.")
        elif not head.isascii():
            self._note(fatal, "has a character that a shell takes for part of a command. Retype the line.")

    def _assign(self, words: list[str], declares: bool) -> None:
        name = ""
        for word in words:
            if declares and word[0] in "'\"":
                word = word[1:].replace("=", f"={word[0]}", 1)
            if match := ASSIGNMENT.fullmatch(word):
                name, append, text = match.groups()
                if text != text.strip(_ODD_CHARACTERS):
                    self._note(fatal, f"{name} has a curly quote or a no-break space. Retype it.")
                    text = "$(unreadable)"
                value = UNKNOWN if text.startswith("(") else self._expander.expand(text)
                self._variables[name] = (self._expander.lookup(name) or "" if append else "") + value
                if name == templates.MODULES:
                    self.modules = (self.modules if append else []) + self._items(text)
            elif not ((declares and word.isidentifier()) or _REDIRECTION.fullmatch(word)):
                self._note(
                    fatal,
                    f"{name or words[0].partition('=')[0]}: a space breaks this assignment. "
                    "Put a value with spaces in quotes, and leave none around '='.",
                )
                if name:
                    self._variables[name] = UNKNOWN
                return

    def _items(self, text: str) -> list[str]:
        """Those of an array, such as `(a "$B/c")`. A plain value is an array of one."""
        inner = text[1:-1] if text.startswith("(") else text
        return [self._expander.expand(word) for command in commands(inner) for word in command.words]

    def _note(self, level: Callable[[str], Finding], message: str) -> None:
        self._env.findings.append(level(f"{self._at.where}: {message}"))

    def finish(self) -> RunEnv:
        for name, value in self._variables.items():
            if UNKNOWN in value:
                self._env.unknown[name] = self._reasons.get(name, "it is known only once the file runs")
            else:
                self._env.values[name] = value
        return self._env
