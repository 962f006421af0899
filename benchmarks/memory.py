"""The driver's peak memory, and how it grows with ten times the rows.

Its heap is what it has resident and shares with no other process. The rest is mostly pages of Ray's object store
that rows have passed through, which the driver neither owns nor frees.
"""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import Comparison

MOST_GROWTH = 1.1


class Peak(NamedTuple):
    """In MB."""

    resident: float
    heap: float


@contextlib.contextmanager
def printing_peak() -> Iterator[None]:
    """Sample this process while the block runs, and then print its `Peak` for `peak_of`."""
    resident, heap, process, over = 0, 0, psutil.Process(), threading.Event()

    def watch() -> None:
        nonlocal resident, heap
        while not over.wait(0.01):
            now = process.memory_info()
            resident, heap = max(resident, now.rss), max(heap, now.rss - now.shared)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
    print(resident / 1e6, heap / 1e6)


def peak_of(script: str, env: Mapping[str, str] | None = None) -> Peak:
    """Run a script that uses `printing_peak` in a driver of its own, so that no earlier run counts."""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, **(env or {})}, cwd=Path(__file__).parents[1]
    )
    return Peak(*map(float, printed.split()[-2:]))


def growth(rows: int, few: Sequence[Peak], many: Sequence[Peak], where: str = "") -> list[Comparison]:
    """From the peaks with `rows` rows, and with ten times as many."""
    (resident, heap), (more_resident, more_heap) = zip(*few, strict=True), zip(*many, strict=True)
    case, beside = f"{where}, {10 * rows:,} rows", f"{rows:,} rows"
    return [
        Comparison(f"The driver's own heap{case}", beside, "MB", more_heap, heap, MOST_GROWTH, at_most=True),
        Comparison(f"The driver's peak memory{case}", beside, "MB", more_resident, resident, at_most=True),
    ]
