"""Takes a child's output from a pipe to its log, so that no disk can fail or block the child.

One thread always reads the pipe. Another writes to the disk, and what that cannot take is dropped.
"""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable

from shardgym.disks import FULL_ERRORS
from shardgym.process.log_files import LogFile

TAIL_BYTES = 16_384
ECHO_BYTES = 2**20
_READ_BYTES = 2**16
_BACKLOG_BYTES = 8 * 2**20
# The longest that one write to the disk holds up a child whose backlog is full, and the news of its end.
_PATIENCE_SECONDS = 0.25
_LAST_PATIENCE_SECONDS = 1.0
_HUNG_SECONDS = 5.0
# A child that prints line by line would otherwise wake both threads for each.
_READ_PAUSE_SECONDS = 0.002
_WRITE_PAUSE_SECONDS = 0.02
_IDLE_SECONDS = 600.0
_ELSEWHERE = "put the logs on another disk (nemo_gym_log_dir, or the node's TMPDIR)"


class Scribe:
    """Reads `pipe` until `close`. `complain` gets the first trouble of each sort, on any thread.

    The end of the output is kept in the file `tail` too. With `echo`, its start goes to our own output.
    `opened` is closed once the log's folder has been made, or cannot be.
    """

    def __init__(
        self,
        pipe: int,
        path: str,
        complain: Callable[[str], None],
        *,
        tail: int | None = None,
        opened: int | None = None,
        echo: bool = False,
    ) -> None:
        self._pipe, self._path, self._complain = pipe, path, complain
        self._tail_fd, self._tail = tail, b""
        self._echo_left = ECHO_BYTES if echo else 0
        self._said: set[str] = set()
        self._changed = threading.Condition()  # Guards the next four.
        self._backlog = bytearray()
        self._dropped = 0
        self._busy_since: float | None = time.monotonic()
        self._closing = False
        self._closed, self._close = os.pipe()
        os.set_blocking(pipe, False)
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)
        self._reader.start()
        threading.Thread(target=self._keep_writing, args=[opened], daemon=True).start()

    def close(self) -> None:
        """Take what is left in the pipe, and give the disk a moment for it."""
        os.close(self._close)
        self._reader.join()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            self._await_writer(lambda: not self._backlog and self._busy_since is None, _LAST_PATIENCE_SECONDS)

    def _keep_reading(self) -> None:
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        poller.register(self._closed, select.POLLIN)
        while self._closed not in dict(poller.poll(None if self._is_idle() else 1000)):
            count = self._read(_READ_BYTES)
            if count == 0:
                poller.unregister(self._pipe)
            elif count is not None and count < _READ_BYTES // 4:
                time.sleep(_READ_PAUSE_SECONDS)
            if (since := self._busy_since) is not None and time.monotonic() - since > _HUNG_SECONDS:
                self._say_slow()
        self._read(2**20)  # All that a pipe can hold. A stranger may still write, so its end is not awaited.

    def _is_idle(self) -> bool:
        with self._changed:
            return self._busy_since is None and not self._backlog

    def _read(self, most: int) -> int | None:
        try:
            data = os.read(self._pipe, most)
        except BlockingIOError:
            return None
        if self._tail_fd is not None:
            self._tail = (self._tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            with contextlib.suppress(OSError):
                os.pwrite(self._tail_fd, self._tail, 0)
        with self._changed:
            if not self._await_writer(lambda: len(self._backlog) < _BACKLOG_BYTES, _PATIENCE_SECONDS):
                del self._backlog[: len(data)]
                self._dropped += len(data)
                self._say_slow()
            self._backlog += data
            self._changed.notify_all()
        return len(data)

    def _await_writer(self, is_done: Callable[[], bool], seconds: float) -> bool:
        while not is_done():
            left = (self._busy_since or time.monotonic()) + seconds - time.monotonic()
            if left <= 0:
                return False
            self._changed.wait(left)
        return True

    def _keep_writing(self, opened: int | None) -> None:
        file = LogFile(self._path)
        self._write(file, b"", 0)
        if opened is not None:
            os.close(opened)
        lost = 0
        while True:
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog, _IDLE_SECONDS)
                data, self._backlog = bytes(self._backlog), bytearray()
                lost, self._dropped = lost + self._dropped, 0
                self._busy_since = time.monotonic()
                self._changed.notify_all()
            lost = self._write(file, data, lost)
            self._echo(data)
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._closing or len(self._backlog) > _BACKLOG_BYTES // 8, _WRITE_PAUSE_SECONDS
                )

    def _write(self, file: LogFile, data: bytes, lost: int) -> int:
        """Returns how many bytes have been lost since the last that were written."""
        gap = f"\n[shardgym: up to {lost} bytes of output were dropped here]\n".encode() if lost else b""
        try:
            file.write(gap + data)
        except OSError as error:
            if error.errno in FULL_ERRORS:
                self._say("the disk is full", "Free space there")
            else:
                self._say(f"it cannot be written ({error.strerror})", "Repair that")
            return lost + len(data)
        return 0

    def _echo(self, data: bytes) -> None:
        if data := data[: self._echo_left]:
            self._echo_left -= len(data)
            if not self._echo_left:
                data += os.fsencode(f"\n[shardgym: the rest is only in {self._path} on {_host()}]\n")
            with contextlib.suppress(OSError):
                os.write(1, data)

    def _say_slow(self) -> None:
        self._say("the disk is hung, or too slow", "Check that disk, print less")

    def _say(self, cause: str, remedy: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            where = f"{os.path.dirname(self._path)} on {_host()}"
            self._complain(f"Output is missing from the logs in {where}: {cause}. {remedy}, or {_ELSEWHERE}.")


def _host() -> str:
    return os.uname().nodename
