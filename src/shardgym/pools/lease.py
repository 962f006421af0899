"""The sole use of one worker."""

import asyncio
import concurrent.futures
import itertools
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from shardgym.cluster.loop_thread import SIGNAL_POLL_SECONDS
from shardgym.config.fields import shown
from shardgym.errors import ClosedError, PoolTimeoutError, ShardConfigError, WorkerStartError
from shardgym.outcome import Failure, Outcome
from shardgym.pools.journal import Request, Result
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.results import decode, encode
from shardgym.pools.supervisor import PoolSupervisor

T = TypeVar("T")

_RETURNED = Failure("cancelled", "The lease was returned.")


class Lease:
    """A fresh worker that is the caller's alone, inside `with` or `async with`. It is replaced on return.

    Calls run in order, each under the pool's limits. Once one has ended the worker, the rest fail as
    `crashed`: they never run on a new worker that lacks the state.
    """

    def __init__(
        self, supervisor: PoolSupervisor, wait_seconds: float, limit: Callable[[float | None], float]
    ) -> None:
        self._supervisor = supervisor
        self._wait_seconds = wait_seconds
        self._limit = limit
        self._lease: LeaseState | None = None
        self._indices = itertools.count()

    def run(self, item: Any, *, timeout: float | None = None) -> Outcome:
        """Run one item, as the pool would."""
        return decode(next(self._indices), _block_on(self._send(item, None, timeout)))

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """Call any method of the worker's object."""
        return decode(next(self._indices), _block_on(self._send((args, kwargs), _named(method), None)))

    async def arun(self, item: Any, *, timeout: float | None = None) -> Outcome:
        """The awaitable `run`."""
        return decode(next(self._indices), await asyncio.wrap_future(self._send(item, None, timeout)))

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """The awaitable `call`."""
        reply = self._send((args, kwargs), _named(method), None)
        return decode(next(self._indices), await asyncio.wrap_future(reply))

    def _send(self, value: Any, method: str | None, timeout: float | None) -> Future[Result]:
        limit = self._limit(timeout)
        self._supervisor.check_open()
        if (lease := self._lease) is None:
            raise ClosedError("This lease is not held. Use it inside `with pool.lease() as worker:`.")
        reply: Future[Result] = Future()
        reply.set_running_or_notify_cancel()
        if isinstance(payload := encode(value), bytes):
            self._supervisor.loop_thread.post(lease.call, Request([payload], limit, limit, method), reply)
        else:
            reply.set_result((False, 0.0, pickle.dumps(payload)))
        return reply

    def _apply(self) -> Future[Failure | None]:
        self._supervisor.check_open()
        if self._lease is not None:
            raise ShardConfigError("This lease is held already. Call pool.lease() again for another worker.")
        lease = self._lease = LeaseState()
        queue = self._supervisor.queue

        def enter() -> None:
            queue.leases.append(lease)
            queue.stir()

        self._supervisor.loop_thread.post(enter)
        return lease.granted

    def _accept(self, granted: Future[Failure | None]) -> Self:
        if not granted.done():
            states = ", ".join(sorted({slot.state for slot in self._supervisor.slots}))
            raise PoolTimeoutError(
                f"No worker came free for a lease in {self._wait_seconds:g} s; all {len(self._supervisor.slots)} "
                f"are {states}. Return a lease, add workers, or raise wait_timeout."
            )
        if (refusal := granted.result()) is not None:
            raise (ClosedError if refusal.kind == "cancelled" else WorkerStartError)(refusal.message)
        return self

    def _give_back(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            self._supervisor.loop_thread.post(lease.end, _RETURNED)

    def __enter__(self) -> Self:
        granted = self._apply()
        try:
            _wait(granted, self._wait_seconds)
            return self._accept(granted)
        except BaseException:
            self._give_back()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._give_back()

    async def __aenter__(self) -> Self:
        granted = self._apply()
        try:
            await asyncio.wait([asyncio.wrap_future(granted)], timeout=self._wait_seconds)
            return self._accept(granted)
        except BaseException:
            self._give_back()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._give_back()


def _named(method: str) -> str:
    if not isinstance(method, str):
        raise ShardConfigError(
            f"call takes the name of a method first, not {shown(method)}. For an item, use run."
        )
    return method


def _wait(future: Future[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        concurrent.futures.wait([future], min(left, SIGNAL_POLL_SECONDS))


def _block_on(reply: Future[T]) -> T:
    _wait(reply, float("inf"))  # The call has its own limit, and so has each answer of its host.
    return reply.result()
