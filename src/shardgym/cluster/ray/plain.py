"""Small, plain messages as bytes, which Ray passes on unread. Its own pickling takes a tenth of a call's time.

All else is left to Ray: only it can send a handle, and it passes large buffers through shared memory.
"""

import pickle
from typing import Any

_MOST_BYTES = 90_000

Packed = bytes | tuple[Any]


class _NotPlainError(Exception):
    pass


def _refuse(*args: object) -> None:
    raise _NotPlainError


class _Sink(bytearray):
    def write(self, data: bytes) -> None:
        if len(self) + len(data) > _MOST_BYTES:
            raise _NotPlainError
        self.extend(data)


class _PlainPickler(pickle.Pickler):
    """Takes built-in data, and our own named tuples."""

    def reducer_override(self, value: object) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if issubclass(kind, tuple) and kind.__module__.startswith("shardgym."):
            return NotImplemented
        raise _NotPlainError


def pack(value: object) -> Packed:
    sink = _Sink()
    try:
        _PlainPickler(sink, 5, buffer_callback=_refuse).dump(value)
    except _NotPlainError:
        return (value,)
    return bytes(sink)


def unpack(packed: Packed) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else packed[0]
