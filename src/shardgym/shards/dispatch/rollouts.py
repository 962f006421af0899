"""The caller's side of one `run_rollouts`: routing its rows, and forming their groups."""

from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass
from typing import Any

from shardgym.backends.routing import NoRouteError, Router
from shardgym.config.fields import Section
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.outcome import Failure, Outcome
from shardgym.runtime.ledger import Row, fail
from shardgym.runtime.streams import Stream
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.shards.dispatch.records import Group, ShardRow
from shardgym.shipping import dumps, failure_of

# A list is in memory anyway. Reading far ahead in it keeps one shard's backlog from idling the others.
_LIST_WINDOW = 65_536


@dataclass(frozen=True)
class Options:
    timeout: float | None
    route: str | None
    group_size: int
    retries: int

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        problems: list[ConfigProblem] = []
        read = Section(given, "", problems)
        options = cls(
            read.number("timeout", None),
            read.text("route", None),
            read.integer("group_size", 1),
            read.integer("retries", 0, least=0),
        )
        if problems:
            raise ShardConfigError(problems)
        return options


class Rollouts(Stream):
    CLOSED = "The shards were shut down"
    UNLOADABLE = "The result cannot cross between processes"

    def __init__(
        self, dispatcher: Dispatcher, router: Router, options: Options, rows: Any, holder: object
    ) -> None:
        super().__init__(dispatcher, rows, options.timeout, holder)
        self.group_size = options.group_size
        self._dispatcher = dispatcher
        self._router = router
        self._options = options
        far = isinstance(rows, list | tuple) and dispatcher.shard_count > 1
        self._least_window = max(options.group_size, _LIST_WINDOW if far else 0)
        self._forming: dict[str, list[ShardRow]] = {}

    def window(self) -> int:
        return max(self._dispatcher.window, self._least_window)

    def send(self, index: int, value: Any) -> None:
        shard = route = None
        try:
            shard, route = self._router.find(value, self._options.route)
            payload = dumps(value)
        except BaseException as error:
            failure = self._failure(error)
            refused = Row(self, index, b"")
            refused.shard, refused.route = shard, route
            fail([refused], failure)
        else:
            row = ShardRow(self, index, payload)
            row.shard, row.route = shard, route
            if self.group_size == 1:
                self._dispatcher.submit(Group([row], self._options.retries))
                return
            self._forming.setdefault(shard, []).append(row)
        if not (index + 1) % self.group_size:
            self.flush()

    def flush(self) -> None:
        while self._forming:
            rows = self._forming.pop(next(iter(self._forming)))
            self._dispatcher.submit(Group(rows, self._options.retries))

    def count(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        self._dispatcher.count(outcomes)

    @staticmethod
    def _failure(error: BaseException) -> Failure:
        if isinstance(error, NoRouteError):
            return Failure("unroutable", str(error))
        return failure_of(error, "The row cannot cross between processes")


def check_rows(rows: object, *, allow_async: bool = False) -> None:
    """Raises `ShardConfigError` for what is plainly not a collection of rows."""
    iterable = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
    if isinstance(rows, str | bytes | dict) or not (
        iterable or (allow_async and isinstance(rows, AsyncIterable))
    ):
        raise ShardConfigError(
            f"rows must be an iterable of rows, not one {type(rows).__name__}. Put a row in a list."
        )
