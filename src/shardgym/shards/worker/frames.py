"""Pickled messages over a byte stream."""

import pickle
from typing import Any

from shardgym.shards.messages import RowResult, make_row_result

_HEADER_BYTES = 8


def frame(message: object) -> bytes:
    # There is a result for each row, and a plain tuple is pickled several times as fast.
    body = pickle.dumps(tuple(message) if type(message) is RowResult else message, 5)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        """The messages that this data completes."""
        self._buffer += data
        messages = []
        start = 0
        with memoryview(self._buffer) as view:
            size = len(view)
            while (body := start + _HEADER_BYTES) <= size:
                end = body + int.from_bytes(view[start:body], "little")
                if end > size:
                    break
                message = pickle.loads(view[body:end])
                messages.append(make_row_result(message) if type(message) is tuple else message)
                start = end
        del self._buffer[:start]
        return messages
