"""What a generation holds, and waiting until it holds nothing."""

import asyncio
from collections.abc import Callable

from shardgym.runtime.tasks import Tasks
from shardgym.shards.actor.row_deadlines import RowDeadlines
from shardgym.shards.messages import PATIENCE, Death, Occupancy
from shardgym.shards.worker.shared_state import DRAINING, EPISODES, MOST_EPISODES, VECTOR_ENVS

_POLL_SECONDS = 0.05
# Holders that have nothing here learn of the drain from their owner, and get this long for it.
_NOTICE_SECONDS = 0.25


def occupancy(rows: RowDeadlines, shared: memoryview) -> Occupancy:
    running = len(rows.begun(None, rows.last_number))
    waiting = len(rows.numbers()) - running
    return Occupancy(running, waiting, shared[EPISODES], shared[MOST_EPISODES], shared[VECTOR_ENVS])


class Drain:
    """`note(detail)` says what is left, or nothing once it is off. `end(death)` is called when nothing is."""

    def __init__(
        self,
        rows: RowDeadlines,
        shared: memoryview,
        tasks: Tasks,
        health_timeout: float,
        note: Callable[[str], None],
        end: Callable[[Death], None],
    ) -> None:
        self._mailboxes = rows.mailboxes
        self._shared = shared
        self._tasks = tasks
        self._absence_seconds = PATIENCE * health_timeout
        self._note = note
        self._end = end
        self._waiting: asyncio.Task[None] | None = None

    def turn(self, on: bool) -> None:
        if on != (self._waiting is not None):
            if self._waiting is not None:
                self._waiting.cancel()
            self._waiting = self._tasks.spawn(self._wait()) if on else None
            self._shared[DRAINING] = on
            self._note("it takes no new work" * on)

    async def _wait(self) -> None:
        """Until all work is done and its results are fetched. A client that stays away is taken for dead."""
        await asyncio.sleep(_NOTICE_SECONDS)
        while True:
            since = asyncio.get_running_loop().time() - self._absence_seconds
            owed = [box for box in self._mailboxes.values() if box.results.ids or box.numbers]
            counts = {
                "rows": sum(max(box.seen_at, box.receiving_until) >= since for box in owed),
                "episodes": self._shared[EPISODES],
                "vector envs": self._shared[VECTOR_ENVS],
            }
            if left := [name for name, count in counts.items() if count]:
                self._note(f"it still has {', '.join(left)}")
            elif not self._mailboxes.are_being_fetched():
                self._end(Death("It was drained and stopped, as asked.", deliberate=True, drained=not owed))
                return
            await asyncio.sleep(_POLL_SECONDS)
