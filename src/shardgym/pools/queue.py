"""What waits for a worker: items, and requests for a lease."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence

from shardgym.cluster.loop_thread import LoopThread, Wakeup
from shardgym.outcome import Failure
from shardgym.pools.batching import Pace
from shardgym.pools.lease_state import LeaseState
from shardgym.runtime.ledger import Row, fail
from shardgym.runtime.tasks import Tasks

_MOST_BATCH_BYTES = 4 * 2**20
# An item that was with this many lost workers may be what ends them. It gets one last try, alone.
_SUSPECT_LOSSES = 2


def is_suspect(item: Row) -> bool:
    """An item's `attempts` is one more than the number of workers that were lost while they had it."""
    return item.attempts > _SUSPECT_LOSSES


class PoolQueue:
    """`put` is safe from any thread; all else belongs to the loop."""

    def __init__(self, loop_thread: LoopThread, tasks: Tasks, workers: int) -> None:
        self.pace = Pace(workers)
        self.items: deque[Row] = deque()
        self.leases: deque[LeaseState] = deque()
        self._wake = Wakeup(loop_thread, tasks.guarded(self.stir))
        self._refusal: Failure | None = None
        # For each idle worker, what wakes it, and whether it has run anything.
        self._idle: dict[asyncio.Event, bool] = {}

    def put(self, item: Row) -> None:
        self.items.append(item)
        if self._idle or self._refusal:
            self._wake()

    def put_back(self, items: Sequence[Row]) -> None:
        self.items.extendleft(reversed(items))
        self.stir()

    def refuse(self, failure: Failure | None) -> None:
        """Fail what waits, and all that comes, until this is called with None."""
        self._refusal = failure
        self.stir()

    def stir(self) -> None:
        """Wake an idle worker if there is work for it. That one wakes the next."""
        if self._refusal is not None:
            self.fail_items(self._refusal)
            while self.leases:
                self.leases.popleft().end(self._refusal)
        elif self._idle and (self.items or self.leases):
            # A lease needs an unused worker, so items go to used ones where they can.
            wants_used = not self.leases
            suited = (event for event, used in self._idle.items() if used == wants_used)
            event = next(suited, next(iter(self._idle)))
            del self._idle[event]
            event.set()

    def fail_items(self, failure: Failure) -> None:
        fail([self.items.popleft() for _ in range(len(self.items))], failure)

    async def wait(self, used: bool, seconds: float) -> bool:
        """Idle until there may be work, and say whether there is."""
        event = asyncio.Event()
        # Listed first: a thread that adds an item after the look below then sees someone to wake.
        self._idle[event] = used
        try:
            if self.items or self.leases:
                return True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
            return event.is_set()
        finally:
            self._idle.pop(event, None)

    def take_lease(self) -> LeaseState | None:
        while self.leases:
            if not (lease := self.leases.popleft()).ended:
                self.stir()
                return lease
        return None

    def take(self) -> list[Row]:
        """The next batch, whose items all have the same time limit. It is empty if there are none."""
        queue = self.items
        batch: list[Row] = []
        size, room = self.pace.batch_size(len(queue)), _MOST_BATCH_BYTES
        while queue and len(batch) < size and room > 0:
            item = queue[0]
            suspect = item.attempts > _SUSPECT_LOSSES
            # A worker loads a batch whole, so a large item would count against the memory of those before it.
            alone = suspect or len(item.payload) > room
            if batch and (alone or item.call.timeout != batch[0].call.timeout):
                break
            queue.popleft()
            if item.call.is_wanted():
                batch.append(item)
                room = 0 if suspect else room - len(item.payload)
        self.stir()
        return batch
