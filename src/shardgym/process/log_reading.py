"""Reading logs on their own host, across rotations. It is sent there whole, so it imports nothing of ours."""

import contextlib
import os
import stat
from typing import BinaryIO

# A file's inode, and how much of it has been read.
Cursor = tuple[int, int]

MOST_BYTES = 4 * 2**20
_BLOCK_BYTES = 2**16


def read_logs(
    folders: list[str], cursors: dict[str, Cursor], tail: int | None, to_the_end: bool
) -> tuple[list[tuple[str, bytes, Cursor]], dict[str, str], bool]:
    """What is new in each `*.log`, by path; why each folder or file cannot be read; and whether there is more.

    A file with no cursor is read from its last `tail` lines, or else from its start. A line that lacks its
    newline is given only `to_the_end`.
    """
    pieces, problems, size, has_more = [], {}, 0, False
    for folder in folders:
        try:
            names = sorted(name for name in os.listdir(folder) if name.endswith(".log"))
        except OSError as error:
            problems[folder] = str(error.strerror)
            continue
        for path in (os.path.join(folder, name) for name in names):
            try:
                data, cursor, is_cut = _read(path, cursors.get(path), tail, to_the_end, not has_more)
            except OSError as error:
                problems[path] = str(error.strerror)
            else:
                pieces.append((path, data, cursor))
                size += len(data)
                has_more = has_more or is_cut or size >= MOST_BYTES
    return pieces, problems, has_more


def _read(
    path: str, cursor: Cursor | None, tail: int | None, to_the_end: bool, has_room: bool
) -> tuple[bytes, Cursor, bool]:
    with contextlib.ExitStack() as undo:
        files: dict[int, BinaryIO] = {}  # By inode, the newer first.
        for name in (path, f"{path}.1"):
            with contextlib.suppress(FileNotFoundError):
                file = undo.enter_context(open(name, "rb", opener=_open_plainly))
                if stat.S_ISREG((found := os.fstat(file.fileno())).st_mode):
                    files[found.st_ino] = file
        if not files:
            return b"", cursor or (0, 0), False
        order = list(reversed(files))
        inode, offset = cursor or (_tail(files, tail) if tail is not None else (order[0], 0))
        if inode not in files or offset > files[inode].seek(0, os.SEEK_END):  # Rotated twice, or deleted.
            inode, offset = order[0], 0
        data, start = b"", (inode, offset)
        if not has_room:
            return data, start, False
        for inode in order[order.index(start[0]) :]:
            offset = start[1] if inode == start[0] else 0
            files[inode].seek(offset)
            new = files[inode].read(MOST_BYTES)
            is_cut = len(new) == MOST_BYTES
            if is_cut or (inode == order[-1] and not to_the_end):
                # Only a line that is longer than any read is given in parts.
                new = new[: new.rfind(b"\n") + 1 or is_cut * len(new)]
            data, offset = data + new, offset + len(new)
            if is_cut:
                break
        return data, (inode, offset), is_cut


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _tail(files: dict[int, BinaryIO], lines: int) -> Cursor:
    for inode, file in files.items():
        end = file.seek(0, os.SEEK_END)
        if not lines:
            return inode, end
        end -= 1  # The last line's own newline.
        while end > 0:
            block_start = file.seek(max(end - _BLOCK_BYTES, 0))
            block = file.read(end - block_start)
            at = len(block)
            while (at := block.rfind(b"\n", 0, at)) >= 0:
                if not (lines := lines - 1):
                    return inode, block_start + at + 1
            end = block_start
        if end == 0 and not (lines := lines - 1):  # The file's first line.
            break
    return inode, 0
