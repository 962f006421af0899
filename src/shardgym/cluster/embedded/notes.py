"""How this user's other processes find an embedded cluster: a private note with its address and token."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator

from shardgym.disks import temp_folder
from shardgym.process import log_folders

_PREFIX = "cluster-"
_NAME = "note.json"


def _temp_folders() -> list[str]:
    """/tmp comes first, as another terminal may have another TMPDIR."""
    return list(dict.fromkeys(["/tmp", temp_folder()]))


@contextlib.contextmanager
def published(address: str, token: str) -> Iterator[None]:
    """The note counts while this process holds its folder. Where no disk takes it, the cluster does without."""
    with contextlib.ExitStack() as undo:
        for temp in _temp_folders():
            with contextlib.suppress(OSError):
                log_folders.secure_root(root := log_folders.choose_root(temp))
                for note in _notes_in(root):
                    with contextlib.suppress(OSError):
                        if not log_folders.is_held(os.path.dirname(note)):  # Its process was killed.
                            shutil.rmtree(os.path.dirname(note))
                folder = tempfile.mkdtemp(prefix=_PREFIX, dir=root)
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
                undo.callback(os.close, log_folders.hold(folder))
                with open(os.open(os.path.join(folder, _NAME), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                    json.dump({"address": address, "token": token}, file)
                break
        yield


def tokens() -> dict[str, str]:
    """That of each embedded cluster of this user on this machine, by its address."""
    found = {}
    for temp in _temp_folders():
        for note in (note for root in log_folders.own_roots(temp) for note in _notes_in(root)):
            with contextlib.suppress(OSError, ValueError), open(note) as file:
                if log_folders.is_held(os.path.dirname(note)):
                    fields = json.load(file)
                    found[fields["address"]] = fields["token"]
    return found


def _notes_in(root: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(root), f"{_PREFIX}*", _NAME)))
