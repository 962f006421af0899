"""The caller's end of the calls to our actors: sending one again, and finding out why one has no answer yet."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any

import ray

from shardgym.cluster.protocol import Delay
from shardgym.cluster.ray.actor import RESEND_SECONDS
from shardgym.cluster.ray.errors import is_connection_error, translate
from shardgym.cluster.ray.lifeline import Lifeline, end_actor, reach_host
from shardgym.cluster.ray.plain import pack, unpack

# Ray gives up a node that is silent for so long.
_REACH_SECONDS = 60.0
_RESEND_PAUSE_SECONDS = 0.25
_MOST_RESENDS = 40


class _Calls:
    """The tickets of the open calls to one actor."""

    def __init__(self, actor: Any) -> None:
        self.open: set[int] = set()
        self.settled: list[int] = []  # The actor keeps the answers of these until it is told.
        asked = actor.lifeline.remote(ray.util.get_node_ip_address())
        self._lifeline: concurrent.futures.Future[Lifeline | None] = asked.future()

    @property
    def has_answered(self) -> bool:
        return self._lifeline.done()

    @property
    def lifeline(self) -> Lifeline | None:
        return self._lifeline.result() if self._lifeline.done() and not self._lifeline.exception() else None


async def _lives(line: Lifeline) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_REACH_SECONDS):
            if await reach_host(line):
                await asyncio.sleep(_RESEND_PAUSE_SECONDS)
                return True
    return False


class Traffic:
    """Used on the loop only."""

    def __init__(self, check_connected: Callable[[], None]) -> None:
        self._check_connected = check_connected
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
                if (line := calls.lifeline) is not None:
                    return await self._call_afar(actor, calls, line, ticket, method, args)
                # At worst as one tuple, which Ray pickles whole. It would walk through a list item by item.
                return unpack(await actor.call.remote(pack((ticket, None, method, args))))
            finally:
                calls.open.discard(ticket)
        except Exception as error:
            raise translate(error) from None

    async def _call_afar(
        self, actor: Any, calls: _Calls, line: Lifeline, ticket: int, method: str, args: tuple[Any, ...]
    ) -> Any:
        """A cut, or a router, may reset the connection to an actor that lives. Ray fails its open calls then."""
        settled, calls.settled = calls.settled, []
        message, began, resends = pack((ticket, settled, method, args)), time.monotonic(), 0
        try:
            while True:
                try:
                    return unpack(await actor.call.remote(message))
                except Exception as error:
                    again = is_connection_error(error) and resends < _MOST_RESENDS and await _lives(line)
                    if not again or time.monotonic() - began > RESEND_SECONDS:
                        raise
                    resends += 1
                    self._check_connected()
        finally:
            if not resends:  # Otherwise the first sending may yet arrive.
                calls.settled.append(ticket)

    async def delay(self, actor: Any, seconds: float, is_borrowed: bool) -> Delay | None:
        """A borrowed actor that has never answered us has been started, so it may be behind a cut."""
        if (calls := self._calls.get(actor)) is None:
            return None
        tickets, line = set(calls.open), calls.lifeline
        reaching = asyncio.create_task(reach_host(line)) if line else None
        try:
            with contextlib.suppress(Exception):  # The call itself gets any error of the actor's.
                async with asyncio.timeout(seconds):
                    running = await actor.running.remote(tickets)
                    return "transfer" if (tickets & calls.open) - running else None
            unreached = is_borrowed and not calls.has_answered if reaching is None else not reaching.done()
            return "cut" if unreached else None
        finally:
            if reaching is not None:
                reaching.cancel()

    def end(self, actor: Any) -> None:
        """See to it, in the background, that a killed actor ends as soon as its host can be reached."""
        if (calls := self._calls.pop(actor, None)) is not None and (line := calls.lifeline) is not None:
            self._ending.add(task := asyncio.create_task(end_actor(line)))
            task.add_done_callback(self._ending.discard)
