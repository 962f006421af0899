"""The caller's side of an item: pickling it, and waiting for its outcome alone or in a stream."""

import functools
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any, cast

from shardgym.cluster.reply import Reply
from shardgym.outcome import Outcome
from shardgym.pools.engine import PoolEngine
from shardgym.pools.item import Item, Submission
from shardgym.runtime.ledger import Row, fail
from shardgym.runtime.read_ahead import MOST_HELD_BYTES, ReadAhead
from shardgym.runtime.streams import Stream, outcome_of
from shardgym.shipping import dumps, failure_of

UNLOADABLE = "The result cannot be unpickled"
UNPICKLABLE = "The item cannot be pickled"


class Single(Submission):
    """One submitted item. It holds `holder`, so that the pool is not collected while the item is under way."""

    def __init__(self, engine: PoolEngine, timeout: float, holder: object) -> None:
        super().__init__(timeout)
        self.future: Reply[Outcome] = Reply(engine.check_may_await_future)
        self._engine = engine
        self._holder = holder
        self._wanted: bool | None = None

    def send(self, index: int, value: Any) -> None:
        try:
            payload = dumps(value, "item")
        except BaseException as error:
            row = Row(self, index, b"", 1)
            self.open_rows.clear()
            row.failure = failure_of(error, UNPICKLABLE)
            outcome = outcome_of(row, UNLOADABLE)
            self._engine.metrics.count_one(outcome)
            self.future.set_result(outcome)
            return
        try:
            self._engine.ledger.add(self)
            item = Item(self, index, payload, 1)
            item.read_at = self._engine.loop_thread.loop.time()
            self._engine.queue.put(item)
        except BaseException:  # Ctrl-C. A row that is in no queue would hold the pool for ever.
            self._engine.ledger.discard(self)
            raise
        self._engine.loop_thread.demand_time(self._is_over)

    def _is_over(self) -> bool:
        return not self.open_rows

    def is_withdrawn(self) -> bool:
        return self.future.cancelled()

    def is_wanted(self) -> bool:
        if self._wanted is None:
            self._wanted = self.future.set_running_or_notify_cancel()
            if not self._wanted:
                self._engine.ledger.discard(self)
                self.open_rows.clear()
        return self._wanted

    def deliver(self, rows: list[Row]) -> None:
        self._engine.ledger.discard(self)
        if self.is_wanted():
            self._engine.callbacks.hand_over(functools.partial(self._resolve, rows[0]))

    def _resolve(self, row: Row) -> None:
        outcome = outcome_of(row, UNLOADABLE, masks=True)
        self._engine.metrics.count_one(outcome)
        self.future.set_result(outcome)


class Items(Stream):
    """The items of one map."""

    CLOSED = "The pool was shut down"
    UNLOADABLE = UNLOADABLE
    MASKS = True

    def __init__(self, engine: PoolEngine, items: Any, timeout: float, holder: object) -> None:
        super().__init__(engine, items, timeout, holder, ReadAhead(engine.workers, MOST_HELD_BYTES))
        if isinstance(items, Iterable) or not isinstance(items, AsyncIterable):
            self._source = iter(items)
        self._queue = engine.queue
        self._metrics = engine.metrics
        self._clock = engine.loop_thread.loop.time

    def window(self) -> int:
        return self._queue.pace.window()

    def send(self, index: int, value: Any) -> int:
        try:
            payload = dumps(value, "item")
        except BaseException as error:
            failure = failure_of(error, UNPICKLABLE)
            fail([Row(self, index, b"", 1)], failure)
            return 0
        item = Item(self, index, payload, 1)
        item.read_at = self._clock()
        self._queue.put(item)
        return len(payload)

    def queue_again(self, rows: Sequence[Row]) -> None:
        self._queue.put(cast(Item, rows[0]))

    def count(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        self._metrics.count(outcomes)
