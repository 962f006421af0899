"""One input of a pool while it waits for a worker, and how long it has waited."""

import abc
from collections.abc import Iterable

from shardgym.outcome import Failure
from shardgym.runtime.ledger import Call, Row, fail

# An item that was with this many lost workers may be what ends them. It gets one last try, alone.
SUSPECT_LOSSES = 2
# Cuts are not an item's fault. But one that takes each of its hosts off the network has to end somewhere.
MOST_EXCUSED_LOSSES = 10


class Item(Row):
    """Its maker sets `read_at`, by the loop's clock. A constructor of its own would slow every item down.

    `excused` is set once it has been started again through no fault of its own.
    """

    __slots__ = ("excused", "read_at")

    excused: int
    read_at: float


class Submission(Call):
    """A call of one item, which its caller can take back until it has started."""

    @abc.abstractmethod
    def is_withdrawn(self) -> bool:
        """Unlike `is_wanted`, this does not count as the item's start."""


def is_suspect(item: Row) -> bool:
    """An item's `attempts` is one more than the number of times that it was lost."""
    return item.attempts - getattr(item, "excused", 0) > SUSPECT_LOSSES


def lose(items: Iterable[Item], excused: bool) -> tuple[list[Item], list[Item]]:
    """Count a loss against each item. Returns those that get another attempt, and those that have had their last."""
    again, spent = [], []
    for item in items:
        before = getattr(item, "excused", 0)
        if before >= MOST_EXCUSED_LOSSES if excused else is_suspect(item):
            spent.append(item)
        else:
            item.attempts, item.excused = item.attempts + 1, before + excused
            again.append(item)
    return again, spent


def is_awaited(item: Row) -> bool:
    """Other items stay in their queue, and are dropped as they leave it."""
    call = item.call
    withdrawn = call.is_withdrawn() if isinstance(call, Submission) else call.cancelled
    return item.index in call.open_rows and not withdrawn


def fail_waiting(items: Iterable[Item], failure: Failure, now: float) -> None:
    """Fail items that have waited until `now`, and never started."""
    still_open = [item for item in items if item.index in item.call.open_rows]
    for item in still_open:
        item.queued_seconds = now - item.read_at
    fail(still_open, failure)
