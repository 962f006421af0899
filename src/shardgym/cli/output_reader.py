"""Reading an output that may be unfinished, torn or still being written. It takes no lock, and changes nothing."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardgym.cli.output_meta import meta_path, read_meta
from shardgym.cli.records import IndexSet, Record, checked
from shardgym.cli.run_data import DataFile, Selection, fingerprint
from shardgym.errors import ShardConfigError, bad_file
from shardgym.rows import read_rows, salvaged_rows

_MOST_LINES_NAMED = 5


class StoredOutput:
    """`selection` is what was asked of the run, or None if its meta file is lost. Raises `ShardConfigError`."""

    def __init__(self, path: Path) -> None:
        if not os.path.isfile(path):
            what = "is no plain file" if os.path.exists(path) else "does not exist, or is out of reach"
            raise bad_file(path, f"{what}. Give the file that `shardgym run --output` named.")
        self.path = path
        found = read_meta(path)
        self.meta: dict[str, Any] = found[0] if found else {}
        self.selection: Selection | None = found[1] if found else None
        self._skipped = 0
        self._named: list[int] = []

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each rollout once, with its line number. What else the file holds is counted for `doubts`."""
        self._skipped, self._named = 0, []
        seen, is_empty = IndexSet(), True
        for line, row in salvaged_rows(self.path, self._skip):
            if (record := checked(row)) is None or record["index"] in seen:
                self._skip(line)
            else:
                seen.add(record["index"])
                is_empty = False
                yield line, record
        # A run that was killed in its first write leaves one torn line.
        if is_empty and self._skipped > (self.selection is not None):
            raise bad_file(
                self.path,
                "is no output of `shardgym run`: no line of it is a whole object with an integer index, ok, "
                "and a value or a failure. Give the file that --output named.",
            )

    def _skip(self, line: int) -> None:
        self._skipped += 1
        if len(self._named) < _MOST_LINES_NAMED:
            self._named.append(line)

    def doubts(self) -> list[str]:
        """What a reader of all `records` should be told."""
        said = []
        if self.selection is None:
            said.append(f"{meta_path(self.path)} is missing or broken, so the output may be unfinished.")
        if self._skipped:
            more = self._skipped - len(self._named)
            lines = ", ".join(map(str, self._named)) + f" and {more} more" * (more > 0)
            said.append(f"Left out as torn, broken or repeated: line{'s' * (self._skipped > 1)} {lines}.")
        return said

    def source(self, file: DataFile) -> Path | None:
        """Where a data file is, if it still has the rows that were run. It may have moved with the output."""
        places = (Path(file.path), self.path.with_name(Path(file.path).name)) if file.path else ()
        for path in dict.fromkeys(places):
            try:
                if path.is_file() and fingerprint(path).sha256 == file.sha256:
                    return path
            except (ShardConfigError, OSError):
                continue
        return None

    def row_of(self, record: Record) -> dict[str, Any] | None:
        """The row that a rollout was run on. None if its data is gone or has changed."""
        if self.selection is None or (number := self.selection.file_of(record["index"])) is None:
            return None
        if (path := self.source(self.selection.files[number])) is None:
            return None
        position = record["index"] // self.selection.repeats - self.selection.spans[number].start
        return next((row for _, row in itertools.islice(read_rows(path), position, None)), None)
