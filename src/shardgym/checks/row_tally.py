"""Where the rows of a data set would go."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.backends.routing import NoRouteError, Router
from shardgym.checks.job import DataLike
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.rows import read_rows

_MOST_CAUSES = 20
_OTHER_CAUSES = "They name further routes that no shard hosts. Correct the rows, or add shards."


@dataclass
class RowTally:
    """`routed` counts rows by shard and route. `broken` is why reading stopped early, if it did."""

    source: str
    routed: Counter[tuple[str, str]] = field(default_factory=Counter)
    unroutable: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    broken: tuple[ConfigProblem, ...] = ()

    def problems(self) -> list[ConfigProblem]:
        unroutable = [
            ConfigProblem(
                self.source,
                f"{count:,} {'row has' if count == 1 else 'rows have'} no home, "
                f"first at {self.first[cause]}. {cause}",
            )
            for cause, count in self.unroutable.items()
        ]
        empty = [ConfigProblem(self.source, "has no rows. Check that this is the right data.")]
        return [*unroutable, *self.broken] or ([] if self.routed else empty)


def tally_rows(data: DataLike, router: Router, route: str | None = None) -> RowTally:
    is_file = isinstance(data, str | os.PathLike)
    tally = RowTally(str(data) if is_file else "data")
    # Saying why a row has no home costs far more than reading it.
    causes: dict[str, str] = {}
    try:
        for number, row in _numbered(data):
            if (names := _names(row)) not in causes:
                try:
                    tally.routed[router.find(row, route)] += 1
                    continue
                except NoRouteError as error:
                    listed = str(error) in tally.first or len(tally.first) < _MOST_CAUSES
                    causes[names] = str(error) if listed else _OTHER_CAUSES
            tally.unroutable[causes[names]] += 1
            tally.first.setdefault(causes[names], f"{'line' if is_file else 'index'} {number}")
    except ShardConfigError as error:
        tally.broken = error.problems
    return tally


def _numbered(data: DataLike) -> Iterator[tuple[int, Any]]:
    return read_rows(data) if isinstance(data, str | os.PathLike) else enumerate(data)


def _names(row: Any) -> str:
    """Equal for rows that are routed alike."""
    if not isinstance(row, Mapping):
        return ""
    task = row.get("task_id")
    taskset = (
        ("taskset" in task, task.get("taskset"))
        if isinstance(task, Mapping) and "task_input" in row
        else None
    )
    return repr((taskset, row.get("agent_ref"), row.get("task_source")))
