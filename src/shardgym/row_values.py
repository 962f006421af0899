"""The values of rows that have been in a table.

A table gives each row the keys of all the others. pandas fills the gaps with NaN, None, `NA` or `NaT`, and turns a
column of whole numbers into floats to do so. None of this imports pandas or NumPy.
"""

import base64
import datetime
import decimal
import numbers
import uuid
from collections.abc import Mapping
from typing import Any

#: Where a sample of a verl data set has its row, within `extra_info`, and where one of a TRL data set has.
VERL_ROW = "gym_row"
TRL_ROW = "shardgym_row"

_NEVER_ABSENT = frozenset({str, dict, list, int, bool})


def is_absent(value: Any) -> bool:
    if value is None or type(value) in _NEVER_ABSENT:
        return value is None
    if isinstance(value, numbers.Real):
        return bool(value != value)
    return type(value).__name__ in ("NAType", "NaTType")


def given(row: Mapping[str, Any], key: str) -> Any:
    """The row's value, or None if it is absent."""
    return None if is_absent(value := row.get(key)) else value


def present(row: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy with no absent value. What is nested stays as it is."""
    return {key: value for key, value in row.items() if not is_absent(value)}


def whole(value: Any) -> Any:
    """For a key that counts: 3.0 is 3. From 2**53 on, a float may have lost the number's last digits."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def jsonable(value: Any) -> Any:
    """A `default` for `json.dumps`. Raises `TypeError`."""
    if is_absent(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):  # NumPy and torch.
        return value.tolist()
    raise TypeError(f"A row must be JSON, and this one holds a {type(value).__name__}.")


def unfilled(value: Any) -> Any:
    """Plain lists and dicts with no absent value, for an array that pandas has made of a list of structs."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: unfilled(item) for key, item in present(value).items()}
    return list(map(unfilled, value)) if isinstance(value, list) else value
