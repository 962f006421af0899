"""Telling that a disk is full, and saying which."""

import contextlib
import errno
import os
import re

FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_MOST_RESERVE_BYTES = 64 * 2**20
_QUOTED_PATH = re.compile(r"""['"`](/[^'"`\n]+)""")


def room_bytes(where: int | str) -> float:
    """What logs may still take. They leave the last tenth of a disk, up to 64 MiB, to the work itself."""
    disk = os.statvfs(where)
    if not disk.f_blocks:  # It does not tell.
        return float("inf")
    return disk.f_bavail * disk.f_frsize - min(disk.f_blocks * disk.f_frsize // 10, _MOST_RESERVE_BYTES)


def is_full(folder: str) -> bool:
    """Whether it has no room for logs, or for another file. False if that cannot be told."""
    try:
        disk = os.statvfs(folder)
        return room_bytes(folder) <= 0 or bool(disk.f_files and not disk.f_favail)
    except OSError:
        return False


def temp_folder() -> str:
    """Unlike `tempfile.gettempdir` this writes nothing, and so gives the same answer on a full disk."""
    chosen = (os.environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
    return next((os.path.abspath(folder) for folder in chosen if os.path.isdir(folder)), "/tmp")


def rays_disk_hint(host: str | None) -> str:
    """For an actor that died before its first answer. Ray's own first print kills it, and leaves no trace."""
    return (
        f"Check whether the disk of Ray's temp folder (/tmp/ray by default) on {host or 'its node'} is full, "
        "as Ray then starts no actor."
    )


def full_disk_hint(text: str, *folders: str) -> str:
    """If `text` tells of a full disk, a sentence that names it, after a space.

    The suspects are the paths in the text, then `folders`, then the places where a process usually writes.
    """
    lines = [line for line in text.splitlines() if any(os.strerror(code) in line for code in FULL_ERRORS)]
    if not lines:
        return ""
    host = os.uname().nodename
    usual = (os.environ.get("SHARDGYM_LOG_DIR"), temp_folder(), ".", os.path.expanduser("~"), "/dev/shm")
    full: dict[int, str] = {}
    for path in filter(None, (*_QUOTED_PATH.findall(lines[-1]), *folders, *usual)):
        with contextlib.suppress(OSError, ValueError):
            folder = os.path.abspath(path)
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            if is_full(folder):
                full.setdefault(os.stat(folder).st_dev, folder)
    if not full:
        return f" This was on {host}: look for a full disk or quota there."
    return f" The disk of {' and of '.join(full.values())} on {host} is full. Free space there."
