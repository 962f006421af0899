"""Pickled messages over a byte stream."""

import itertools
import pickle
import struct
from typing import Any

from shardgym.outcome import Failure
from shardgym.shards.messages import Results
from shardgym.shipping import dumps_parts

_HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, 5)
    return _HEADER.pack(len(body)) + body


def frame_parts(message: object) -> list[bytes | memoryview]:
    """A frame to be sent piece by piece, so that its large payloads are never copied."""
    first, *rest = parts = dumps_parts(message)
    return [_HEADER.pack(sum(map(len, parts))) + first, *rest]


def frame_result(number: int, failure: Failure | None, payload: bytes | None, seconds: float) -> bytes:
    """Each leaves the worker alone, so it goes as a plain tuple, which is pickled several times as fast."""
    return frame((number, failure, payload, seconds))


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """The messages that this data completes, with each run of results as one `Results`.

        They keep their order: a result that follows `Failed` is only the error of a row that was dropped.
        """
        self._buffer += data
        loaded: list[Any] = []
        start = 0
        with memoryview(self._buffer) as view:
            size = len(view)
            while (body := start + _HEADER.size) <= size:
                end = body + _HEADER.unpack_from(view, start)[0]
                if end > size:
                    break
                loaded.append(pickle.loads(view[body:end]))
                start = end
        del self._buffer[:start]
        messages: list[Any] = []
        for kind, run in itertools.groupby(loaded, type):
            if kind is tuple:
                messages.append(Results._make(map(list, zip(*run, strict=True))))
            else:
                messages += run
        return messages
