"""Both ends of a call to one of our actors, and finding out why a call has no answer yet."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from typing import Any

import ray

from shardgym.cluster.protocol import Delay, Site
from shardgym.cluster.ray.errors import translate
from shardgym.cluster.ray.lifeline import Lifeline, end_actor, open_lifeline, reach_host
from shardgym.cluster.ray.plain import Packed, pack, unpack


class ShardgymActor:
    """Builds its object in the first call: an error in `__init__` would arrive as text only."""

    def __init__(self, factory: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._factory = factory
        self._args = args
        self._object: object = None
        self._running: set[int] = set()
        self._lifeline: asyncio.Task[Lifeline] | None = None

    async def call(self, message: Packed) -> Packed:
        ticket, method, args = unpack(message)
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


class _Calls:
    """The tickets of the open calls to one actor."""

    def __init__(self, actor: Any) -> None:
        self.open: set[int] = set()
        asked = actor.lifeline.remote(ray.util.get_node_ip_address())
        self._lifeline: concurrent.futures.Future[Lifeline | None] = asked.future()

    @property
    def lifeline(self) -> Lifeline | None:
        return self._lifeline.result() if self._lifeline.done() and not self._lifeline.exception() else None


class Traffic:
    """The caller's end. Used on the loop only."""

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Any, _Calls] = weakref.WeakKeyDictionary()
        self._tickets = itertools.count(secrets.randbits(62))  # Apart from those of other callers.
        self._ending: set[asyncio.Task[None]] = set()

    async def call(self, actor: Any, method: str, args: tuple[Any, ...]) -> Any:
        """Raises `ClusterError`."""
        ticket = next(self._tickets)
        try:
            if (calls := self._calls.get(actor)) is None:
                calls = self._calls[actor] = _Calls(actor)
            calls.open.add(ticket)
            try:
                # At worst as one tuple, which Ray pickles whole. It would walk through a list item by item.
                return unpack(await actor.call.remote(pack((ticket, method, args))))
            finally:
                calls.open.discard(ticket)
        except Exception as error:
            raise translate(error) from None

    async def delay(self, actor: Any, seconds: float) -> Delay | None:
        if (calls := self._calls.get(actor)) is None:
            return None
        tickets, line = set(calls.open), calls.lifeline
        reaching = asyncio.create_task(reach_host(line)) if line else None
        try:
            with contextlib.suppress(Exception):  # The call itself gets any error of the actor's.
                async with asyncio.timeout(seconds):
                    running = await actor.running.remote(tickets)
                    return "transfer" if (tickets & calls.open) - running else None
            return "cut" if reaching is not None and not reaching.done() else None
        finally:
            if reaching is not None:
                reaching.cancel()

    def end(self, actor: Any) -> None:
        """See to it, in the background, that a killed actor ends as soon as its host can be reached."""
        if (calls := self._calls.pop(actor, None)) is not None and (line := calls.lifeline) is not None:
            self._ending.add(task := asyncio.create_task(end_actor(line)))
            task.add_done_callback(self._ending.discard)
