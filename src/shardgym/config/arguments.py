"""Checks of the arguments that several entry points share. Each raises `ShardConfigError`."""

import numbers
from typing import Any

from shardgym.config.fields import is_number, parse_bytes, shown
from shardgym.errors import ShardConfigError


def positive(name: str, value: Any, *, zero: bool = False) -> float:
    if not is_number(value) or value < 0 or (value == 0 and not zero):
        wanted = "a number, 0 or more" if zero else "a positive number"
        raise ShardConfigError(f"{name} must be {wanted}, not {shown(value)}.")
    return float(value)


def count(name: str, value: Any) -> int:
    if not is_number(value) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ShardConfigError(f"{name} must be a whole number, 1 or more, not {shown(value)}.")
    return int(value)


def size(name: str, value: Any, *, zero: bool = False) -> int:
    """Bytes, from a number or a text such as `4GiB`."""
    try:
        amount = parse_bytes(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ShardConfigError(f"{name}: {error}.") from None
    return int(positive(name, amount, zero=zero))
