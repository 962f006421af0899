"""One lease, as the pool's loop sees it."""

import asyncio
import pickle
from collections import deque
from typing import NamedTuple

from shardgym.cluster.loop_thread import Reply
from shardgym.outcome import Failure
from shardgym.pools.journal import Request, Result


class LeaseCall(NamedTuple):
    request: Request
    reply: Reply[Result]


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

    def answer(self, result: Result) -> None:
        """Reply to the oldest call."""
        if self.calls:
            self.calls.popleft().reply.set_result(result)

    def end(self, reason: Failure) -> None:
        """Fail every call, now and later, for the first reason given."""
        self.ended = self.ended or reason
        self.news.set()
        if not self.granted.done():
            self.granted.set_result(self.ended)
        while self.calls:
            self.answer(Result(False, 0.0, pickle.dumps(self.ended)))
