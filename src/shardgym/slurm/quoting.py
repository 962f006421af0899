"""Quoting for bash and for `#SBATCH` lines. `shlex.quote` is right for bash, but fails shellcheck."""

import os
import re

_BARE = re.compile(r"[\w./:@%+=-]+", re.ASCII)
_KEYWORDS = ("do", "done", "then", "else", "elif", "fi", "esac")
_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t"}


def quote(text: str) -> str:
    """One word of bash, on one line, that stands for exactly this text."""
    if _BARE.fullmatch(text) and text not in _KEYWORDS and not text.startswith("="):
        return text
    if text.isascii() and text.isprintable() and not set(text) & set("'$`\\~"):
        return f"'{text}'"
    return f"$'{''.join(map(_escape, text))}'"


def _escape(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isalnum() or " " <= character <= "~":
        return character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def directive(option: str) -> str:
    """The `#SBATCH` line for `--name` or `--name=value`."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w./:@%+=,-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"
