"""The actor through which a pool's owner and its copies write to each other, as Ray can call only actors.

Each copy has a named connection, on which letters arrive once and in order. After any failed call that is in
doubt, so the connection is dropped at both ends, and the copy opens another. The broker alone says which
connections exist and who is silent: it runs no user code, so it never takes its own stall for a silence.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, NamedTuple

from shardgym.cluster.protocol import Site
from shardgym.pools.sharing.letters import Sack, ToCopy, ToOwner

# The broker answers every second. It shares its node with the owner, which may be very busy.
SILENCE_SECONDS = 120.0
_POLL_SECONDS = 1.0
# A copy that is silent for this long may be dead, so its items wait until it is heard again.
_PARK_SECONDS = 4.0


class FromCopy(NamedTuple):
    letters: list[ToOwner]
    is_silent: bool


class FromOwner(NamedTuple):
    letters: list[ToCopy]
    silent_seconds: float


class _Connection:
    def __init__(self, now: float) -> None:
        self.to_owner: list[ToOwner] = []
        self.to_copy: list[ToCopy] = []
        self.news = asyncio.Event()
        self.heard_at = now


class Broker:
    """It dies with the owner, which is how copies learn of that. If it dies alone, Ray starts it again, empty.

    A copy that is silent for `patience_seconds` loses its connection. The owner drops all by raising its `epoch`.
    """

    def __init__(self, site: Site, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._clock = asyncio.get_running_loop().time
        self._connections: dict[str, _Connection] = {}
        self._epoch: int | None = None
        self._news = asyncio.Event()
        self._owner_heard_at = self._clock()

    async def join(self, name: str, former: str) -> None:
        await self.leave(former)
        self._connections.setdefault(name, _Connection(self._clock()))

    async def leave(self, name: str) -> None:
        if (connection := self._connections.pop(name, None)) is not None:
            connection.news.set()
            self._news.set()

    async def send_to_owner(self, name: str, letters: list[ToOwner]) -> None:
        if (connection := self._connections.get(name)) is not None:
            connection.to_owner += letters
            connection.heard_at = self._clock()
            self._news.set()

    async def receive_from_owner(self, name: str) -> FromOwner | None:
        """None if the connection has been dropped."""
        if (connection := self._connections.get(name)) is not None:
            connection.heard_at = self._clock()
            await _poll(connection.news)
        if connection is None or name not in self._connections:
            return None
        letters = Sack().fill_from(connection.to_copy)
        if connection.to_copy:
            connection.news.set()
        return FromOwner(letters, self._clock() - self._owner_heard_at)

    async def send_to_copies(self, letters: dict[str, list[ToCopy]]) -> None:
        for name in letters.keys() & self._connections.keys():
            self._connections[name].to_copy += letters[name]
            self._connections[name].news.set()

    async def receive_from_copies(self, epoch: int) -> dict[str, FromCopy]:
        """An entry for each connection that exists."""
        if self._epoch is None or epoch > self._epoch:
            before, self._epoch = self._epoch, epoch
            for name in [] if before is None else list(self._connections):
                await self.leave(name)
        self._owner_heard_at = self._clock()
        await _poll(self._news)
        if epoch != self._epoch:  # The owner has given up on this call.
            return {}
        entries, sack = {}, Sack()
        for name, connection in list(self._connections.items()):
            silence = self._clock() - connection.heard_at
            if silence > self._patience_seconds:
                await self.leave(name)
            else:
                entries[name] = FromCopy(sack.fill_from(connection.to_owner), silence > _PARK_SECONDS)
                if entries[name].letters and sack.is_full:  # The others come first in the next call.
                    self._connections[name] = self._connections.pop(name)
                    self._news.set()
        return entries


async def _poll(news: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_POLL_SECONDS):
            await news.wait()
    news.clear()


def patience_seconds(wait_timeout: float) -> float:
    """How long the owner or a copy may be silent. A `wait_timeout` that is short for leases does not cut it."""
    return max(wait_timeout, 600.0)


async def converse(sending: Coroutine[Any, Any, None], receiving: Coroutine[Any, Any, None]) -> None:
    """Run both directions of one end, until either raises."""
    tasks = [asyncio.create_task(sending), asyncio.create_task(receiving)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
