"""Pickled messages over a byte stream."""

import pickle
import struct
from typing import Any

from shardgym.outcome import Failure
from shardgym.shards.messages import Results

_HEADER = struct.Struct("<Q")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, 5)
    return _HEADER.pack(len(body)) + body


def frame_result(number: int, failure: Failure | None, payload: bytes | None, seconds: float) -> bytes:
    """Each leaves the worker alone, so it goes as a plain tuple, which is pickled several times as fast."""
    return frame((number, failure, payload, seconds))


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """The messages that this data completes. The results among them come first, as one `Results`."""
        self._buffer += data
        messages: list[Any] = []
        results: list[Any] = []
        start = 0
        with memoryview(self._buffer) as view:
            size = len(view)
            while (body := start + _HEADER.size) <= size:
                end = body + _HEADER.unpack_from(view, start)[0]
                if end > size:
                    break
                message = pickle.loads(view[body:end])
                (results if type(message) is tuple else messages).append(message)
                start = end
        del self._buffer[:start]
        return [Results._make(map(list, zip(*results, strict=True))), *messages] if results else messages
