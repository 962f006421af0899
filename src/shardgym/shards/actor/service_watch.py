"""Watching a shard's gated services after its start.

A verifier whose sandbox is gone gives reward 0 without a sign. So a result counts only once the services
have been seen well after it.
"""

import asyncio
import contextlib
from collections.abc import Callable

from shardgym.config.plan import Readiness
from shardgym.shards.actor.readiness import Fetch, complaints_of

# A result waits for this share of its row's time at most, so slow rows cost a hosted service few requests.
_DELAY_SHARE = 0.05
_LEAST_GAP_SECONDS = 0.01


class ServiceWatch:
    """`current()` has the services to ask. `on_news(complaints)` follows each round, with "" if all is well."""

    def __init__(
        self, current: Callable[[], Readiness], fetch: Fetch, on_news: Callable[[str], None]
    ) -> None:
        self._current = current
        self._fetch = fetch
        self._on_news = on_news
        self._clock = asyncio.get_running_loop().time
        self._waiting: list[Callable[[], None]] = []
        self._gap_seconds = self._poll_seconds = current().poll_interval_seconds
        self._hurry = asyncio.Event()

    def vouch(self, row_seconds: float, then: Callable[[], None]) -> None:
        """Call `then` after the first round that begins from now on, and after that round's `on_news`."""
        if not self._current().services:
            then()
            return
        self._waiting.append(then)
        self._gap_seconds = min(self._gap_seconds, max(_DELAY_SHARE * row_seconds, _LEAST_GAP_SECONDS))
        self._hurry.set()

    async def run(self) -> None:
        asked_at = self._clock()
        while True:
            while (left := asked_at + self._gap_seconds - self._clock()) > 1e-4:
                self._hurry.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._hurry.wait()
            asked_at, self._gap_seconds = self._clock(), self._poll_seconds
            waiting, self._waiting = self._waiting, []
            self._on_news(await complaints_of(self._current(), self._fetch, starting=False))
            for then in waiting:
                then()
