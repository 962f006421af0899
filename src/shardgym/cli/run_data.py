"""The data of `shardgym run`: its files, and which rollouts are asked of them.

Rows are numbered through all files, whatever the limit, and a rollout's index is `row * repeats + repeat`.
So a larger limit only adds rollouts, and gives none another index.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from shardgym.backends.routing import RoutedRow
from shardgym.errors import ShardConfigError
from shardgym.rows import placed_rows

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DataFile:
    """`sha256` is of the rows themselves, so that compressing the file or changing its line ends is no change."""

    path: str | None
    route: str | None
    rows: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Selection:
    """Of each file the first `limit` rows, each `repeats` times. `group_size` rollouts stay together."""

    files: tuple[DataFile, ...]
    repeats: int = 1
    limit: int | None = None
    group_size: int = 1

    @cached_property
    def spans(self) -> list[range]:
        """The numbers of the rows that are asked for, by file."""
        starts = itertools.accumulate((file.rows for file in self.files), initial=0)
        return [
            range(start, start + min(file.rows, self.limit or file.rows))
            for start, file in zip(starts, self.files, strict=False)
        ]

    @property
    def rollouts(self) -> int:
        return sum(map(len, self.spans)) * self.repeats

    def file_of(self, index: int) -> int | None:
        """The position of the file that this rollout is from. None if it is not asked for."""
        row = index // self.repeats
        return next((number for number, span in enumerate(self.spans) if row in span), None)

    def group_length(self, index: int) -> int:
        """Of this rollout's group. Only the very last may be short."""
        end = self.spans[-1].stop * self.repeats
        return min(self.group_size, end - index // self.group_size * self.group_size)


def given_files(paths: Sequence[Path], routes: Sequence[str]) -> list[tuple[Path, str | None]]:
    """Pairs each `--data` with its `--route`. Raises `ShardConfigError`."""
    if not paths:
        raise ShardConfigError("There is no data. Pass a file of rows with --data.")
    # One route for all would be a guess, and a valid but wrong agent gives reward 0 without a sign.
    if routes and len(routes) != len(paths):
        raise ShardConfigError(
            f"There are {len(paths)} --data and {len(routes)} --route. Give one --route for each --data, in the "
            "same order. For a file whose rows name their own, that is --route ''."
        )
    pairs = [(path, route or None) for path, route in itertools.zip_longest(paths, routes)]
    known = [(os.path.realpath(path), route) for path, route in pairs]
    for position, (path, _) in enumerate(pairs):
        if known[position] in known[:position]:
            raise ShardConfigError(f"--data {path} is given twice. To run its rows again, pass --repeats.")
    return pairs


def routed_rows(path: Path | str, route: str | None, limit: int | None) -> Iterator[tuple[str, RoutedRow]]:
    """A file's first rows, each with its place in words."""
    for place, row in itertools.islice(placed_rows(path), limit):
        yield f"{path}, {place}", RoutedRow(row, route)


def fingerprint(path: Path, route: str | None = None) -> DataFile:
    """Reads the whole file. Raises `ShardConfigError` that names a broken row."""
    return _read(path, route, hashlib.sha256())


def _read(path: Path, route: str | None, whole: "hashlib._Hash") -> DataFile:
    # Reading a folder gives its own advice.
    if os.path.exists(path) and not (path.is_file() or path.is_dir()):
        raise ShardConfigError(
            f"{path} must be a plain file, as it is read more than once. Save the rows first."
        )
    own, count = hashlib.sha256(), 0
    for _, row in placed_rows(path, logger.warning):
        own.update(line := json.dumps(row, sort_keys=True).encode() + b"\n")
        whole.update(line)
        count += 1
    if not count:
        raise ShardConfigError(f"{path} holds no row. Check that this is the right data.")
    return DataFile(str(path.absolute()), route, count, own.hexdigest())


class RunData:
    """Reads each file to its end. Raises `ShardConfigError`.

    `input` is the count and the hash of all files as if they were one. Its count is multiplied by `repeats`, so
    that version 0.1, which would take each index for a row, refuses to resume such an output.
    """

    def __init__(
        self, given: Sequence[tuple[Path, str | None]], repeats: int, limit: int | None, group_size: int
    ) -> None:
        self._given = given
        whole = hashlib.sha256()
        files = tuple(_read(path, route, whole) for path, route in given)
        self._stamps = [_stamp(path) for path, _ in given]
        self.input = {"rows": sum(file.rows for file in files) * repeats, "sha256": whole.hexdigest()}
        self.selection = Selection(files, repeats, limit, max(group_size, repeats))
        if limit is not None and limit % group_size:
            raise ShardConfigError(
                f"--limit {limit} would cut a group of {group_size} rows. Use a multiple of --group-size."
            )
        for (path, _), file in zip(given[:-1], files, strict=False):
            if file.rows % group_size:
                raise ShardConfigError(
                    f"{path} has {file.rows} rows, so a group of {group_size} would reach into the next file. "
                    "Change --group-size, or put that file last."
                )

    def placed_rows(self) -> Iterator[tuple[str, Any]]:
        for (path, route), span in zip(self._given, self.selection.spans, strict=True):
            yield from routed_rows(path, route, len(span))

    def numbered_rows(self) -> Iterator[tuple[int, RoutedRow]]:
        for (path, route), span in zip(self._given, self.selection.spans, strict=True):
            for number, (_, row) in zip(span, routed_rows(path, route, len(span)), strict=False):
                yield number, row

    def changed(self) -> list[Path]:
        """The files that have been written to since they were read."""
        return [path for (path, _), was in zip(self._given, self._stamps, strict=True) if _stamp(path) != was]


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
