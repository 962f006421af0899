"""From what a worker has written to settled rows."""

import pickle
from collections.abc import Sequence

from shardgym.pools.journal import Results
from shardgym.runtime.ledger import Row, settle


def finish(items: Sequence[Row], results: Results) -> None:
    """Settle the first items with these results."""
    for item, ok, seconds, payload in zip(items, *results, strict=False):
        item.seconds = seconds
        if ok:
            item.result = payload
        else:
            item.failure = pickle.loads(payload)
    settle(items[: len(results.oks)])
