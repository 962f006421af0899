"""Files with no name that live in memory, so that neither a full nor a hung disk touches them."""

import ctypes
import os
from typing import BinaryIO

_MFD_CLOEXEC = 1
# Pythons that were built against an old C library, as conda's are, lack `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file() -> BinaryIO:
    """Open to read and write. Raises `OSError`."""
    if (fd := _libc.memfd_create(b"shardgym", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(fd, "w+b")
