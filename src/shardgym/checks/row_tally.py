"""Where the rows of a data set would go."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardgym.backends.routing import NoRouteError, RoutedRow, Router, taskset_of
from shardgym.checks.job import DataLike
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.row_values import given
from shardgym.rows import placed_rows
from shardgym.tables import check_table

_MOST_CAUSES = 20
_OTHER_CAUSES = "They name further routes that no shard hosts. Correct the rows, or add shards."
_GIVE_A_PROMPT = (
    'NeMo Gym refuses such a row. Give it "responses_create_params": {"input": [its messages]}, as an object and '
    "not as text."
)


@dataclass(frozen=True)
class PlacedRows:
    """Rows that each come with their place in words, as those of several files do."""

    pairs: Iterable[tuple[str, Any]]

    def __iter__(self) -> Iterator[Any]:
        return (row for _, row in self.pairs)


@dataclass
class RowTally:
    """`routed` counts rows by shard and route. `broken` is why reading stopped early, if it did.

    `promptless` counts the routed rows that NeMo Gym would refuse. `doubts` say what may have been misread.
    """

    source: str
    routed: Counter[tuple[str, str]] = field(default_factory=Counter)
    unroutable: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    broken: tuple[ConfigProblem, ...] = ()
    promptless: int = 0
    first_promptless: str = ""
    doubts: list[str] = field(default_factory=list)

    def problems(self) -> list[ConfigProblem]:
        bad = [
            self._lack(count, "home", self.first[cause], cause) for cause, count in self.unroutable.items()
        ]
        if self.promptless:
            what = "responses_create_params.input"
            bad.append(self._lack(self.promptless, what, self.first_promptless, _GIVE_A_PROMPT))
        empty = [ConfigProblem(self.source, "has no rows. Check that this is the right data.")]
        return [*bad, *self.broken] or ([] if self.routed else empty)

    def _lack(self, count: int, what: str, first: str, remedy: str) -> ConfigProblem:
        rows = f"{count:,} {'row has' if count == 1 else 'rows have'}"
        return ConfigProblem(self.source, f"{rows} no {what}, first at {first}. {remedy}")


def tally_rows(
    data: DataLike, router: Router, route: str | None = None, prompted: Collection[tuple[str, str]] = ()
) -> RowTally:
    """`prompted` has each shard and route whose rows must hold a request for NeMo Gym."""
    tally = RowTally(str(data) if isinstance(data, str | os.PathLike) else "data")
    # Saying why a row has no home costs far more than reading it.
    causes: dict[str, str] = {}
    try:
        for place, row in _placed(data, tally):
            if (names := _names(row)) not in causes:
                try:
                    tally.routed[found := router.find(row, route)] += 1
                    if found in prompted and not _has_prompt(row):
                        tally.promptless += 1
                        tally.first_promptless = tally.first_promptless or place
                    continue
                except NoRouteError as error:
                    listed = str(error) in tally.first or len(tally.first) < _MOST_CAUSES
                    causes[names] = str(error) if listed else _OTHER_CAUSES
            tally.unroutable[causes[names]] += 1
            tally.first.setdefault(causes[names], place)
    except ShardConfigError as error:
        tally.broken = error.problems
    return tally


def _placed(data: DataLike, tally: RowTally) -> Iterator[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        return placed_rows(data, tally.doubts.append)
    if isinstance(data, PlacedRows):
        return iter(data.pairs)
    check_table("data", data, tally.doubts.append)
    return ((f"index {index}", row) for index, row in enumerate(data))


def _has_prompt(row: Any) -> bool:
    holder = row["task_input"] if isinstance(row, Mapping) and taskset_of(row) is not None else row
    params = holder.get("responses_create_params") if isinstance(holder, Mapping) else None
    return isinstance(params, Mapping) and given(params, "input") is not None


def _names(row: Any) -> str:
    """Equal for rows that are routed alike."""
    if not isinstance(row, Mapping):
        return ""
    own = row.route if isinstance(row, RoutedRow) else None
    return repr((taskset_of(row), row.get("agent_ref"), row.get("task_source"), own))
