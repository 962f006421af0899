"""The output of `shardgym run`, format version 1, and resuming it. `docs/run.md` describes the format."""

import dataclasses
import fcntl
import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.outcome import Failure, Outcome
from shardgym.rows import placed_rows

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Of the rows themselves, so that compressing the file or changing its line ends is no change."""

    rows: int
    sha256: str

    @classmethod
    def of(cls, data: Path) -> "Fingerprint":
        """Reads the whole file. Raises `ShardConfigError` that names a broken row."""
        digest = hashlib.sha256()
        count = 0
        for _, row in placed_rows(data, logger.warning):
            digest.update(json.dumps(row, sort_keys=True).encode() + b"\n")
            count += 1
        return cls(count, digest.hexdigest())


def record_of(index: int, outcome: Outcome) -> tuple[dict[str, Any], bytes]:
    """An outcome as a record, and as its line. A value that JSON cannot hold makes it a failure."""
    record: dict[str, Any] = {
        "index": index,
        "ok": outcome.ok,
        "route": outcome.route,
        "shard": outcome.shard,
    }
    failure = outcome.failure
    try:
        body = {"value": outcome.value} if failure is None else {"failure": vars(failure)}
        whole = record | _plain(body)
        return whole, json.dumps(whole).encode() + b"\n"
    except Exception as error:
        why = f"The result is not JSON: {error}"
        failure = failure or Failure(
            "error", why, type(error).__name__, shard=outcome.shard, replica=outcome.replica
        )
        record |= {"ok": False, "failure": {**vars(failure), "result": None}}
    return record, json.dumps(record).encode() + b"\n"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return (
            value if math.isfinite(value) else str(value)
        )  # JSON has no NaN, and null would read as "none".
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else str(_plain(key)): _plain(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    for method in ("tolist", "model_dump"):  # NumPy and torch; pydantic.
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    raise TypeError(f"it holds a {type(value).__name__}. Return plain data.")


class OutputFile:
    """Locks the file. What is in it stays untouched until `begin`."""

    def __init__(self, path: Path, identity: Mapping[str, Any], *, resume: bool, overwrite: bool) -> None:
        self._path = path
        self._meta_path = path.with_name(f"{path.name}.meta.json")
        self._meta = {"format_version": FORMAT_VERSION, **identity}
        self._keep_bytes = 0
        self._created = not path.exists()
        if path.suffix == ".gz" or (path.exists() and not path.is_file()):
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
        remedy = "Choose another output, or pass --overwrite instead."
        try:
            meta = dict(json.loads(self._meta_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise ShardConfigError(
                f"Cannot resume {self._path}: {self._meta_path} is missing or broken. {remedy}"
            ) from None
        if meta.get("format_version") != FORMAT_VERSION:
            raise ShardConfigError(
                f"{self._path} has format version {meta.get('format_version')}. Upgrade shardgym."
            )
        if meta.get("input") != self._meta["input"]:
            raise ShardConfigError(
                f"Cannot resume {self._path}: the input has changed since it was begun. {remedy}"
            )
        for key in ("group_size", "route"):
            if meta.get(key) != self._meta[key]:
                flag = f"--{key.replace('_', '-')}"
                raise ShardConfigError(
                    f"Cannot resume {self._path}: it was begun with {flag} {meta.get(key)}. Use that."
                )

    def finished(self) -> Iterator[dict[str, Any]]:
        """The records to keep. A torn last line, and the rest of its group, are left for `begin` to cut."""
        total, size = self._meta["input"]["rows"], self._meta["group_size"]
        seen = bytearray(total)
        group: list[dict[str, Any]] = []
        position = 0
        self._file.seek(0)
        for number, line in enumerate(self._file if self.resuming else (), 1):
            if not line.endswith(b"\n"):
                break
            position += len(line)
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                index = record["index"]
                fits = (
                    0 <= index < total
                    and not seen[index]
                    and ("value" if record["ok"] else "failure") in record
                )
            except (ValueError, LookupError, TypeError):
                fits = False
            if not fits and not self._file.read(2**16).strip():
                break
            if not fits or (group and group[0]["index"] // size != index // size):
                raise ShardConfigError(
                    f"Cannot resume: line {number} of {self._path} is broken, repeated or out of place. "
                    "Remove it (with the rest of its group), and those rows will run again."
                )
            seen[index] = 1
            group.append(record)
            if len(group) == min(size, total - index // size * size):
                yield from group
                group, self._keep_bytes = [], position

    def begin(self) -> None:
        """Cut what is not kept. Call this once the shards have started, so that a failed start loses nothing."""
        self._created = False
        self._file.truncate(self._keep_bytes)
        if not self.resuming:
            with self._meta_path.open("w") as meta:
                meta.write(json.dumps(self._meta, indent=2) + "\n")
                meta.flush()
                os.fsync(meta.fileno())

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
