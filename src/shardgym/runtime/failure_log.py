"""`failures.log`: why each row failed, under its id. It is kept outside the worker, which may be stuck or dead."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from shardgym.outcome import Failure, id_of
from shardgym.process.scribe import Scribe
from shardgym.process.spool import open_output
from shardgym.terminal import for_a_terminal

FILE_NAME = "failures.log"


def log_failure(fd: int, key: int, failure: Failure, seconds: float | None = None) -> None:
    """Write to a `FailureLog.fd`. Each line begins with the id, so that a search finds the traceback too."""
    after = "" if seconds is None else f" after {seconds:.3g} s"
    named = f"{failure.type_name}: " if failure.type_name not in (None, failure.message) else ""
    head = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {failure.kind}{after}: {named}{failure.message}"
    lines = for_a_terminal(f"{head}\n{failure.traceback or ''}").rstrip().split("\n")
    mark = f"[{id_of(key)}] "
    with contextlib.suppress(OSError):
        os.write(fd, "".join([f"{mark}{line}\n" for line in lines]).encode())


class FailureLog:
    """As for a child's output, a write goes to memory, and threads take it to the disk. They begin with `start`.

    `complain` is called on any thread. Making one raises `OSError`.
    """

    def __init__(self, folder: str, complain: Callable[[str], None]) -> None:
        self._path = os.path.join(folder, FILE_NAME)
        self._complain = complain
        self._output, self.fd = open_output()
        self._scribe: Scribe | None = None
        self._closed = False

    def start(self) -> None:
        if self._scribe is None and not self._closed:
            with contextlib.suppress(OSError, RuntimeError):  # No descriptor or thread is left.
                self._scribe = Scribe(self._output, self._path, self._complain)

    def write(self, key: int, failure: Failure, seconds: float | None = None) -> None:
        self.start()
        if self._scribe is not None and not self._closed:
            log_failure(self.fd, key, failure, seconds)

    async def close(self) -> None:
        """Give the disk a moment for what is left. Safe to repeat."""
        was_closed, self._closed = self._closed, True
        if not was_closed:
            if self._scribe is not None:
                await asyncio.to_thread(self._scribe.close)
            os.close(self._output)
            os.close(self.fd)
