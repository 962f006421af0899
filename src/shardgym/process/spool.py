"""A file in memory that a child prints to, and that is emptied as it is read.

A pipe would do but for `O_NONBLOCK`, which all its writers share: once Node.js or ssh has set that, a large write
by any other fails. On a file it has no effect. A file cannot hold a writer up, so what is too far behind is skipped.
"""

import ctypes
import fcntl
import os

from shardgym.process.memory_files import memory_file

UNREAD_BYTES = 32 * 2**20
_PUNCH_HOLE_KEEP_SIZE = 3
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def open_output() -> tuple[int, int]:
    """The ends to read and to write. They are a pipe's if the kernel cannot free a part of a file."""
    with memory_file() as file:
        if not _free(file.fileno(), 1):
            return os.pipe()
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        return os.dup(file.fileno()), os.dup(file.fileno())


def _free(fd: int, end: int) -> bool:
    return bool(_fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, 0, end) == 0)


class Spool:
    """The reading end. All before its position is a hole, which reads as zeros and takes no memory."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._position = 0

    def is_overfull(self) -> bool:
        return os.fstat(self._fd).st_size - self._position > UNREAD_BYTES

    def read(self, most: int) -> tuple[int, bytes]:
        """How many bytes were skipped, and those that follow."""
        found = os.fstat(self._fd)
        # `> /dev/stderr` in a shell empties the file, and writes from its start.
        if found.st_size < self._position or os.pread(self._fd, 1, 0) != b"\0":
            self._position = 0
        skipped = max(found.st_size - self._position - UNREAD_BYTES, 0)
        data = os.pread(self._fd, most, self._position + skipped)
        self._position += skipped + len(data)
        # What is opened in that way does not append, and so may fill the hole again.
        if data or found.st_blocks * 512 > UNREAD_BYTES:
            _free(self._fd, self._position)
        return skipped, data
