"""The sole use of one worker."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Self

from shardgym.cluster.reply import Reply
from shardgym.config.fields import shown
from shardgym.errors import ClosedError, PoolTimeoutError, ShardConfigError, ShardGymError, WorkerStartError
from shardgym.outcome import Failure, Outcome, new_key
from shardgym.pools.engine import PoolEngine
from shardgym.pools.journal import Request
from shardgym.pools.lease_state import LeaseCall, LeaseState
from shardgym.pools.results import UNLOADABLE, UNPICKLABLE
from shardgym.runtime.ledger import Row, fail
from shardgym.runtime.streams import outcome_of
from shardgym.shipping import dumps, failure_of

_RETURNED = Failure("cancelled", "The lease was returned.")
_REFUSALS: dict[str, type[ShardGymError]] = {"cancelled": ClosedError, "timeout": PoolTimeoutError}


class Lease:
    """A fresh worker that is the caller's alone, inside `with` or `async with`. It is replaced on return.

    Calls run in order, each under the pool's limits. Once one has ended the worker, the rest fail as
    `crashed`: they never run on a new worker that lacks the state.
    """

    def __init__(
        self, engine: PoolEngine, wait_seconds: float, limit: Callable[[float | None], float]
    ) -> None:
        self._engine = engine
        self._wait_seconds = wait_seconds
        self._limit = limit
        self._state: LeaseState | None = None
        self._indices = itertools.count()

    def run(self, item: Any, *, timeout: float | None = None) -> Outcome:
        """Run one item, as the pool would."""
        return outcome_of(self._send(item, None, timeout).result(), UNLOADABLE, masks=True)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """Call any method of the worker's object."""
        return outcome_of(self._send((args, kwargs), _named(method), None).result(), UNLOADABLE)

    async def arun(self, item: Any, *, timeout: float | None = None) -> Outcome:
        """The awaitable `run`."""
        return outcome_of(await asyncio.wrap_future(self._send(item, None, timeout)), UNLOADABLE, masks=True)

    async def acall(self, method: str, /, *args: Any, **kwargs: Any) -> Outcome:
        """The awaitable `call`."""
        reply = self._send((args, kwargs), _named(method), None)
        return outcome_of(await asyncio.wrap_future(reply), UNLOADABLE)

    def _new_reply(self) -> Reply[Any]:
        reply: Reply[Any] = Reply(self._engine.loop_thread.check_may_wait)
        reply.set_running_or_notify_cancel()
        return reply

    def _send(self, value: Any, method: str | None, timeout: float | None) -> Reply[Row]:
        """The reply needs no deadline: the call has its limit, and so has each answer of its host."""
        limit = self._limit(timeout)
        self._engine.check_open()
        if (state := self._state) is None:
            raise ClosedError("This lease is not held. Use it inside `with pool.lease() as worker:`.")
        index, loop_thread = next(self._indices), self._engine.loop_thread
        call = LeaseCall(Request([], limit, limit, [new_key()], method), index, self._new_reply())
        try:
            call.request.payloads.append(dumps(value, "item" if method is None else "call's input"))
        except BaseException as error:
            fail(call.rows, failure_of(error, UNPICKLABLE))
        else:
            loop_thread.post(state.call, call)
            loop_thread.demand_time(call.reply.done)
        return call.reply

    def _new_state(self) -> LeaseState:
        self._engine.check_open()
        if self._state is not None:
            raise ShardConfigError("This lease is held already. Call pool.lease() again for another worker.")
        return LeaseState(self._new_reply())

    def _apply(self, state: LeaseState) -> Reply[Failure | None]:
        self._state = state
        self._engine.loop_thread.post(self._engine.queue_lease, state, self._wait_seconds)
        self._engine.loop_thread.demand_time(state.granted.done)
        return state.granted

    def _accept(self, refusal: Failure | None) -> Self:
        if refusal is not None:
            raise _REFUSALS.get(refusal.kind, WorkerStartError)(refusal.message)
        return self

    def _give_back(self) -> None:
        if self._state is not None:
            self._engine.loop_thread.post(self._state.end, _RETURNED)
            self._state = None

    def __enter__(self) -> Self:
        state = self._new_state()
        try:
            return self._accept(self._apply(state).result())
        except BaseException:
            self._give_back()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._give_back()

    async def __aenter__(self) -> Self:
        state = self._new_state()
        try:
            return self._accept(await asyncio.wrap_future(self._apply(state)))
        except BaseException:
            self._give_back()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._give_back()

    # Ctrl-C can strike between `__enter__` and the block, and the worker would stay leased for good.
    __del__ = _give_back


def _named(method: str) -> str:
    if not isinstance(method, str):
        raise ShardConfigError(
            f"call takes the name of a method first, not {shown(method)}. For an item, use run."
        )
    return method
