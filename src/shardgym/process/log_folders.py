"""Where logs go by default: a folder for each job under one private root, and the removal of old ones."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import stat
import threading
import time

from shardgym.disks import temp_folder

KEPT_SECONDS = 7 * 24 * 3600
_JOB = r"\d{8}-\d{6}-[0-9a-f]{6}"
_DOOMED = ".old"
_ROOT_SECONDS = 1.0


def new_job_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def _root_name(attempt: int = 0) -> str:
    return f"shardgym-{os.getuid()}{f'-{attempt}' if attempt else ''}"


def default_folder(job_id: str, *names: object) -> str:
    """A folder of the job, which its first log will make. A hung disk holds this up for a second at most."""
    roots = [os.path.join("/tmp", _root_name())]
    asking = threading.Thread(target=lambda: roots.append(choose_root(temp_folder())), daemon=True)
    asking.start()
    asking.join(_ROOT_SECONDS)
    return os.path.join(roots[-1], job_id, *map(str, names))


def choose_root(temp: str) -> str:
    """This user's root under `temp`. A name that another user has taken, or that is a link, is passed over."""
    for attempt in itertools.count():
        root = os.path.join(temp, _root_name(attempt))
        # What cannot be made now is tried again with each write.
        with contextlib.suppress(OSError):
            if not os.path.lexists(root):
                os.mkdir(root, 0o700)
        with contextlib.suppress(OSError):
            if not _is_ours(root):
                continue
        break
    return root


def own_roots(temp: str) -> list[str]:
    """Those that exist under `temp`, and in which no other user can have put anything. It makes none."""
    roots = []
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(temp)):
            root = os.path.join(temp, name)
            if (
                re.fullmatch(rf"{_root_name()}(-\d+)?", name)
                and _is_ours(root)
                and not os.lstat(root).st_mode & 0o022
            ):
                roots.append(root)
    return roots


def _is_ours(folder: str) -> bool:
    found = os.lstat(folder)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


def job_folder_of(path: str) -> str | None:
    """The default folder that `path` lies in; None for a place that the user chose."""
    found = re.match(rf".*/{_root_name()}(-\d+)?/{_JOB}(?=/|$)", path)
    return found[0] if found else None


def make_private(folder: str) -> None:
    """Make a folder and its parents, for this user alone. Those that exist stay as they are."""
    if not os.path.isdir(folder):
        make_private(os.path.dirname(os.path.abspath(folder)))
        os.makedirs(folder, 0o700, exist_ok=True)  # It would give the parents the usual mode.


def secure_root(root: str) -> None:
    """Raises `OSError` unless the root is ours. Anyone may take its name once a cleaner of /tmp removes it."""
    if not os.path.lexists(root):
        make_private(root)
    if not _is_ours(root):
        raise OSError(errno.EPERM, f"{root} is a link, or another user's")
    if os.lstat(root).st_mode & 0o077:
        os.chmod(root, 0o700)


def hold(job_folder: str) -> int:
    """A descriptor that keeps the folder from `remove_old`, and from systemd-tmpfiles, while it is open."""
    make_private(job_folder)
    fd = os.open(job_folder, os.O_RDONLY | os.O_DIRECTORY)
    with contextlib.suppress(OSError):  # Where there are no locks, the folder's time protects it.
        fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def remove_old(root: str) -> None:
    """Remove each job's folder that no process holds, and in which nothing has changed for `KEPT_SECONDS`."""
    import shutil  # Most wardens never get here, and each pays for its imports.

    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(root)
    for name in names:
        folder = os.path.join(root, name)
        with contextlib.suppress(OSError):
            if re.fullmatch(_JOB, name) and _is_ours(folder) and _is_old(folder) and not is_held(folder):
                # So that the next job finishes a removal that is cut short.
                os.rename(folder, folder + _DOOMED)
                shutil.rmtree(folder + _DOOMED)
            elif re.fullmatch(_JOB + re.escape(_DOOMED), name):
                shutil.rmtree(folder)


def _is_old(folder: str) -> bool:
    since = time.time() - KEPT_SECONDS
    paths = (os.path.join(parent, name) for parent, _, files in os.walk(folder) for name in (".", *files))
    return all(os.lstat(path).st_mtime < since for path in paths)


def is_held(folder: str) -> bool:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False
