"""The file in memory through which a host and its worker exchange a batch.

The host writes a request and rings; the worker appends a record as each item ends, and rings at the end.
Neither ever blocks on the other, results outlive a crash, and the number of records tells which item runs.
"""

import fcntl
import mmap
import os
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardgym.outcome import Failure
from shardgym.process.memory_files import memory_file
from shardgym.shipping import out_of_band

# What the host rings.
RUN, CLOSE = b"R", b"C"
# What the worker rings.
DONE, OVER_MEMORY = b"D", b"M"

# Whether the payload is a value and not a failure, the monotonic time, and the payload's length.
HEADER = struct.Struct("<?dQ")
# Before each part of a request: its pickle, and then each large payload.
_PART_SIZE = struct.Struct("<Q")

# A worker leaves the rest of a batch once its results take more than this.
MOST_RESULT_BYTES = 16 * 2**20
_MOST_COPIED_BYTES = 2**16


class Results(NamedTuple):
    """Those of some items, with a list for each field. A payload is the pickle of a value if ok, else of a failure."""

    oks: list[bool]
    seconds: list[float]
    payloads: list[bytes]

    @classmethod
    def empty(cls) -> "Results":
        return cls([], [], [])

    def add_failure(self, failure: Failure, seconds: float) -> None:
        self.oks.append(False)
        self.seconds.append(seconds)
        self.payloads.append(pickle.dumps(failure))


class Request(NamedTuple):
    """Pickled items, or with `method` pickled arguments for that method.

    Only the first item may start later than `budget_seconds` after the worker began. That lets the host
    take the others back from a worker that is stuck, without asking it. `keys` are the items' ids, as numbers.
    """

    payloads: list[bytes]
    limit_seconds: float
    budget_seconds: float
    keys: Sequence[int]
    method: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Request, (out_of_band(self.payloads), *self[1:])


def scratch_file() -> int:
    """A descriptor that appends to a file with no name."""
    with memory_file() as file:
        fd = os.dup(file.fileno())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


def append(fd: int, data: bytes | memoryview) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def record(fd: int, now: float, ok: bool, payload: bytes) -> float:
    """The worker's entry, first for taking up a request and then for each item. Returns `now`."""
    header = HEADER.pack(ok, now, len(payload))
    if len(payload) <= _MOST_COPIED_BYTES:
        append(fd, header + payload)
    else:  # A copy would raise the worker's peak, for which the next item would be blamed.
        append(fd, header)
        append(fd, payload)
    return now


def read_from(fd: int, offset: int = 0) -> bytes:
    parts = []
    end = os.fstat(fd).st_size
    while offset < end and (part := os.pread(fd, end - offset, offset)):
        parts.append(part)
        offset += len(part)
    return b"".join(parts)


def read_request(fd: int) -> Request:
    """The worker's end. Large payloads are views of the file, which the host leaves alone until the worker rings."""
    size = os.fstat(fd).st_size
    is_large = size > _MOST_COPIED_BYTES
    view = memoryview(mmap.mmap(fd, size, prot=mmap.PROT_READ) if is_large else os.pread(fd, size, 0))
    parts, end = [], 0
    while (start := end + _PART_SIZE.size) <= size:
        end = start + _PART_SIZE.unpack_from(view, end)[0]
        parts.append(view[start:end])
    return Request(*pickle.loads(parts[0], buffers=parts[1:]))


class Journal:
    """The host's end. `began` is when the worker took up the request, and `latest` when it last wrote."""

    def __init__(self) -> None:
        self.fd = scratch_file()
        self.began: float | None = None
        self.latest = 0.0
        self._offset = 0

    def write(self, request: Request) -> None:
        large: list[pickle.PickleBuffer] = []
        data = pickle.dumps((out_of_band(request.payloads), *request[1:]), 5, buffer_callback=large.append)
        self.clear()
        for part in (memoryview(data), *(each.raw() for each in large)):
            append(self.fd, _PART_SIZE.pack(len(part)))
            append(self.fd, part)
            self._offset += _PART_SIZE.size + len(part)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        self.began = None
        self._offset = 0

    def read(self, into: Results) -> int:
        """Add the results that have been written whole since the last call, and say how many they are."""
        data = read_from(self.fd, self._offset)
        oks, seconds, payloads = into
        before, at = len(oks), 0
        while (start := at + HEADER.size) <= len(data):
            ok, now, length = HEADER.unpack_from(data, at)
            if start + length > len(data):
                break
            at = start + length
            if self.began is None:
                self.began = now
            else:
                oks.append(ok)
                seconds.append(now - self.latest)
                payloads.append(data[start:at])
            self.latest = now
        self._offset += at
        return len(oks) - before
