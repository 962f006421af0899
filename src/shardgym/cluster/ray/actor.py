"""The Ray actor that holds each of our objects, and runs each call once however often it is sent."""

import asyncio
import functools
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from shardgym.cluster.protocol import Site
from shardgym.cluster.ray.lifeline import Lifeline, open_lifeline
from shardgym.cluster.ray.plain import Packed, pack, unpack

#: A call may be sent again for this long from its start.
RESEND_SECONDS = 600.0
_KEEP_SECONDS = 1.5 * RESEND_SECONDS
_POLL_SECONDS = 0.02


class ShardgymActor:
    """Builds its object in the first call: an error in `__init__` would arrive as text only."""

    def __init__(self, factory: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._factory = factory
        self._args = args
        self._object: object = None
        self._running: set[int] = set()
        self._answers: dict[int, tuple[float, Packed | Exception]] = {}  # The oldest first.
        self._lifeline: asyncio.Task[Lifeline] | None = None

    async def call(self, message: Packed) -> Packed:
        """`settled` are the tickets that will not come again. It is None from a caller that never resends."""
        ticket, settled, method, args = unpack(message)
        if settled is None:
            return await self._run(ticket, method, args)
        self._forget(settled)
        while ticket in self._running:
            await asyncio.sleep(_POLL_SECONDS)
        answer: Packed | Exception
        if ticket in self._answers:
            _, answer = self._answers[ticket]
        else:
            try:
                answer = await self._run(ticket, method, args)
            except Exception as error:
                answer = error
            self._answers[ticket] = (time.monotonic(), answer)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _run(self, ticket: int, method: str, args: tuple[Any, ...]) -> Packed:
        if self._object is None:
            context = ray.get_runtime_context()
            address, host = ray.util.get_node_ip_address(), socket.gethostname()
            site = Site(context.get_node_id(), address, context.gcs_address, os.getpid(), host=host)
            self._object = self._factory(site, *self._args)
        self._running.add(ticket)
        try:
            return pack(await getattr(self._object, method)(*args))
        finally:
            self._running.discard(ticket)

    def _forget(self, settled: Sequence[int]) -> None:
        answers, long_ago = self._answers, time.monotonic() - _KEEP_SECONDS
        for ticket in settled:
            answers.pop(ticket, None)
        while answers and answers[oldest := next(iter(answers))][0] < long_ago:
            del answers[oldest]

    async def running(self, tickets: set[int]) -> set[int]:
        return tickets & self._running

    async def lifeline(self, caller_address: str) -> Lifeline | None:
        """None for a caller on this host, so that nothing listens for its sake."""
        if (address := ray.util.get_node_ip_address()) == caller_address:
            return None
        if self._lifeline is None:
            self._lifeline = asyncio.create_task(open_lifeline(address))
        return await self._lifeline


@functools.cache
def actor_class() -> Any:
    # Restarts are ours, as each has to run start-up again. Task events would cost more than the calls do.
    return ray.remote(max_restarts=0, max_concurrency=100_000, enable_task_events=False)(ShardgymActor)
