"""What a generation holds, and waiting until it holds nothing."""

import asyncio
from collections.abc import Callable

from shardgym.shards.actor.row_deadlines import RowDeadlines
from shardgym.shards.messages import Death, Occupancy
from shardgym.shards.worker.shared_state import EPISODES, MOST_EPISODES, VECTOR_ENVS

_POLL_SECONDS = 0.05
# Holders that have nothing here learn of the drain from their owner, and get this long for it.
_NOTICE_SECONDS = 0.25


def occupancy(rows: RowDeadlines, shared: memoryview) -> Occupancy:
    running = len(rows.begun(None, rows.last_number))
    waiting = len(rows.numbers()) - running
    return Occupancy(running, waiting, shared[EPISODES], shared[MOST_EPISODES], shared[VECTOR_ENVS])


async def drained(
    rows: RowDeadlines, shared: memoryview, absence_seconds: float, on_waiting: Callable[[str], None]
) -> Death:
    """Once all work is done and its results are fetched. A client that stays away is taken for dead."""
    clock = asyncio.get_running_loop().time
    await asyncio.sleep(_NOTICE_SECONDS)
    while True:
        owed = [box for box in rows.mailboxes.values() if box.results.ids or box.numbers]
        present = [box for box in owed if clock() - max(box.seen_at, box.receiving_until) <= absence_seconds]
        left = {
            "rows": sum(len(box.numbers) + len(box.results.ids) for box in present),
            "episodes": shared[EPISODES],
            "vector envs": shared[VECTOR_ENVS],
        }
        if not any(left.values()) and not rows.mailboxes.are_being_fetched():
            return Death("It was drained and stopped, as asked.", deliberate=True, drained=not owed)
        on_waiting(", ".join(name for name, count in left.items() if count))
        await asyncio.sleep(_POLL_SECONDS)
