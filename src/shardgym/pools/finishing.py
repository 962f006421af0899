"""From what a worker has written to settled rows."""

import pickle
from collections.abc import Sequence

from shardgym.pools.item import Item
from shardgym.pools.journal import Results
from shardgym.runtime.ledger import settle


def finish(items: Sequence[Item], results: Results, began: float) -> float:
    """Settle the first items, which ran one after another from `began`. Returns when the last one ended."""
    for item, ok, seconds, payload in zip(items, *results, strict=False):
        item.seconds, item.queued_seconds = seconds, began - item.read_at
        began += seconds
        if ok:
            item.result = payload
        else:
            item.failure = pickle.loads(payload)
    settle(items[: len(results.oks)])
    return began
