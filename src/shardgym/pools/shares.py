"""Each holder's part of a pool's queue, and whose turn it is."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from shardgym.pools.batching import Pace
from shardgym.pools.item import Item
from shardgym.pools.lease_state import LeaseState

# What a batch costs at least, so that holders take turns even if no time passes.
_LEAST_CHARGE_SECONDS = 1e-4
# A holder that sends one item at a time is absent between two of them, and should still find short batches.
_CONTENDED_SECONDS = 5.0


class Share:
    """What one holder has queued, and how many workers it has.

    It is `parked` while its holder is silent, and gets no more workers then. It has `ended` once that is gone.
    """

    def __init__(self, workers: int) -> None:
        self.pace = Pace(workers)
        self.items: deque[Item] = deque()
        self.leases: deque[LeaseState] = deque()
        self.parked = self.ended = False
        self.batches = 0
        self.leased = 0
        self.used_seconds = 0.0
        self.lease_turn = 0

    @property
    def lease_claim(self) -> tuple[int, int]:
        return self.leased, self.lease_turn


class Turns:
    """A free worker goes to the holder that has the fewest, and among those to the one that has used least.

    Batches and leases are counted apart: a lease has no time limit, and its holder may be waiting for items.
    """

    def __init__(self, own: Share, clock: Callable[[], float]) -> None:
        self.shares = [own]
        self._clock = clock
        # Nobody counts as having used less than this, so a holder saves up no claim while it is idle.
        self._floor = 0.0
        self._latest = own
        self._contended_until = 0.0
        self._lease_turns = 0

    def next_for_items(self) -> Share | None:
        first = None
        for share in self.shares:
            if (
                share.items
                and not share.parked
                and (first is None or self._claim(share) < self._claim(first))
            ):
                first = share
        return first

    def _claim(self, share: Share) -> tuple[int, float]:
        return share.batches, max(share.used_seconds, self._floor)

    def next_for_lease(self) -> Share | None:
        first = None
        for share in self.shares:
            if share.leases and not share.parked and (first is None or share.lease_claim < first.lease_claim):
                first = share
        return first

    def is_contended(self, share: Share) -> bool:
        """Whether another holder has had items run lately."""
        return share is not self._latest or self._clock() < self._contended_until

    def begin_batch(self, share: Share) -> float:
        """The time, for `end_batch`."""
        began = self._clock()
        if share is not self._latest:
            self._latest, self._contended_until = share, began + _CONTENDED_SECONDS
        self._floor = share.used_seconds = max(share.used_seconds, self._floor)
        share.batches += 1
        return began

    def end_batch(self, share: Share, began: float) -> None:
        share.batches -= 1
        # Time that nobody else wanted is not held against the holder.
        if len(self.shares) > 1 and any(
            other.items or other.batches for other in self.shares if other is not share
        ):
            share.used_seconds += max(self._clock() - began, _LEAST_CHARGE_SECONDS)
        else:
            share.used_seconds += _LEAST_CHARGE_SECONDS

    @contextlib.contextmanager
    def lease_of(self, share: Share) -> Iterator[None]:
        self._lease_turns += 1
        share.lease_turn = self._lease_turns
        share.leased += 1
        try:
            yield
        finally:
            share.leased -= 1
