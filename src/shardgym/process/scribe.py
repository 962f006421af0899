"""Takes a child's output from a spool or a pipe to its log, so that no disk can fail or block the child.

One thread always reads it. Another writes to the disk, and what that cannot take is dropped.
"""

import contextlib
import os
import select
import stat
import threading
import time
from collections.abc import Callable

from shardgym.disks import FULL_ERRORS
from shardgym.process.log_files import LogFile
from shardgym.process.spool import UNREAD_BYTES, Spool

TAIL_BYTES = 16_384
ECHO_BYTES = 2**20
_READ_BYTES = 2**20  # All that a pipe can hold.
_FEW_BYTES = 2**14
_BACKLOG_BYTES = 8 * 2**20
# The longest that one write to the disk holds up the reader of a full backlog, and the news of the end.
_PATIENCE_SECONDS = 0.25
_LAST_PATIENCE_SECONDS = 1.0
_HUNG_SECONDS = 5.0
# A child that prints line by line would otherwise wake both threads for each.
_READ_PAUSE_SECONDS = 0.002
_WRITE_PAUSE_SECONDS = 0.02
# Nothing tells when a spool has grown. It is read less often the longer it has been silent.
_SPOOL_POLL_SECONDS = 0.05
_IDLE_SECONDS = 600.0
_ELSEWHERE = "put the logs on another disk (nemo_gym_log_dir, or the node's TMPDIR)"


class Scribe:
    """Reads `output` until `close`. `complain` gets the first trouble of each sort, on any thread.

    The end of the output is kept in the file `tail` too. With `echo`, its start goes to our own output.
    `opened` is closed once the log's folder has been made, or cannot be.
    """

    def __init__(
        self,
        output: int,
        path: str,
        complain: Callable[[str], None],
        *,
        tail: int | None = None,
        opened: int | None = None,
        echo: bool = False,
    ) -> None:
        self._output, self._path, self._complain = output, path, complain
        self._spool = Spool(output) if stat.S_ISREG(os.fstat(output).st_mode) else None
        self._tail_fd, self._tail = tail, b""
        self._echo_left = ECHO_BYTES if echo else 0
        self._said: set[str] = set()
        self._changed = threading.Condition()  # Guards the next four.
        self._backlog = bytearray()
        self._dropped = 0
        self._busy_since: float | None = time.monotonic()
        self._closing = False
        self._closed, self._close = os.pipe()
        if self._spool is None:
            os.set_blocking(output, False)
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)
        self._reader.start()
        threading.Thread(target=self._keep_writing, args=[opened], daemon=True).start()

    def close(self) -> None:
        """Take what is left of the output, and give the disk a moment for it."""
        os.close(self._close)
        self._reader.join()
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            self._await_writer(lambda: not self._backlog and self._busy_since is None, _LAST_PATIENCE_SECONDS)

    def _keep_reading(self) -> None:
        poller = select.poll()
        if self._spool is None:
            poller.register(self._output, select.POLLIN)
        poller.register(self._closed, select.POLLIN)
        heard_at = time.monotonic()
        while self._closed not in dict(poller.poll(self._poll_milliseconds(heard_at))):
            if count := self._read():
                heard_at = time.monotonic()
                if count < _FEW_BYTES:
                    time.sleep(_READ_PAUSE_SECONDS)
            elif count == 0:
                poller.unregister(self._output)
            if (since := self._busy_since) is not None and time.monotonic() - since > _HUNG_SECONDS:
                self._say_slow()
        # A stranger may still write, so the end is not awaited.
        for _ in range(UNREAD_BYTES // _READ_BYTES):
            if not self._read():
                break

    def _poll_milliseconds(self, heard_at: float) -> int | None:
        if self._spool is not None:
            return int(min(time.monotonic() - heard_at, _SPOOL_POLL_SECONDS) * 1000)
        with self._changed:
            return None if self._busy_since is None and not self._backlog else 1000

    def _read(self) -> int | None:
        """How many bytes it took: None if there are none now, and 0 at the end of a pipe."""
        if self._spool is not None:
            skipped, data = self._spool.read(_READ_BYTES)
            if not data:
                return None
        else:
            try:
                skipped, data = 0, os.read(self._output, _READ_BYTES)
            except BlockingIOError:
                return None
        if self._tail_fd is not None:
            self._tail = (self._tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            with contextlib.suppress(OSError):
                os.pwrite(self._tail_fd, self._tail, 0)
        with self._changed:
            if skipped:  # A gap is marked before the backlog, so that goes too.
                self._drop(len(self._backlog), skipped)
            elif not self._await_writer(self._may_go_on, _PATIENCE_SECONDS):
                self._drop(len(data))
            self._backlog += data
            self._changed.notify_all()
        return len(data)

    def _may_go_on(self) -> bool:
        return len(self._backlog) < _BACKLOG_BYTES or (self._spool is not None and self._spool.is_overfull())

    def _drop(self, count: int, skipped: int = 0) -> None:
        del self._backlog[:count]
        self._dropped += count + skipped
        self._say_slow()

    def _await_writer(self, is_done: Callable[[], bool], seconds: float) -> bool:
        while not is_done():
            left = (self._busy_since or time.monotonic()) + seconds - time.monotonic()
            if left <= 0:
                return False
            self._changed.wait(min(left, _WRITE_PAUSE_SECONDS))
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
