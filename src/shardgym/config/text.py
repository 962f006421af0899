"""Reading a small text file, however an editor saved it."""

import json
import os
import select
import time

from shardgym.errors import bad_file

MOST_FILE_BYTES = 2 * 2**20
_PIPE_SECONDS = 30.0


def read_text(path: str | os.PathLike[str]) -> str:
    """A file in UTF-8, -16 or -32, without its BOM and with `\\n` line ends. Raises `ShardConfigError`."""
    return decode(read_bytes(path), path)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        data = _read_some(path)
    except FileNotFoundError:
        raise bad_file(path, "no such file. Check the path.") from None
    except IsADirectoryError:
        raise bad_file(path, "is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise bad_file(path, f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MOST_FILE_BYTES:
        raise bad_file(
            path,
            f"is larger than the size limit of {MOST_FILE_BYTES >> 20} MiB for a config. "
            "Check that this is the right file.",
        )
    return data


def decode(data: bytes, path: str | os.PathLike[str]) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise bad_file(f"{path}:{line}", "is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    # Files that were joined with `cat` have a BOM at the start of a later line.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _read_some(path: str | os.PathLike[str]) -> bytes:
    """Up to just over the limit. A pipe is fine, as in `<(command)`, but its writer gets a deadline."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + _PIPE_SECONDS
        data = bytearray()
        while len(data) <= MOST_FILE_BYTES:
            if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError(f"it is a pipe, and its writer did not finish in {_PIPE_SECONDS:g} s")
            if not (chunk := os.read(descriptor, 2**16)):
                break
            data += chunk
        return bytes(data)
    finally:
        os.close(descriptor)
