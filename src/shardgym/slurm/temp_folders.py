"""A Ray node's temp folder. A step that SIGKILL ends cannot remove its own, so the next one on the host does."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

# Ray adds up to 75 bytes for a socket's path, which ends at 107.
_LONGEST_ROOT = 30
_PREFIX = "sg"


def make_temp_folder(until: contextlib.ExitStack) -> Path:
    """A short folder that is gone once `until` has closed. Its lock ends with this process."""
    root = _root()
    # Named for the host, as a shared file system may keep each host's locks apart.
    lock_name = f"step-on-{socket.gethostname()}.lock"
    _remove_abandoned(root, lock_name)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
    draft = folder / "lock.draft"
    lock = until.enter_context(draft.open("w"))
    until.callback(shutil.rmtree, folder, ignore_errors=True)
    with contextlib.suppress(
        OSError
    ):  # Where there are no locks, no other step takes the folder for its own.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        draft.rename(folder / lock_name)
    return folder


def _remove_abandoned(root: Path, lock_name: str) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / lock_name).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)


def _root() -> Path:
    for root in filter(None, map(os.environ.get, ("RAY_TMPDIR", "TMPDIR"))):
        if os.path.isabs(root) and len(os.fsencode(root)) <= _LONGEST_ROOT and os.access(root, os.W_OK):
            return Path(root)
    return Path("/tmp")
