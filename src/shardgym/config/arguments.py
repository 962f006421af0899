"""Checks of the arguments that several entry points share. Each raises `ShardConfigError`."""

from typing import Any

from shardgym.config.fields import is_number, is_whole, parse_bytes, shown
from shardgym.errors import ShardConfigError

# An argument's name as the caller wrote it, and its value.
Spelled = tuple[str, Any]


def either(**spellings: Any) -> Spelled:
    """The one spelling of an argument that is not None; if all are, the first."""
    given = [each for each in spellings.items() if each[1] is not None]
    if len(given) > 1:
        raise ShardConfigError(f"{' and '.join(dict(given))} are the same argument. Give only one of them.")
    return next(iter(given or spellings.items()))


def positive(name: str, value: Any, *, zero: bool = False) -> float:
    if not is_number(value) or value < 0 or (value == 0 and not zero):
        wanted = "a number, 0 or more" if zero else "a positive number"
        raise ShardConfigError(f"{name} must be {wanted}, not {shown(value)}.")
    return float(value)


def count(name: str, value: Any) -> int:
    if not is_whole(value) or int(value) < 1:
        raise ShardConfigError(f"{name} must be a whole number, 1 or more, not {shown(value)}.")
    return int(value)


def size(name: str, value: Any, *, zero: bool = False) -> int:
    """Bytes, from a number or a text such as `4GiB`."""
    try:
        amount = parse_bytes(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ShardConfigError(f"{name}: {error}.") from None
    return int(positive(name, amount, zero=zero))
