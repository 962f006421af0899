"""Reading a trainer's `run.env`: the variables that a shell would have after sourcing it."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardgym.checks.report import Finding, fatal, warn
from shardgym.checks.trainer.shell_words import UNKNOWN, Command, Expander, ShellSyntaxError, commands
from shardgym.config.text import bad_file, decode, read_bytes, read_text

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)
_FIRST_LINE = re.compile(r"(\s*#.*\n|\s*\n)*+\s*(export\s+)?[A-Za-z_]\w*=")
_MISWRITTEN = re.compile(r"([A-Z_][A-Z0-9_.-]*)( ?=|:)|[\w.-]+=")
_REDIRECTION = re.compile(r"\d*>\S+")
_DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_BLOCK_STARTS = ("if", "for", "while", "until", "case", "{")
_BLOCK_ENDS = ("fi", "done", "esac", "}")
_IN_BLOCK = ("then", "else", "elif", "do")
_ODD_CHARACTERS = "\u00a0\u200b\u202f\u201c\u201d\u2018\u2019"


def as_switch(text: str) -> bool | None:
    """Whether a value means on or off; None if it means neither."""
    word = text.strip().lower()
    if word in ("1", "true", "yes", "y", "on"):
        return True
    return False if word in ("", "0", "false", "no", "n", "off", "null", "none") else None


@dataclass
class RunEnv:
    """`unknown` says why a variable's value cannot be told without running the file."""

    path: Path
    values: dict[str, str] = field(default_factory=dict, repr=False)
    unknown: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def is_run_env(path: str) -> bool:
    """By its name or, where that does not tell, by its first line."""
    parts = os.path.basename(path).lower().split(".")
    if parts[-1] in ("yaml", "yml", "json"):
        return False
    if "env" in parts or parts[-1] in ("sh", "bash"):
        return True
    return os.path.isfile(path) and bool(_FIRST_LINE.match(read_text(path)))


def read_run_env(path: str, overrides: Sequence[str] = ()) -> RunEnv:
    """`overrides` are `KEY=VALUE` texts that win over the file. Raises `ShardConfigError`."""
    pinned = {}
    for override in overrides:
        if not (match := _ASSIGNMENT.fullmatch(override.lstrip("+"))):
            raise bad_file(f"override {override.partition('=')[0]!r}", "must have the form KEY=VALUE.")
        pinned[match[1]] = match[3]
    env = RunEnv(Path(path))
    reader = _Reader(env, pinned)
    data = read_bytes(path)
    text = decode(data, path)
    if text.encode(errors="replace") != data:
        problem = f"{path} has CRLF line ends, a BOM or UTF-16, which a shell would read into the values."
        env.findings.append(warn(problem, "Convert it with dos2unix."))
    try:
        for command in commands(text):
            reader.take(command)
    except ShellSyntaxError as error:
        raise bad_file(f"{path}:{error.line}", str(error)) from None
    except (IndexError, RecursionError):
        raise bad_file(f"{path}:{reader.line}", "has quotes that are unbalanced or nest too deep.") from None
    return reader.finish()


def _prefixed_program(words: list[str]) -> str | None:
    """The program of a line such as `CUDA_VISIBLE_DEVICES=0 python train.py`."""
    program = next((word for word in words if not _ASSIGNMENT.fullmatch(word)), words[0])
    # `NAME= word` has the same form, and is a slip far more often.
    return program if program != words[0] and words[0][-1] != "=" and shutil.which(program) else None


class _Reader:
    def __init__(self, env: RunEnv, pinned: dict[str, str]) -> None:
        self.line = 0
        self._env = env
        self._pinned = pinned
        self._variables = dict(pinned)
        self._expander = Expander(self._variables)
        self._reasons: dict[str, str] = {}
        self._depth = 0

    def take(self, command: Command) -> None:
        words, self.line = list(command.words), command.line
        if words[:1] == ["function"]:
            del words[:2]
        while words and words[0] in (*_BLOCK_STARTS, *_BLOCK_ENDS, *_IN_BLOCK):
            word = words.pop(0)
            self._depth = max(self._depth + (word in _BLOCK_STARTS) - (word in _BLOCK_ENDS), 0)
        if not words:
            return
        certain = not self._depth and command.after not in ("&&", "||", "|", "(")
        before = dict(self._variables) if not certain else {}
        self._run(words)
        if not certain:
            for name in {*before, *self._variables}:
                if before.get(name) != self._variables.get(name):
                    self._variables[name] = UNKNOWN
                    self._reasons[name] = f"line {self.line} sets it only under a condition"
        self._variables.update(self._pinned)
        for name in self._expander.unset if certain else ():
            self._note(warn, f"${name} is not set, and reads as empty. Export it, or set it above this line.")
        for name in self._expander.refused if certain else ():
            self._note(fatal, f"${name} is required, and is not set. Export it.")
        self._expander.unset.clear()
        self._expander.refused.clear()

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
                self._variables.pop(name, None)
        elif head == ":":
            for word in rest:
                self._expander.expand(word)
        elif head in ("source", "."):
            self._note(warn, "another file is sourced here, and is not read. Check the two joined as one.")
        elif declares or _ASSIGNMENT.fullmatch(head):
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
            if match := _ASSIGNMENT.fullmatch(word):
                name, append, text = match.groups()
                if text != text.strip(_ODD_CHARACTERS):
                    self._note(fatal, f"{name} has a curly quote or a no-break space. Retype it.")
                    text = "$(unreadable)"
                value = UNKNOWN if text.startswith("(") else self._expander.expand(text)
                self._variables[name] = (self._expander.lookup(name) or "" if append else "") + value
                self._reasons[name] = f"its value on line {self.line} is known only once the file runs"
            elif not ((declares and word.isidentifier()) or _REDIRECTION.fullmatch(word)):
                self._note(
                    fatal,
                    f"{name or words[0].partition('=')[0]}: a space breaks this assignment. "
                    "Put a value with spaces in quotes, and leave none around '='.",
                )
                if name:
                    self._variables[name] = UNKNOWN
                return

    def _note(self, level: Callable[[str], Finding], message: str) -> None:
        self._env.findings.append(level(f"{self._env.path}:{self.line}: {message}"))

    def finish(self) -> RunEnv:
        for name, value in self._variables.items():
            if UNKNOWN in value:
                self._env.unknown[name] = self._reasons.get(name, "it is known only once the file runs")
            else:
                self._env.values[name] = value
        return self._env
