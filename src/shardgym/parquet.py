"""The rows of a Parquet file, as the plain JSON values that they would be in JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from shardgym.errors import ShardConfigError, bad_file
from shardgym.row_values import TRL_ROW, VERL_ROW, is_absent, jsonable
from shardgym.tables import Path, is_doubtful, listed

MAGIC = b"PAR1"
_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
# A struct and a field within it, whose null a verifier of NeMo Gym needs. `calendar` gives 0 without it.
_MEANT_NULLS = (("exp_cal_state", "constraint"),)

_Convert = Callable[[Any], Any]


def parquet_rows(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Raises `ShardConfigError`. After the last row, `warn` hears of nulls that may have been meant."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise bad_file(
            name, f"is Parquet, which needs pyarrow ({error}). Install shardgym[parquet]."
        ) from None
    if not file.seekable():
        raise bad_file(name, "is Parquet, which cannot be read from a pipe. Give the file's own path.")
    converters, number = _Converters(pyarrow), 0
    null_columns: set[str] = set()
    try:
        # By default a whole row group is read at once, and that is often the whole file.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        columns = {
            field.name: converters.of(field.type, (field.name,))
            for field in table.schema_arrow
            if not _UNNAMED_INDEX.fullmatch(field.name)
        }
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            for stored in batch.to_pylist():
                try:
                    row = _carried({key: convert(stored[key]) for key, convert in columns.items()})
                except (TypeError, ValueError, RecursionError) as error:
                    problem = f"is not readable as JSON ({error}). Fix or remove it."
                    raise bad_file(f"{name}, row {number}", problem) from None
                null_columns.update(key for key in columns if row.get(key, True) is None)
                yield row
                number += 1
    except ShardConfigError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        where = f" after {number:,} rows" if number else ""
        cause = ascii(str(error).strip().partition("\n")[0][:300])
        if isinstance(error, pyarrow.ArrowException | OSError):
            problem = f"is Parquet that is damaged or cut short{where}: {cause}. Copy or write it again."
        else:
            problem = f"has a value that Python cannot hold{where}: {cause}. Store that column as text."
        raise bad_file(name, problem) from None
    nulls: dict[str, set[Path]] = {
        "null": {(key,) for key in null_columns},
        "absent keys": converters.dropped,
    }
    doubts = [
        f"nulls in {listed(doubtful)} are read as {reading}"
        for reading, paths in nulls.items()
        if (doubtful := list(filter(is_doubtful, paths)))
    ]
    if doubts:
        warn(
            f"{name}: {', and '.join(doubts)}. Parquet stores a null and a missing key alike. If a verifier "
            "tells them apart, use JSON Lines."
        )


def _carried(sample: dict[str, Any]) -> dict[str, Any]:
    """A data set that our adapters made for a trainer has each row within its sample."""
    extra = sample.get("extra_info")
    carried = sample.get(TRL_ROW) or (extra.get(VERL_ROW) if isinstance(extra, dict) else None)
    if carried is None:
        return sample
    if not isinstance(row := json.loads(carried) if isinstance(carried, str) else carried, dict):
        raise ValueError(f"the sample's row must be an object, not {row!r:.40}")
    return row


class _Converters:
    """Only the schema tells a map from a list of pairs, and JSON from text. `dropped` names fields that had a null."""

    def __init__(self, arrow: Any) -> None:
        self._arrow = arrow
        self.dropped: set[Path] = set()

    def of(self, kind: Any, path: Path) -> _Convert:
        convert = self._of_present(kind, path)
        return lambda value: None if value is None else convert(value)

    def _of_present(self, kind: Any, path: Path) -> _Convert:
        arrow = self._arrow
        if isinstance(kind, arrow.JsonType):
            return json.loads
        if isinstance(kind, arrow.BaseExtensionType):
            return self._of_present(kind.storage_type, path)
        if isinstance(kind, arrow.StructType):
            return self._of_struct(kind, path)
        if isinstance(kind, arrow.MapType):
            item = self.of(kind.item_type, path)
            return lambda pairs: {str(_scalar(key)): item(value) for key, value in pairs}
        if arrow.types.is_nested(kind):
            item = self.of(kind.value_type, path)
            return lambda values: list(map(item, values))
        return _scalar

    def _of_struct(self, kind: Any, path: Path) -> _Convert:
        fields = {field.name: self._of_present(field.type, (*path, field.name)) for field in kind}
        meant = [key for within, key in _MEANT_NULLS if within in path and key in fields]

        def convert(struct: dict[str, Any]) -> dict[str, Any]:
            kept = {key: fields[key](value) for key, value in struct.items() if not is_absent(value)}
            if len(kept) < len(struct):
                kept = dict.fromkeys(meant) | kept
                self.dropped.update((*path, key) for key in struct.keys() - kept.keys())
            return kept

        return convert


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if is_absent(value) else value
    return jsonable(value)
