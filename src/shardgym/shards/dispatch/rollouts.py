"""The streams of `run_rollouts` and `run_groups`: how far they read ahead, and how they form groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from shardgym.outcome import Failure, Outcome
from shardgym.runtime.ledger import Row
from shardgym.runtime.read_ahead import ReadAhead
from shardgym.runtime.streams import Stream
from shardgym.shards.dispatch import sending
from shardgym.shards.dispatch.arguments import Terms
from shardgym.shards.dispatch.records import ShardRow
from shardgym.shards.group import Group

# A list is in memory anyway. Reading far ahead in it keeps one shard's backlog from idling the others.
_LIST_WINDOW = 65_536


@dataclass(frozen=True)
class Options:
    """The arguments of `run_rollouts` that `shardgym run` takes."""

    timeout: float | None
    route: str | None
    group_size: int
    retries: int

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        terms = Terms.checked(**given)
        return cls(terms.timeout, terms.route, terms.group_size, terms.retries)


class _ShardStream(Stream):
    CLOSED = "The shards were shut down"
    UNLOADABLE = sending.UNLOADABLE

    def __init__(self, sender: sending.Sender, rows: Any) -> None:
        replicas = len(sender.dispatcher.table.records)
        bounded = sender.terms.max_pending is None
        ahead = ReadAhead.for_replicas(replicas) if bounded else ReadAhead(replicas, math.inf)
        super().__init__(sender.dispatcher, rows, sender.terms.timeout, sender, ahead)
        self.priority = sender.terms.priority
        self.group_size = sender.terms.group_size
        self._sender = sender
        self._is_far = sender.dispatcher.shard_count > 1 and isinstance(rows, list | tuple)

    def _row_window(self) -> int:
        return max(self._sender.dispatcher.window, self.group_size, _LIST_WINDOW * self._is_far)

    def enter(self) -> None:
        super().enter()
        if self._has_end and self._sender.terms.max_pending is None:
            self._sender.all_given_at = self._sender.dispatcher.clock()
        self._sender.watch_deadline(self.refuse)

    def leave(self) -> None:
        super().leave()
        self._sender.forget_deadline()

    def queue_again(self, rows: Sequence[Row]) -> None:
        if (group := cast(ShardRow, rows[0]).group) is not None:
            self._sender.dispatcher.submit(group)

    def fail_open_rows(self, refusal: Failure) -> None:
        self._sender.dispatcher.cancel(self)

    def count(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        self._sender.explain(self, rows, outcomes)
        self._sender.count(self, rows, outcomes)


class Rollouts(_ShardStream):
    def __init__(self, sender: sending.Sender, rows: Any) -> None:
        super().__init__(sender, rows)
        self._forming: dict[str, list[ShardRow]] = {}

    def window(self) -> int:
        most = self._sender.terms.max_pending
        # A group is begun only if all of it fits.
        return self._row_window() if most is None else most - self.group_size + 1

    def send(self, index: int, value: Any) -> int:
        size = 0
        if rows := self._sender.open_rows(self, index, value):
            size = len(rows[0].payload)
            if self.group_size == 1:
                self._sender.submit(rows)
                return size
            self._forming.setdefault(rows[0].shard, []).extend(rows)
        if not (index + 1) % self.group_size:
            self.flush()
        return size

    def flush(self) -> None:
        while self._forming:
            self._sender.submit(self._forming.pop(next(iter(self._forming))))


class Groups(_ShardStream):
    def __init__(self, sender: sending.Sender, rows: Any) -> None:
        super().__init__(sender, rows)
        self._repeats = self.rows_per_value = sender.terms.repeats
        self._sizes: dict[int, int] = {}
        self._unfinished: dict[int, Group] = {}
        self._held = 0  # The outcomes in them.

    def window(self) -> int:
        # Outcomes that wait for a slow peer take no slot, and must not keep other groups from one.
        return self._sender.terms.max_pending or (self._row_window() + self._held) // self._repeats + 1

    def send(self, index: int, value: Any) -> int:
        self._unfinished[index] = Group(index, value, [])
        if rows := self._sender.open_rows(self, index * self._repeats, value):
            # The repeats share one pickle. The row itself is kept for its group, if no list keeps it anyway.
            self._sizes[index] = len(rows[0].payload) * (1 if self._is_list else 2)
            self._sender.submit(rows)
        return self._sizes.get(index, 0)

    def freed_bytes(self, rows: list[Row], items: list[Any]) -> int:
        return sum([self._sizes.pop(group.index, 0) for group in items])

    def gather(self, outcomes: list[Outcome]) -> list[Group]:
        whole = []
        for outcome in outcomes:
            index, outcome.index = divmod(outcome.index, self._repeats)
            theirs = self._unfinished[index].outcomes
            theirs.append(outcome)
            if len(theirs) == self._repeats:
                theirs.sort(key=lambda each: each.index)
                whole.append(self._unfinished.pop(index))
        self._held += len(outcomes) - len(whole) * self._repeats
        return whole
