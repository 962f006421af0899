"""The rows that still lack an outcome. Each gets one, and only one, whatever becomes of those who carry it."""

import abc
import itertools
import operator
from collections.abc import Iterable, Sequence

from shardgym.outcome import Failure, new_key


class Row:
    """One input, from when it is read until it is an `Outcome`. `payload` and `result` are pickles."""

    __slots__ = (
        "attempts",
        "call",
        "failure",
        "index",
        "payload",
        "queued_seconds",
        "replica",
        "result",
        "route",
        "seconds",
        "shard",
    )

    def __init__(
        self,
        call: "Call",
        index: int,
        payload: bytes,
        attempts: int = 0,
        shard: str | None = None,
        route: str | None = None,
    ) -> None:
        self.call = call
        self.index = index
        self.payload = payload
        self.attempts = attempts
        self.shard = shard
        self.route = route
        self.replica: int | None = None
        self.failure: Failure | None = None
        self.result: bytes | None = None
        self.seconds = self.queued_seconds = 0.0
        call.open_rows[index] = self


class Call(abc.ABC):
    """One caller's wait for some rows. The caller's thread opens them, and the loop settles them.

    Both touch `open_rows` in single steps, which the GIL keeps whole. A call that is `cancelled` wants no more
    work done. If it has a `refusal` too, its caller still waits, and each open row gets that failure.
    While it `is_behind`, too many of its results wait to be read, and its rows are `set_aside` as they leave a queue.
    A row's key, which is its id as a number, is the call's `key` plus the row's index.
    """

    is_behind = False
    priority: float = 0
    refusal: Failure | None = None

    def __init__(self, timeout: float | None) -> None:
        self.key = new_key()
        self.timeout = timeout
        self.cancelled = False
        self.open_rows: dict[int, Row] = {}

    def is_wanted(self) -> bool:
        """Asked as a row leaves its queue. If not, the row is dropped."""
        return not self.cancelled

    def set_aside(self, rows: "Sequence[Row]") -> None:
        """Keep these rows, which go together, and queue them again later. On the loop."""
        raise NotImplementedError

    def catch_up(self) -> None:  # noqa: B027
        """Queue again what was set aside. On the loop."""

    @abc.abstractmethod
    def deliver(self, rows: list[Row]) -> None:
        """Hand settled rows to the caller, without blocking."""


def settle(rows: Iterable[Row]) -> None:
    """Hand rows to their callers as they stand. One that was settled or cancelled before is passed over."""
    for call, theirs in itertools.groupby(rows, operator.attrgetter("call")):
        close = call.open_rows.pop
        if fresh := [row for row in theirs if close(row.index, None) is not None]:
            call.deliver(fresh)


def fail(rows: Iterable[Row], failure: Failure) -> None:
    rows = [row for row in rows if row.index in row.call.open_rows]
    for row in rows:
        row.failure, row.result = failure, None
    settle(rows)


class Ledger:
    """The calls that are under way on some shards, or on a pool. Any thread may add and discard."""

    def __init__(self) -> None:
        # Not the calls themselves: one whose caller is gone has to be collected.
        self._rows: dict[int, dict[int, Row]] = {}

    def add(self, call: Call) -> None:
        self._rows[id(call.open_rows)] = call.open_rows

    def discard(self, call: Call) -> None:
        self._rows.pop(id(call.open_rows), None)

    def is_empty(self) -> bool:
        # The newest first: a walk from the front would pass over every entry that was removed.
        return not any(reversed(self._rows.values()))

    def open_rows(self) -> list[Row]:
        """Wherever they are: this is what is left to go by when a task of ours has failed."""
        return [row for rows in list(self._rows.values()) for row in list(rows.values())]
