"""Finding what a row, or a call of an episode, is waiting for at this instant."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from shardgym.backends.row_tags import TAG, RowTag
from shardgym.outcome import id_of
from shardgym.process import stacks
from shardgym.process.stacks import Stack
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import stood_at
from shardgym.shards.messages import INQUIRY_SECONDS
from shardgym.shards.worker.row_loop import RowLoop
from shardgym.shards.worker.running_rows import RunningRows
from shardgym.shards.worker.shared_state import EXECUTING, FIRST_CALL, LOCATE
from shardgym.shards.worker.striking import ThreadWork
from shardgym.shards.worker_messages import Locate, Located


def whereabouts(
    tag: RowTag, running: Stack = (), awaitable: Any = None, threads: Iterable[ThreadWork] = ()
) -> tuple[str, Stack]:
    """A sentence and a stack. `running` is the stack of its code, if that runs. If not, `awaitable` is suspended."""
    if waits := tag.waits:  # The stack would show only how the backend waits.
        return waits[0].describe(), ()
    stack = running
    if not stack:
        in_threads = (stacks.of_thread(work.ident) for work in threads if work.began is not None)
        stack = stacks.of_awaitable(awaitable) + next(filter(None, in_threads), ())
    return stood_at(stack), stack


class RowLocator:
    """Tells the actor where its late rows are."""

    def __init__(
        self, rows: RunningRows, shared: memoryview, chores: Tasks, send: Callable[[Located], None]
    ) -> None:
        self._rows = rows
        self._shared = shared
        self._chores = chores
        self._send = send
        self._loop = asyncio.get_running_loop()

    def current_id(self) -> str:
        """That of the row or call which this code works for. While a row blocks, any thread is taken for its."""
        if (tag := TAG.get()) is not None:
            return tag.id
        is_blocking = 0 < (number := self._shared[EXECUTING]) < FIRST_CALL and number not in self._rows.works
        return id_of(key) if is_blocking and (key := self._rows.blocking_key) else ""

    def on_signal(self, frame: FrameType | None) -> None:
        """For a row that blocks the thread, and so keeps `Locate` from being read."""
        if (number := self._shared[LOCATE]) == self._shared[EXECUTING] != 0:
            self._shared[LOCATE] = 0
            tag, _ = self._rows.works.get(number, (RowTag(), None))
            self._send(Located(number, *whereabouts(tag, stacks.of_frame(frame))))

    def locate(self, asked: Locate) -> None:
        for number, inquire in asked.rows.items():
            found = Located(number, "It ended a moment later.")
            tag, work = self._rows.works.get(number, (RowTag(), None))
            if tag.waits and not inquire:  # The servers only pass on the wait for a model.
                found = Located(number, "")
            elif work is not None:
                threads = self._loop.threads_of(number) if isinstance(self._loop, RowLoop) else ()
                found = Located(number, *whereabouts(tag, (), work, threads), is_final=not tag.waits)
            self._send(found)
            if found.is_final:
                self._rows.cancel([number])
            else:  # Once the row is cancelled, there is nothing left to find.
                self._chores.spawn(self._inquire(number, tag))

    async def _inquire(self, number: int, tag: RowTag) -> None:
        for wait in tag.waits[:1]:
            words = wait.describe()
            with contextlib.suppress(Exception):
                async with asyncio.timeout(INQUIRY_SECONDS):
                    words = await wait.inquire()
            self._send(Located(number, words))
        self._rows.cancel([number])
