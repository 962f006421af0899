"""The summary that `shardgym run` ends with, and that `shardgym show` repeats."""

import json
import math
import shlex
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardgym.cli.check import print_text
from shardgym.cli.output_meta import metrics_path
from shardgym.cli.records import Record, reward_in, route_of
from shardgym.cli.run_data import Selection
from shardgym.cli.tally import COLUMNS, Tally
from shardgym.terminal import for_a_terminal

PASS_REWARD = 1.0
_MOST_KS = 5


def pass_at_k(scored: int, passed: int, k: int) -> float:
    """The unbiased estimate of the chance that any of `k` rollouts passes, from `scored >= k` of them."""
    return 1.0 - math.comb(scored - passed, k) / math.comb(scored, k)


@dataclass
class _Scores:
    """`rows` counts rows by how many of their rollouts were scored, and how many of those passed."""

    tally: Tally = field(default_factory=Tally)
    rows: Counter[tuple[int, int]] = field(default_factory=Counter)

    def pass_cell(self, k: int) -> str:
        """A row with fewer than `k` scored rollouts says nothing of `k`, and is left out, as Gym does."""
        usable = {pair: count for pair, count in self.rows.items() if pair[0] >= k}
        if not (total := sum(usable.values())):
            return "-"
        mean = math.fsum(pass_at_k(*pair, k) * count for pair, count in usable.items()) / total
        return f"{mean:.3f}" + f" ({total})" * (total < self.rows.total())


class Summary:
    """Takes records in any order. `shards` has the shard of each route that has a value."""

    def __init__(self, selection: Selection | None, pass_reward: float = PASS_REWARD) -> None:
        self.rollouts = self.failed = 0
        self.shards: dict[str, str | None] = {}
        self._selection = selection
        self._pass_reward = pass_reward
        self._checksum = 0
        self._first_failed: int | None = None
        self._scores: defaultdict[tuple[str, int], _Scores] = defaultdict(_Scores)  # By route and file.
        self._open: dict[tuple[str, int, int], tuple[int, int, int]] = {}
        self._repeats = selection.repeats if selection else 1

    def add(self, record: Record) -> None:
        route, index, reward = route_of(record), record["index"], reward_in(record)
        scores = self._scores[route, record["file"]]
        self.rollouts += 1
        self._checksum += zlib.crc32(f"{index} {record['ok']} {reward}".encode())
        self._repeats = max(self._repeats, record["repeat"] + 1)
        if record["ok"]:
            scores.tally.add_value(record["value"])
            self.shards[route] = record["shard"]
        else:
            scores.tally.add_failure(record["failure"]["kind"])
            self.failed += 1
            self._first_failed = index if self._first_failed is None else min(index, self._first_failed)
        key = route, record["file"], record["row"]
        seen, scored, passed = self._open.pop(key, (0, 0, 0))
        if reward is not None:
            scored, passed = scored + 1, passed + (reward >= self._pass_reward)
        if self._selection is not None and seen + 1 == self._selection.repeats:
            scores.rows[scored, passed] += 1
        else:
            self._open[key] = seen + 1, scored, passed

    @property
    def stamp(self) -> str:
        """Differs between outputs with other rollouts or rewards, whatever the order of their lines."""
        return f"{self.rollouts}-{self._checksum:x}"

    def current(self, aggregated: Any) -> dict[str, dict[str, Any]] | None:
        """By route, the aggregate metrics of a meta file. None unless they are of these very rollouts."""
        if not isinstance(aggregated, dict) or aggregated.get("of") != self.stamp:
            return None
        routes = aggregated.get("routes")
        fits = isinstance(routes, dict) and all(
            isinstance(each, dict) and ("failure" in each or isinstance(each.get("key_metrics"), dict))
            for each in routes.values()
        )
        return routes if fits else None

    def print(self, output: Path, aggregated: Any) -> None:
        """`aggregated` is what the meta file has under `aggregate_metrics`."""
        while self._open:
            (route, file, _), (_, scored, passed) = self._open.popitem()
            self._scores[route, file].rows[scored, passed] += 1
        lines = list(self._lines())
        _print_table(["Route", "Rollouts", *COLUMNS[1:]], [[name, *s.tally.cells()] for name, s in lines])
        if any(scores.tally.rewarded for _, scores in lines):
            self._print_passes(lines)
        if (routes := self.current(aggregated)) is not None:
            _print_metrics(routes, output)
        elif aggregated is not None:
            say(
                "The output has changed since NeMo Gym's metrics were taken. `shardgym run --resume` renews them."
            )
        if self._first_failed is not None:
            say(
                f"{self.failed} of {self.rollouts} rollouts failed. They count neither as right nor as wrong.\n"
                f"See the first: shardgym show {shlex.quote(str(output))} --index {self._first_failed}"
            )
        if self._selection is not None and self.rollouts < self._selection.rollouts:
            say(
                f"Unfinished: this is {self.rollouts} of {self._selection.rollouts} rollouts, "
                "and quick ones come first. `shardgym run --resume` runs the rest."
            )

    def _print_passes(self, lines: list[tuple[str, _Scores]]) -> None:
        powers = [2**n for n in range(1, self._repeats.bit_length()) if 2**n < self._repeats]
        ks = sorted({1, *powers[2 - _MOST_KS :], self._repeats})
        cells = [[name, str(s.rows.total()), *map(s.pass_cell, ks)] for name, s in lines]
        _print_table(["Route", "Rows", *(f"pass@{k}" for k in ks)], cells)
        say(f"A pass is a reward of {self._pass_reward:g} or more.")
        if any(cell.endswith(")") for row in cells for cell in row[2:]):
            say("(n): only n rows have k scored rollouts, and the others are left out.")

    def _lines(self) -> Iterator[tuple[str, _Scores]]:
        """Each route, and under one that several files feed, each of those."""
        for route in sorted({route for route, _ in self._scores}):
            parts = {file: scores for (own, file), scores in self._scores.items() if own == route}
            whole = _Scores()
            for part in parts.values():
                whole.tally.add_tally(part.tally)
                whole.rows.update(part.rows)
            yield route, whole
            if len(parts) > 1:
                yield from ((f"  {self._file_name(file)}", parts[file]) for file in sorted(parts))

    def _file_name(self, number: int) -> str:
        paths = [Path(file.path or "") for file in self._selection.files] if self._selection else []
        if number >= len(paths):
            return f"file {number}"
        is_unique = [path.name for path in paths].count(paths[number].name) == 1
        return paths[number].name if is_unique else str(paths[number])


def say(text: str) -> None:
    """Print text, some of which others wrote."""
    print_text(for_a_terminal(text))


def _print_table(headers: list[str], rows: list[list[str]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers))
    for row in rows:
        table.add_row(*(Text(for_a_terminal(cell)) for cell in row))
    console = Console(highlight=False)
    with console.capture() as drawn:
        console.print(table)
    print_text(drawn.get().rstrip("\n"))


def _print_metrics(routes: Mapping[str, Mapping[str, Any]], output: Path) -> None:
    for route, found in sorted(routes.items()):
        if "failure" in found:
            say(f"\nWarning: NeMo Gym's metrics of {route} are missing: {found['failure']}")
            say(
                "No rollout is lost. `shardgym run --resume` asks for them again, "
                "unless the config has disable_aggregation: true."
            )
            continue
        failed = f", leaving out {found['failed']} that failed" if found.get("failed") else ""
        say(f"\nNeMo Gym's metrics of {route}, over {found.get('rollouts')} rollouts{failed}:")
        width = max(map(len, found["key_metrics"]), default=0)
        for name, value in found["key_metrics"].items():
            shown = (
                str(round(value, 4)) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
            )
            say(f"  {name:{width}}  {shown:.200}")
        if not found["key_metrics"]:
            say("  It names no key metric.")
    if any("failure" not in found for found in routes.values()):
        say(f"All its metrics are in {metrics_path(output)}\n")
