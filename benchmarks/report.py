"""Put measured figures into the tables and the chart of docs/performance.md."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import COLUMNS, Comparison
from benchmarks.vector import SWEEP, break_even_ms, sweep_points

# A table stands between a comment that lists its suites and one that ends it.
_TABLE = re.compile(r"(<!-- table: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_WIN, _LOSS = "#2a7ab0", "#d1603d"


def write_tables(results: Mapping[str, Sequence[Comparison]], docs: Path) -> None:
    def table(match: re.Match[str]) -> str:
        if not results.keys() >= set(match[2].split()):
            return match[0]
        shown = [each for name in match[2].split() for each in results[name] if not _is_sweep(each)]
        rows = [COLUMNS, ["---"] * len(COLUMNS), *(each.cells() for each in shown)]
        return match[1] + "".join(f"| {' | '.join(row)} |\n" for row in rows) + match[3]

    page = docs / "performance.md"
    page.write_text(_TABLE.sub(table, page.read_text()))


def write_chart(results: Mapping[str, Sequence[Comparison]], docs: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardgym", "font.size": 9}):
        chart(results).savefig(docs / "performance.svg", metadata={"Date": None, "Creator": None})


def chart(results: Mapping[str, Sequence[Comparison]]) -> Figure:
    figure = Figure(figsize=(11, 14), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[4, 1])
    speeds = [
        each for suite in results.values() for each in suite if not each.at_most and not _is_sweep(each)
    ]
    _bars(top.subplots(), speeds)
    _curve(bottom.subplots(), sweep_points(results["vector"]))
    return figure


def _is_sweep(comparison: Comparison) -> bool:
    return comparison.name.startswith(SWEEP)


def _bars(axes: Axes, speeds: Sequence[Comparison]) -> None:
    for place, each in enumerate(speeds):
        axes.barh(place, each.ratio - 1, left=1, color=_WIN if each.ratio >= 1 else _LOSS)
        axes.plot([min(each.ratios), max(each.ratios)], [place, place], color="0.6", linewidth=1)
        axes.text(1.1 * max(*each.ratios, each.target or 1), place, f"{each.ratio:.3g}", va="center")
        if each.target is not None:
            axes.plot(each.target, place, "k|", markersize=13, markeredgewidth=2)
    axes.set_yticks(range(len(speeds)), [f"{e.name} / {e.beside}".replace("`", "") for e in speeds])
    axes.set(xscale="log", xlabel="Our speed over theirs. Grey: range of rounds. Black: target")
    axes.set(ylim=(len(speeds), -1), xlim=(None, 3 * max(max(each.ratios) for each in speeds)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.5)


def _curve(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    axes.plot(*zip(*points, strict=True), "o-", color=_WIN)
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set(xscale="log", xlabel="SyncVectorEnv's time for one step of 64 envs (ms)")
    axes.set(ylabel="Our speed over its", title="Remote stepping, 2 replicas")
    axes.xaxis.set_major_formatter("{x:g}")
    if (even := break_even_ms(points)) is not None:
        axes.axvline(even, color=_LOSS, linestyle="--", label=f"Breaks even at {even:.2g} ms")
        axes.legend(loc="lower right")
