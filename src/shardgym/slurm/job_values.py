"""The kinds of value that a job file has at several levels."""

import math
import re

from shardgym.config.fields import Section, shown

# A group's name is a Ray label value, and all names become parts of file names.
NAME = (
    r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?",
    "up to 63 letters, digits, '_', '.' or '-', with a letter or digit at each end",
)
WORD = (r"[\w.,:@+/-]+", "one word, with no space or quote")
_OPTION = re.compile(r"--([a-z][a-z-]*)(=.+)?")
_MEMORY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([mgt])(i?b|i)?\s*", re.IGNORECASE | re.ASCII)


def word(section: Section, key: str, form: tuple[str, str]) -> str | None:
    """Text of a given form. YAML reads an account such as 1234 as a number, which is as good."""
    value = section.values.get(key)
    if value is None:
        return None
    pattern, wanted = form
    if type(value) in (str, int) and re.fullmatch(pattern, str(value).strip(), re.ASCII):
        return str(value).strip()
    section.note(key, f"must be {wanted}, not {shown(value)}.")
    return None


def memory_mib(section: Section) -> int | None:
    """In powers of 1024, as Slurm counts. It reads a bare number as megabytes, and Ray as bytes."""
    value = section.values.get("memory")
    match = _MEMORY.fullmatch(value) if isinstance(value, str) else None
    if match and float(match[1]) > 0:
        return math.ceil(float(match[1]) * (1 << 10 * "mgt".index(match[2].lower())))
    if value is not None:
        section.note("memory", f"must be a size with a unit, such as 512M or 16G, not {shown(value)}.")
    return None


def long_options(section: Section, key: str, example: str) -> tuple[str, ...]:
    options = section.texts(key)
    for position, option in enumerate(options):
        if not (_OPTION.fullmatch(option) and option.isprintable()):
            section.note(f"{key}[{position}]", f"must be one long option, such as {example}.")
    return options
