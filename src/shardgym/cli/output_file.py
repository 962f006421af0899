"""Writing the output of `shardgym run`, and resuming it."""

import codecs
import contextlib
import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from shardgym.cli.output_meta import (
    meta_of,
    meta_path,
    metrics_path,
    read_meta,
    replacing,
    set_aside_for_packed,
    why_not_resumed,
)
from shardgym.cli.records import IndexSet, Record, checked
from shardgym.cli.run_data import RunData
from shardgym.errors import ShardConfigError, ShardGymError

logger = logging.getLogger(__name__)

_FIRST_LINE = re.compile(rb'\{ *("|\Z)')
_AGGREGATED = "aggregate_metrics"
_ANEW = "Choose another output, or pass --overwrite instead."


class OutputFile:
    """Locks the file. What is in it stays untouched until `begin`."""

    def __init__(self, path: Path, data: RunData, *, resume: bool, overwrite: bool) -> None:
        self._path = path
        self._selection = data.selection
        self._meta = meta_of(data)
        self._stored_meta: dict[str, Any] = {}
        self._keep_bytes = 0
        self._lacks_newline = False
        self._created = not os.path.exists(path)
        if path.suffix == ".gz" or not (self._created or path.is_file()):
            raise ShardConfigError(
                f"The output {path} must be a plain file of JSON Lines, such as rollouts.jsonl."
            )
        if path.suffix == ".parquet":
            logger.warning("%s will hold JSON Lines, whatever its name. Prefer rollouts.jsonl.", path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise ShardConfigError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None
        try:
            self._lock()
            self.resuming = path.stat().st_size > 0 and not overwrite
            if self.resuming and not resume:
                raise ShardConfigError(
                    f"{path} exists. Pass --resume to continue it, or --overwrite to replace it."
                )
            if self.resuming:
                self._check_meta()
                self._check_form()
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShardConfigError(f"Another run is writing {self._path}. Wait for it, or end it.") from None
        except OSError:  # Some cluster file systems have no locks.
            pass

    def _check_meta(self) -> None:
        if (found := read_meta(self._path)) is None:
            raise ShardConfigError(
                f"Cannot resume {self._path}: {meta_path(self._path)} is missing or broken. {_ANEW}"
            )
        self._stored_meta, begun = found
        if why := why_not_resumed(begun, self._selection):
            raise ShardConfigError(f"Cannot resume {self._path}: {why}")

    def _check_form(self) -> None:
        """A file that was packed or converted may be one long line, which must not be cut as a torn one."""
        self._file.seek(0)
        start = self._file.read(2**12).removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
        if start and not _FIRST_LINE.match(start):
            raise self._converted()

    def _converted(self) -> ShardConfigError:
        return ShardConfigError(
            f"Cannot resume {self._path}: it is no longer plain JSON Lines in UTF-8. Convert it back, "
            "with one object on each line and a line feed after it, or pass --overwrite instead."
        )

    def finished(self) -> Iterator[Record]:
        """The records to keep. A torn last line, and the rest of its group, are left for `begin` to cut."""
        selection, size = self._selection, self._selection.group_size
        seen = IndexSet()
        group: list[Record] = []
        position = 0
        self._file.seek(0)
        for number, line in enumerate(self._file if self.resuming else (), 1):
            position += len(line)
            if not line.strip():
                continue
            try:
                record = checked(json.loads(line))
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and number == 1:
                    raise self._converted() from None
                record = None
            if record is not None and (record["index"] in seen or selection.file_of(record["index"]) is None):
                record = None
            if record is None and not self._file.read(2**16).strip():
                break
            if record is None or (group and group[0]["index"] // size != record["index"] // size):
                raise ShardConfigError(
                    f"Cannot resume: line {number} of {self._path} is broken, repeated or out of place. "
                    "Remove it (with the rest of its group), and those rows will run again."
                    if record is None
                    else f"Cannot resume: the group that ends at line {number - 1} of {self._path} lacks some of "
                    f"its {size} rollouts. Remove its other lines too, and it will run again."
                )
            seen.add(record["index"])
            group.append(record)
            if len(group) == selection.group_length(record["index"]):
                yield from group
                group, self._keep_bytes, self._lacks_newline = [], position, not line.endswith(b"\n")

    @property
    def aggregated(self) -> Any:
        """What the meta file has of NeMo Gym's aggregate metrics."""
        return self._stored_meta.get(_AGGREGATED)

    def begin(self, *, adds_rollouts: bool) -> None:
        """Cut what is not kept. Call this once the shards have started, so that a failed start loses nothing."""
        if not self.resuming:
            set_aside_for_packed(self._path)
        self._created = False
        self._file.truncate(self._keep_bytes)
        if self._lacks_newline:
            self.append(b"\n")
            self._keep_bytes, self._lacks_newline = self._keep_bytes + 1, False
        self.note_aggregated(None if adds_rollouts else self.aggregated)

    def note_aggregated(self, aggregated: Mapping[str, Any] | None) -> None:
        meta = self._meta | ({} if aggregated is None else {_AGGREGATED: aggregated})
        if meta != self._stored_meta:
            with replacing(meta_path(self._path)) as file:
                file.write(json.dumps(meta, indent=2).encode() + b"\n")
            self._stored_meta = meta
        if aggregated is None:
            with contextlib.suppress(OSError):
                metrics_path(self._path).unlink()

    def append(self, lines: bytes) -> None:
        try:
            while lines:
                lines = lines[os.write(self._file.fileno(), lines) :]
        except OSError as error:
            raise ShardGymError(
                f"Cannot write {self._path}: {error.strerror}. Fix that, then pass --resume."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._created:
            self._path.unlink()
        self._file.close()
