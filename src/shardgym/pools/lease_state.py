"""One lease, as the pool's loop sees it."""

import asyncio
import pickle
from collections import deque
from concurrent.futures import Future

from shardgym.outcome import Failure
from shardgym.pools.journal import Request, Result


class LeaseState:
    """`granted` gives None once a worker is set aside, or else why not. Methods belong to the loop."""

    def __init__(self) -> None:
        self.granted: Future[Failure | None] = Future()
        self.granted.set_running_or_notify_cancel()
        self.calls: deque[tuple[Request, Future[Result]]] = deque()
        self.news = asyncio.Event()
        self.ended: Failure | None = None

    def call(self, request: Request, reply: Future[Result]) -> None:
        self.calls.append((request, reply))
        self.news.set()
        if self.ended:
            self.end(self.ended)

    def answer(self, result: Result) -> None:
        """Reply to the oldest call."""
        if self.calls:
            self.calls.popleft()[1].set_result(result)

    def end(self, reason: Failure) -> None:
        """Fail every call, now and later, for the first reason given."""
        self.ended = self.ended or reason
        self.news.set()
        if not self.granted.done():
            self.granted.set_result(self.ended)
        while self.calls:
            self.answer((False, 0.0, pickle.dumps(self.ended)))
