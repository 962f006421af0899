"""What waits for a worker: items, and requests for a lease."""

import asyncio
import contextlib
from collections.abc import Sequence

from shardgym.cluster.loop_thread import LoopThread, Wakeup
from shardgym.outcome import Failure
from shardgym.pools.item import SUSPECT_LOSSES, Item, fail_waiting, is_suspect
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.shares import Share, Turns
from shardgym.runtime.tasks import Tasks

_MOST_BATCH_BYTES = 4 * 2**20


class PoolQueue:
    """`put` is for the owner's items, and is safe from any thread. All else belongs to the loop."""

    def __init__(self, loop_thread: LoopThread, tasks: Tasks, workers: int) -> None:
        self.own = Share(workers)
        self.pace = self.own.pace
        self.clock = loop_thread.loop.time
        self.turns = Turns(self.own, self.clock)
        self.hosts_warned_of: set[str | None] = set()
        self._workers = workers
        self._wake = Wakeup(loop_thread, tasks.guarded(self.stir))
        self._refusal: Failure | None = None
        # For each idle worker, what wakes it, and whether it has run anything.
        self._idle: dict[asyncio.Event, bool] = {}

    def put(self, item: Item) -> None:
        self.own.items.append(item)
        if self._idle or self._refusal:
            self._wake()

    def put_back(self, share: Share, items: Sequence[Item]) -> None:
        share.items.extendleft(reversed(items))
        self.stir()

    def add_share(self) -> Share:
        self.turns.shares.append(share := Share(self._workers))
        return share

    def remove_share(self, share: Share) -> None:
        self.turns.shares.remove(share)
        share.ended = True

    def must_give_way(self, share: Share, item: Item) -> bool:
        """Whether a running item should be killed and queued again, as its holder is gone or may be."""
        others_wait = share.parked and (self.has_items() or self._has_leases())
        # A holder that lives, and is often silent, has to get its outcome in the end.
        return share.ended or (others_wait and item.attempts <= SUSPECT_LOSSES)

    def has_items(self) -> bool:
        return self.turns.next_for_items() is not None

    def _has_leases(self) -> bool:
        return self.turns.next_for_lease() is not None

    def refuse(self, failure: Failure | None) -> None:
        """Fail what waits, and all that comes, until this is called with None."""
        self._refusal = failure
        self.stir()

    def stir(self) -> None:
        """Wake an idle worker if there is work for it. That one wakes the next."""
        if self._refusal is not None:
            self.fail_items(self._refusal)
            self.fail_leases(self._refusal)
        elif self._idle and (self.has_items() or self._has_leases()):
            # A lease needs an unused worker, so items go to used ones where they can.
            wants_used = not self._has_leases()
            suited = (event for event, used in self._idle.items() if used == wants_used)
            event = next(suited, next(iter(self._idle)))
            del self._idle[event]
            event.set()

    def fail_items(self, failure: Failure) -> None:
        for share in self.turns.shares:
            fail_waiting([share.items.popleft() for _ in range(len(share.items))], failure, self.clock())

    def fail_leases(self, failure: Failure) -> None:
        for share in self.turns.shares:
            while share.leases:
                share.leases.popleft().end(failure)

    async def wait(self, used: bool, seconds: float) -> bool:
        """Idle until there may be work, and say whether there is."""
        event = asyncio.Event()
        # Listed first: a thread that adds an item after the look below then sees someone to wake.
        self._idle[event] = used
        try:
            if self.has_items() or self._has_leases():
                return True
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
            return event.is_set()
        finally:
            self._idle.pop(event, None)

    def take_lease(self) -> tuple[Share, LeaseState] | None:
        while (share := self.turns.next_for_lease()) is not None:
            if not (lease := share.leases.popleft()).ended:
                self.stir()
                return share, lease
        return None

    def take(self) -> tuple[Share, list[Item]]:
        """The next batch, whose items have one holder and one time limit. It is empty if there are none."""
        batch: list[Item] = []
        if (share := self.turns.next_for_items()) is None:
            self.stir()
            return self.own, batch
        queue = share.items
        size, room = share.pace.batch_size(len(queue), self.turns.is_contended(share)), _MOST_BATCH_BYTES
        call = None
        while queue and len(batch) < size and room > 0:
            item = queue[0]
            item_bytes, suspect = len(item.payload), item.attempts > SUSPECT_LOSSES and is_suspect(item)
            # A worker loads a batch whole, so a large item would count against the memory of those before it.
            if batch and (suspect or item_bytes > room):
                break
            if item.call is not call:
                if batch and item.call.timeout != batch[0].call.timeout:
                    break
                call = item.call if item.call.is_wanted() else None
            queue.popleft()
            if call is not None and call.is_behind:
                call.set_aside([item])
            elif call is not None:
                batch.append(item)
                room = 0 if suspect else room - item_bytes
        self.stir()
        return share, batch
