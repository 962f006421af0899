"""One log on disk: private, rotated, and made again if it is deleted. Any call may hang with the disk."""

import contextlib
import errno
import os
import stat
import threading

from shardgym.disks import room_bytes
from shardgym.process import log_folders

FILE_BYTES = 16 * 2**20


class LogFile:
    """`path` has the newest output, and `path.1` what came before."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._job_folder = log_folders.job_folder_of(path)
        self._fd: int | None = None
        self._hold: int | None = None
        self._swept = False

    def write(self, data: bytes) -> None:
        """Raises `OSError`, and may be called again after it. With no data, it shows that the job lives."""
        try:
            fd = self._open()
            if not data and self._hold is not None:
                os.utime(self._hold)
            while data:
                room = max(FILE_BYTES - os.fstat(fd).st_size, 0)
                if len(data) > room:
                    # Where it can be, the file ends with a whole line.
                    room = data.rfind(b"\n", 0, room) + 1 or (room if len(data) > FILE_BYTES else 0)
                if not room:
                    self._rotate()
                    fd = self._open()
                elif room_bytes(fd) < min(room, len(data)):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                else:
                    data = data[os.write(fd, data[:room]) :]
        except OSError:
            self._close()
            raise

    def _rotate(self) -> None:
        # ext4 answers a rename over an existing file by writing the new one out at once.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._path}.1")
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._path, f"{self._path}.1")

    def _open(self) -> int:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self._fd), os.lstat(self._path)):
                    return self._fd
            self._close()
        if self._job_folder is not None:
            self._hold_folder(self._job_folder)
        log_folders.make_private(os.path.dirname(self._path))
        self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        mode = os.fstat(self._fd).st_mode
        if stat.S_ISREG(mode) and mode & 0o077:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.fchmod(self._fd, 0o600)
        return self._fd

    def _hold_folder(self, job_folder: str) -> None:
        root = os.path.dirname(job_folder)
        log_folders.secure_root(root)
        # The job's first log on this host does it, even if the disk is too full for the job's own folder.
        if not self._swept and not os.path.isdir(job_folder):
            self._swept = True
            threading.Thread(target=log_folders.remove_old, args=[root], daemon=True).start()
        old, self._hold = self._hold, log_folders.hold(job_folder)
        if old is not None:
            os.close(old)

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
