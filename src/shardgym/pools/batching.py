"""How many items to send to a worker at once."""

import math

from shardgym.runtime.read_ahead import MOST_HELD_BYTES

# A trip to an actor costs up to 4 ms on a busy machine, so a batch of this length spends under 1% on it.
_BATCH_SECONDS = 0.5
# While holders share the workers, an item of one may have to wait for a batch of another.
_CONTENDED_BATCH_SECONDS = 0.05
# A batch that is shorter than this is not worth splitting for the sake of balance.
_SHORT_BATCH_SECONDS = 0.02
_MOST_ITEMS = 4096
_LEAST_BUDGET_SECONDS = 0.02
_MOST_BUDGET_SECONDS = 0.75


class Pace:
    """Learns how long an item takes. A wrong guess costs little, as a batch is cut off at its budget."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._item_seconds: float | None = None
        self._result_bytes = 0.0

    def observe(self, items: int, seconds: float, result_bytes: int = 0) -> None:
        if items:
            # Slow to fall, as one small result, such as a failure, says little about the next.
            self._result_bytes = max(result_bytes / items, 0.9 * self._result_bytes)
            mean = max(seconds / items, 1e-7)
            self._item_seconds = mean if self._item_seconds is None else (self._item_seconds + mean) / 2

    def _items_in(self, seconds: float) -> int:
        if self._item_seconds is None:
            return 1
        return max(1, min(int(seconds / self._item_seconds), _MOST_ITEMS))

    def batch_size(self, queued: int, contended: bool = False) -> int:
        """Batches shrink as the queue does, so that the workers finish together."""
        share = math.ceil(queued / self._workers)
        balanced = max(math.ceil(share / 2), min(share, self._items_in(_SHORT_BATCH_SECONDS)))
        return min(balanced, self._items_in(_CONTENDED_BATCH_SECONDS if contended else _BATCH_SECONDS))

    def budget_seconds(self, items: int) -> float:
        """After this long, a batch's unstarted items go back to the queue."""
        expected = items * (self._item_seconds or 0.0)
        return min(_LEAST_BUDGET_SECONDS + 1.5 * expected, _MOST_BUDGET_SECONDS)

    def window(self) -> int:
        """How many items of one stream keep every worker in full batches, unless their results would pile up."""
        affordable = int(MOST_HELD_BYTES / self._workers / max(self._result_bytes, 1))
        return self._workers * max(2, min(4 * self._items_in(_BATCH_SECONDS), affordable))
