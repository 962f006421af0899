"""Typed reading of one mapping in a config. A bad value is noted, and reading goes on.

Not pydantic, which would make the parser's import five times slower.
"""

import difflib
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from shardgym.errors import ConfigProblem

D = TypeVar("D")

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def is_whole(value: object) -> bool:
    """Whether this is an int, NumPy's too. A bool is not."""
    return is_number(value) and isinstance(value, numbers.Integral)


def parse_bytes(text: str) -> int:
    """Read a size such as `4GiB` (powers of 1024) or `500MB` (powers of 1000). Raises `ValueError`."""
    match = _SIZE.fullmatch(text)
    if not match or text.strip()[-1].isdigit():
        raise ValueError(f"{text!r} is not a size; write a number of bytes, or a text such as '4GiB'")
    amount, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(amount) * (1024 if binary else 1000) ** power)


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, with a space before it; or nothing."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def is_number(value: object) -> bool:
    """Whether this is a finite int or float, NumPy's too. A bool is not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    number: Any = value
    return bool(abs(number) < 2**63) and math.isfinite(number)


def shown(value: object) -> str:
    """A value for an error message. A container's content is left out, as it may hold a secret."""
    if isinstance(value, Mapping):
        return "a mapping" if value else "an empty mapping"
    if isinstance(value, list | tuple):
        return "a list" if value else "an empty list"
    if isinstance(value, str):  # Whole or not at all: part of a secret could not be found and masked.
        return (
            f"the text {value!r}" if repr(value)[1:-1] == value[:60] else f"a text of {len(value)} characters"
        )
    return f"{value!r:.60}"


class Section:
    """One mapping and its key path. A null reads as unset, and a bad value as the default."""

    def __init__(self, values: Mapping[Any, Any], path: str, problems: list[ConfigProblem]) -> None:
        self.values = values
        self.path = path
        self.problems = problems

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def path_of(self, key: object) -> str:
        return f"{self.path}.{key}" if self.path and key != "" else f"{self.path}{key}"

    def note(self, key: object, message: str) -> None:
        problem = ConfigProblem(self.path_of(key), message)
        if problem not in self.problems:
            self.problems.append(problem)

    def _checked(self, key: str, good: bool, wanted: str, default: D) -> Any | D:
        value = self.values.get(key)
        if value is None:
            return default
        if not good:
            self.note(key, f"must be {wanted}, not {shown(value)}.")
            return default
        return value

    def require(self, key: str, remedy: str) -> None:
        if key not in self:
            self.note(key, f"is required. {remedy}")

    def reject_unknown(self, known: Collection[str], remedy: str = "") -> None:
        for key, value in self.values.items():
            if key not in known and value is not None:
                hint = did_you_mean(key, known) or f" Known keys: {', '.join(known)}."
                self.note(key, f"unknown key.{hint}{remedy}")

    def number(self, key: str, default: D, *, zero: bool = False) -> float | D:
        value: Any = self.values.get(key)
        if is_number(value) and (value >= 0 if zero else value > 0):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        return self._checked(key, False, "a number, 0 or more" if zero else "a positive number", default)

    def integer(self, key: str, default: D, *, least: int = 1, most: int | None = None) -> int | D:
        value: Any = self.values.get(key)
        good = is_whole(value)
        if good and least <= value <= (most or value):
            return int(value)
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        return self._checked(key, False, f"a whole number, {bounds}", default)

    def size(self, key: str, default: int) -> int:
        value = self.values.get(key)
        if not isinstance(value, str):
            return int(self.number(key, default))
        try:
            return parse_bytes(value)
        except ValueError as error:
            self.note(key, f"{error}.")
            return default

    def text(self, key: str, default: D) -> str | D:
        value = self.values.get(key)
        return self._checked(key, isinstance(value, str) and bool(value.strip()), "non-empty text", default)

    def choice(self, key: str, choices: Sequence[str], default: str) -> str:
        good = self.values.get(key) in choices
        return str(self._checked(key, good, f"one of {', '.join(choices)}", default))

    def items(self, key: str, *, non_empty: bool = False) -> list[Any]:
        value = self.values.get(key)
        good = isinstance(value, list) and (bool(value) or not non_empty)
        return list(self._checked(key, good, "a non-empty list" if non_empty else "a list", []))

    def texts(self, key: str, *, non_empty: bool = False) -> tuple[str, ...]:
        found = []
        for position, item in enumerate(self.items(key, non_empty=non_empty)):
            if isinstance(item, str) and item.strip():
                found.append(item)
            else:
                self.note(f"{key}[{position}]", f"must be non-empty text, not {shown(item)}.")
        return tuple(found)

    def section(self, key: str) -> "Section":
        values: Any = self._checked(key, isinstance(self.values.get(key), Mapping), "a mapping", {})
        return Section(values, self.path_of(key), self.problems)

    def sections(self, key: str) -> list["Section"]:
        """The mappings in a non-empty list."""
        found = []
        for position, item in enumerate(self.items(key, non_empty=True)):
            if isinstance(item, Mapping):
                found.append(Section(item, self.path_of(f"{key}[{position}]"), self.problems))
            else:
                self.note(f"{key}[{position}]", f"must be a mapping, not {shown(item)}.")
        return found


class Layers(Section):
    """The deep merge of several sections, later winning. A problem names the layer that set the value."""

    def __init__(self, layers: Sequence[Section]) -> None:
        merged: dict[Any, Any] = {}
        for layer in layers:
            merged = deep_merge(merged, layer.values)
        super().__init__(merged, layers[0].path, layers[0].problems)
        self._layers = layers

    def path_of(self, key: object) -> str:
        name = str(key).partition("[")[0]
        source = next((layer for layer in reversed(self._layers) if name in layer), self._layers[0])
        return source.path_of(key)

    def section(self, key: str) -> Section:
        if not super().section(key).values:
            return Section({}, self.path_of(key), self.problems)
        layers: list[Section] = []
        for layer in self._layers:
            if isinstance(layer.values.get(key), Mapping):
                layers.append(layer.section(key))
            elif key in layer.values:
                layers.clear()
        return Layers(layers)


def deep_merge(base: Mapping[Any, Any], over: Mapping[Any, Any]) -> dict[Any, Any]:
    """Mappings merge; anything else in `over`, null included, replaces. Neither input is changed."""
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        both = isinstance(value, Mapping) and isinstance(below, Mapping)
        merged[key] = deep_merge(below, value) if both else value  # type: ignore[arg-type]
    return merged
