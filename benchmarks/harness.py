"""Interleaved runs, and the ratios that come from them.

Each benchmark module has `main(argv) -> list[Comparison]`, and ends with `show(main(sys.argv[1:]))`.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console
from rich.table import Table

T = TypeVar("T")

# `against.py` sets these two, where two processes run one benchmark in turn.
SIDE = 0
after_sample: Callable[[], None] = lambda: None  # noqa: E731


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run each contender once a round, in an order that rotates, so that drift hits all alike."""
    names = list(contenders)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(contenders[name]())
            after_sample()
    return samples


@dataclass(frozen=True)
class Comparison:
    """Our samples beside a baseline's, round by round.

    `ratio` is the median of the rounds' ratios. It is ours over theirs, or with `inverse` (for times)
    theirs over ours. It must reach `target`, or with `at_most` stay under it.
    """

    name: str
    beside: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]
    target: float | None = None
    inverse: bool = False
    at_most: bool = False

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.inverse else ours / theirs for ours, theirs in pairs]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def met(self) -> bool:
        return self.target is None or (
            self.ratio <= self.target if self.at_most else self.ratio >= self.target
        )

    def cells(self) -> list[str]:
        target = "" if self.target is None else f"{'≤' if self.at_most else '≥'} {self.target:g}"
        return [
            self.name,
            self.beside,
            f"{_figure(statistics.median(self.ours))} {self.unit}",
            f"{_figure(statistics.median(self.theirs))} {self.unit}",
            f"{self.ratio:.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})",
            target + ("" if self.met else ", missed"),
        ]


COLUMNS = ["Benchmark", "Beside", "Ours", "Theirs", "Ratio (range)", "Target"]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show(comparisons: Sequence[Comparison]) -> None:
    table = Table(*COLUMNS)
    for comparison in comparisons:
        table.add_row(*comparison.cells())
    console = Console()
    Console(width=None if console.is_terminal else 160).print(table)
