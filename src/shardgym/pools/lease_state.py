"""One lease, as the pool's loop sees it."""

import asyncio
from collections import deque
from typing import cast

from shardgym.cluster.reply import Reply
from shardgym.outcome import Failure
from shardgym.pools.finishing import finish
from shardgym.pools.item import Item
from shardgym.pools.journal import Request, Results
from shardgym.runtime.ledger import Call, Row, fail


class LeaseCall(Call):
    """One `run` or `call`. `reply` gives its row once that is settled."""

    def __init__(self, request: Request, index: int, reply: Reply[Row]) -> None:
        super().__init__(request.limit_seconds)
        self.key = request.keys[0] - index
        self.request = request
        self.reply = reply
        Item(self, index, b"", 1).read_at = 0.0  # It has its worker, and so counts no time in the queue.

    @property
    def rows(self) -> list[Item]:
        """Its row, while that is open."""
        return cast(list[Item], list(self.open_rows.values()))

    def deliver(self, rows: list[Row]) -> None:
        self.reply.set_result(rows[0])


class LeaseState:
    """`granted` gives None once a worker is set aside, or else why not. Methods belong to the loop."""

    def __init__(self, granted: Reply[Failure | None]) -> None:
        self.granted = granted
        self.calls: deque[LeaseCall] = deque()
        self.news = asyncio.Event()
        self.ended: Failure | None = None

    def call(self, call: LeaseCall) -> None:
        self.calls.append(call)
        self.news.set()
        if self.ended:
            self.end(self.ended)

    def answer(self, results: Results) -> None:
        """Reply to the oldest call, if there is a result."""
        if self.calls and results.oks:
            finish(self.calls.popleft().rows, results, 0.0)

    def end(self, reason: Failure) -> None:
        """Fail every call, now and later, for the first reason given."""
        self.ended = self.ended or reason
        self.news.set()
        if not self.granted.done():
            self.granted.set_result(self.ended)
        while self.calls:
            fail(self.calls.popleft().rows, self.ended)
