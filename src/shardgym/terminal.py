"""Showing text that others wrote, so that it cannot steer the terminal."""

import re

# Control codes but for tab and newline; the marks that reorder a line; and halves of a pair, which no encoding takes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def for_a_terminal(text: str) -> str:
    """The text with each control code spelt out, as in `\\x1b`. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
