"""A small disk to fill, and code that prints."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support import need

LINE = "x" * 1023


@contextlib.contextmanager
def small_disk(size="1m"):
    """A tmpfs in a mount namespace of its own, by a path that any of our processes can use."""
    with tempfile.TemporaryDirectory() as folder:
        script = f"mount -t tmpfs -o size={size} small {folder} && echo mounted && exec cat"
        command = ["unshare", *(["--map-root-user"] if os.getuid() else []), "--mount", "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            need(holder.stdout.readline(), "this user cannot make a mount namespace")
            yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(folder):
    with contextlib.suppress(OSError), open(folder / "filler", "ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def modes(folder):
    return {(path.is_dir(), path.stat().st_mode & 0o777) for path in [folder, *folder.rglob("*")]}


def chatter(row):
    """Prints `kib`, a third each from Python, from C and from a grandchild."""
    if kib := row.get("kib", 0) // 3:
        print(f"{LINE}\n" * kib, end="")
        ctypes.CDLL(None).write(2, f"{LINE}\n".encode() * kib, 1024 * kib)
        subprocess.run(["sh", "-c", f"(yes {LINE} | head -n {kib})"], check=True)
    if "say" in row:
        print(row["say"])
    if "save" in row:
        Path(row["save"]).write_bytes(bytes(2**21))
    if "exit" in row:
        os._exit(row["exit"])
    return {"reward": 1.0}


class Chatty:
    def __init__(self, **first):
        chatter(first)

    def run(self, row):
        return chatter(row)
