"""Reading rows from a file: Parquet; or JSON Lines or one JSON array, plain or gzip, in UTF-8, -16 or -32."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from shardgym import parquet
from shardgym.errors import bad_file

MOST_ROW_CHARACTERS = 32 * 2**20
# A result may have 256 MiB, and JSON writes some bytes as six characters.
_MOST_RESULT_CHARACTERS = 2**31 - 2
_CHUNK_CHARACTERS = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_GZIP_MAGIC = b"\x1f\x8b"
_TOO_LARGE = (
    f"this row is over the limit of {MOST_ROW_CHARACTERS // 2**20} MiB. Pass large content by path or URL."
)


class _BadRowError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def _ignore(message: str) -> None:
    pass


def read_rows(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Stream each row with its line number, or in Parquet its index. Raises `ShardConfigError`."""
    return ((number, row) for _, number, row in _read(path, _ignore))


def placed_rows(
    path: str | os.PathLike[str], warn: Callable[[str], None] = _ignore
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The same, with each row's place in words: "line 3", or "row 2". `warn` hears of what may be misread."""
    return ((f"{unit} {number}", row) for unit, number, row in _read(path, warn))


def salvaged_rows(
    path: str | os.PathLike[str], skip: Callable[[int], None]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """`read_rows` for results: a line may be as long as any result, and `skip` hears of each that is broken."""
    return ((number, row) for _, number, row in _read(path, _ignore, skip))


def _read(
    path: str | os.PathLike[str], warn: Callable[[str], None], skip: Callable[[int], None] | None = None
) -> Iterator[tuple[str, int, dict[str, Any]]]:
    try:
        with Path(path).open("rb") as file:
            if file.peek(4).startswith(parquet.MAGIC):
                for index, row in enumerate(parquet.parquet_rows(file, str(path), warn)):
                    yield "row", index, row
            else:
                with _as_text(file, str(path)) as text:
                    yield from (("line", line, row) for line, row in _rows(text, skip))
    except _BadRowError as error:
        raise bad_file(f"{path}, line {error.line}", str(error)) from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise bad_file(path, f"is damaged or cut short: {error}. Copy it again.") from None
    except IsADirectoryError:
        problem = (
            "is a folder. Give one file. To join a folder of Parquet files: "
            'pandas.read_parquet(folder).to_parquet("rows.parquet").'
        )
        raise bad_file(path, problem) from None
    except OSError as error:
        raise bad_file(path, f"cannot be read: {error.strerror}. Check the path.") from None


def _as_text(file: io.BufferedReader, name: str) -> IO[str]:
    binary: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
    if binary.peek(4).startswith(parquet.MAGIC):
        raise bad_file(name, "is Parquet within gzip. Unpack it with gunzip.")
    encoding = json.detect_encoding(binary.peek(4)[:4])
    # Bad bytes are kept for now, so that the error can name their line.
    return io.TextIOWrapper(binary, encoding, errors="surrogateescape")


def _rows(text: IO[str], skip: Callable[[int], None] | None) -> Iterator[tuple[int, dict[str, Any]]]:
    most = MOST_ROW_CHARACTERS if skip is None else _MOST_RESULT_CHARACTERS
    number = 0
    first = True
    # Until the first row, read less: an array may be one line, of any length.
    while line := text.readline((MOST_ROW_CHARACTERS if first else most) + 1):
        number += 1
        start = _skip_space(line, 0)
        if start == len(line):
            continue
        if first and line[start] == "[":
            yield from _ArrayReader(text, line[start + 1 :], number).rows()
            return
        if first and MOST_ROW_CHARACTERS < len(line) <= most and not line.endswith("\n"):
            line += text.readline(most + 1 - len(line))
        first = False
        if len(line) > most and not line.endswith("\n"):
            raise _BadRowError(number, _TOO_LARGE)
        try:
            row = _parsed(line, start, number)
        except _BadRowError:
            if skip is None:
                raise
            skip(number)
        else:
            yield number, row


def _parsed(line: str, start: int, number: int) -> dict[str, Any]:
    try:
        value = json.loads(line[start:])
    except (ValueError, RecursionError) as error:
        raise _BadRowError(number, f"{_not_json(error)} Each line must hold one whole JSON object.") from None
    return _checked(value, line, number)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')}, near {error.doc[error.pos : error.pos + 20]!r})."
    return f"not readable as JSON ({error})."


def _checked(value: object, source: str, line: int) -> dict[str, Any]:
    if not source.isascii() and _UNDECODED.search(source):
        raise _BadRowError(line, "holds bytes that are not UTF-8. Save the file as UTF-8.")
    if not isinstance(value, dict):
        raise _BadRowError(
            line, f"a row must be a JSON object, not {json.dumps(value):.40}. Fix or remove it."
        )
    return value


class _ArrayReader:
    """The items of an array whose `[` has been read, without holding the whole file.

    It is our own so that an error, or a row that has no route, can be given with its line.
    """

    def __init__(self, text: IO[str], buffer: str, line: int) -> None:
        self._text = text
        self._buffer = buffer
        self._position = 0
        self._line = line

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        while self._peek() != "]":
            yield self._line, self._item()
            if self._peek() == ",":
                self._position += 1
            elif self._peek() != "]":
                raise _BadRowError(self._line, "the array needs a ',' or its closing ']' here.")
        self._position += 1
        if self._peek():
            raise _BadRowError(
                self._line, "there is more after the array. Use one array, or one object a line."
            )

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        chunk = self._text.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._buffer, self._position = rest + chunk, 0
        return bool(chunk)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _peek(self) -> str:
        while True:
            self._advance(_skip_space(self._buffer, self._position))
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _item(self) -> dict[str, Any]:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                # Only an error at the very end, or in an open string, can come from a partial buffer.
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if cut and len(self._buffer) - self._position > MOST_ROW_CHARACTERS:
                    raise _BadRowError(self._line, _TOO_LARGE) from None
                if not cut or not self._read_more():
                    raise _BadRowError(line, f"{_not_json(error)} Fix that item.") from None
            except (ValueError, RecursionError) as error:
                raise _BadRowError(self._line, _not_json(error)) from None
        if end - self._position > MOST_ROW_CHARACTERS:
            raise _BadRowError(self._line, _TOO_LARGE)
        row = _checked(value, self._buffer[self._position : end], self._line)
        self._advance(end)
        return row
