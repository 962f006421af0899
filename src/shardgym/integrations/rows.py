"""Rows for a trainer's data set. There each is JSON text, since Arrow would give it the keys of all the others."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from shardgym.config.fields import shown
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.row_values import given, jsonable
from shardgym.rows import placed_rows
from shardgym.tables import check_table

logger = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Sample = dict[str, Any]


def samples_of(rows: Rows, convert: Callable[[dict[str, Any], str], Sample]) -> list[Sample]:
    """`convert(row, its JSON)` for each. Raises `ShardConfigError`, with the row for which that raised `ValueError`."""
    samples = []
    for where, row in _named(rows):
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"it is {shown(row)}, and a row is a mapping.")
            text = json.dumps(dict(row), ensure_ascii=False, default=jsonable)
            plain = json.loads(text.encode())
            samples.append(convert({key: given(plain, key) for key in plain}, text))
        except UnicodeEncodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end]
            problem = f"has half of a character, at the end of {near!r}, which no tokenizer takes. Remove it."
            raise ShardConfigError([ConfigProblem(where, problem)]) from None
        except (TypeError, ValueError) as error:
            raise ShardConfigError([ConfigProblem(where, f"cannot go into a data set: {error}")]) from None
    if not samples:
        raise ShardConfigError("There are no rows to train on.")
    return samples


def _named(rows: Rows) -> Iterator[tuple[str, Any]]:
    if isinstance(rows, str | os.PathLike):
        return ((f"{rows}, {place}", row) for place, row in placed_rows(rows, logger.warning))
    check_table("rows", rows)
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise ShardConfigError(f"rows must be a list of rows or the path of a file, not {shown(rows)}.")
    return ((f"row {index}", row) for index, row in enumerate(rows))
