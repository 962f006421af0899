"""What to tell a user whose rows come from a table, in which a missing key and a null look alike."""

import functools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from shardgym.errors import ShardConfigError

logger = logging.getLogger(__name__)

# In these, a null and no key mean the same.
_KNOWN = frozenset({"responses_create_params", "agent_ref", "task_id", "task_source"})
_MOST_LISTED = 5
_MOST_SAMPLED = 256

Path = tuple[str, ...]


def is_doubtful(path: Path) -> bool:
    """Whether a verifier might tell a null here from no key."""
    return _KNOWN.isdisjoint(path) and path != ("task_input",) and not path[0].startswith("_ng_")


def listed(paths: Collection[Path]) -> str:
    names = sorted(".".join(path) for path in paths)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more


@functools.lru_cache(maxsize=64)
def _log_once(message: str) -> None:
    logger.warning(message)


def check_table(name: str, rows: Any, warn: Callable[[str], None] = _log_once) -> None:
    """Raises `ShardConfigError` for a data frame or an Arrow table, whose columns would be taken for rows.

    `warn` hears of nested nulls in a sample of the rows, if these are from `datasets` or `pandas.read_parquet`.
    """
    if isinstance(rows, list):
        is_arrow = bool(rows) and _holds_array(rows[0])
    elif hasattr(rows, "columns") and hasattr(rows, "shape"):
        raise ShardConfigError(
            f"{name} is a {type(rows).__name__}, which iterates over its columns. Pass its rows: "
            '.to_dict("records") in pandas, .to_dicts() in Polars, .to_pylist() in Arrow.'
        )
    else:
        is_arrow = hasattr(rows, "features") and hasattr(rows, "num_rows")
    if not is_arrow:
        return
    sample = (rows[index] for index in range(0, len(rows), len(rows) // _MOST_SAMPLED + 1))
    if paths := {path for row in sample for path in _nulls(row, ()) if len(path) > 1 and is_doubtful(path)}:
        warn(
            f"{name}: the nulls in {listed(paths)} may be gaps that Arrow has filled in. They are passed on, and can "
            "change a reward. Keep such rows in JSON Lines, or in a JSON column."
        )


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and value.dtype == object


def _holds_array(value: Any, depth: int = 3) -> bool:
    """pandas gives each list that was in Arrow as an array."""
    if type(value) is not dict or not depth:
        return _is_array(value)
    return any(_holds_array(item, depth - 1) for item in value.values())


def _nulls(value: Any, path: Path) -> Iterator[Path]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [(*path, str(key))] if item is None else _nulls(item, (*path, str(key)))
    elif isinstance(value, list) or _is_array(value):
        for item in value:
            yield from _nulls(item, path)
