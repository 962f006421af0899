"""Marking what a process prints and logs with the id of the row that it works for.

A NeMo Gym server loads this file by its path, so it imports the standard library alone.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any


def tag_records(current_id: Callable[[], str]) -> None:
    """Give each log record a `shardgym_id`, which is empty outside any row."""
    make = logging.getLogRecordFactory()

    def make_with_id(*args: Any, **options: Any) -> logging.LogRecord:
        record = make(*args, **options)
        record.shardgym_id = current_id()
        return record

    logging.setLogRecordFactory(make_with_id)


def tag_output(current_id: Callable[[], str]) -> None:
    """Begin with `[id]` each line that Python code prints for a row."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # It may be any object, or None.
            stream.write = _Tagger(stream, current_id).write  # type: ignore[method-assign]


class _Tagger:
    def __init__(self, stream: Any, current_id: Callable[[], str]) -> None:
        self._write = stream.write
        self._fd = stream.fileno()
        self._log = os.fstat(self._fd)
        self._current_id = current_id
        self._at_start = True

    def _goes_to_log(self) -> bool:
        """A grader may close the descriptor, or point it elsewhere to compare what a program prints."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._log)
        except OSError:
            return False

    def write(self, text: str) -> Any:
        if not (isinstance(text, str) and text and self._goes_to_log()):
            return self._write(text)
        at_start, self._at_start = self._at_start, text[-1] == "\n"
        if not (row_id := self._current_id()):
            return self._write(text)
        mark = f"[{row_id}] "
        self._write(mark * at_start + text[:-1].replace("\n", f"\n{mark}") + text[-1])
        return len(text)
