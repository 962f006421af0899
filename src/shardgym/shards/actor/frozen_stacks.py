"""The stack of a worker that does not answer, as its code is in C, with the GIL or without it."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

from shardgym.process import stacks
from shardgym.process.memory_files import memory_file
from shardgym.process.stacks import DUMP_ONE_SIGNAL, Stack
from shardgym.process.tree import send_signal

_DUMP_SECONDS = 0.08
_POLL_SECONDS = 0.01
_LOOKS = 4
_MOST_BYTES = 2**20
# The rows that time out together share one look.
_FRESH_SECONDS = 0.25


class FrozenStacks:
    """The worker gets `fd` for `stacks.allow_dumps`.

    It may live on, so a thread only ever writes its own stack: reading that of another can crash the process.
    """

    def __init__(self) -> None:
        self._file = memory_file()
        self.fd = self._file.fileno()
        self._lock = asyncio.Lock()
        self._last: tuple[float, Stack] = (-_FRESH_SECONDS, ())

    async def look(self, pid: int, in_main_thread: bool) -> Stack:
        """Unless the code is known to be `in_main_thread`, look for a thread that holds the GIL."""
        async with self._lock:
            if in_main_thread:
                return await self._dump(pid)
            at, stack = self._last
            if time.monotonic() - at > _FRESH_SECONDS:
                threads = await _busy_threads(pid)
                stack = await self._dump(threads[0] if threads else pid)
                self._last = time.monotonic(), stack
            return stack

    async def _dump(self, thread_id: int) -> Stack:
        if self._file.closed:
            return ()
        os.ftruncate(self.fd, 0)
        os.lseek(self.fd, 0, os.SEEK_SET)  # The worker shares the position.
        send_signal(thread_id, DUMP_ONE_SIGNAL)  # Linux hands it to that thread.
        dump, until = b"", time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < until:
            await asyncio.sleep(_POLL_SECONDS)
            before, dump = dump, b"" if self._file.closed else os.pread(self.fd, _MOST_BYTES, 0)
            if dump and dump == before:
                break
        return stacks.in_dump(dump)

    def close(self) -> None:
        self._file.close()


async def _busy_threads(pid: int) -> list[int]:
    """Those that run at each of a few looks, as one that waits for the GIL wakes often. The main one is last."""
    busy = _running_threads(pid)
    for _ in range(_LOOKS - 1):
        if busy:
            await asyncio.sleep(_POLL_SECONDS)
            busy &= _running_threads(pid)
    return sorted(busy, key=lambda thread_id: thread_id == pid)


def _running_threads(pid: int) -> set[int]:
    running = set()
    for stat in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_bytes().rpartition(b") ")[2].startswith(b"R"):
                running.add(int(stat.parent.name))
    return running
