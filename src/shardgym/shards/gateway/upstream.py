"""One model's URLs: which are well, and which one a request goes to."""

import asyncio
import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from shardgym.backends.models import Model
from shardgym.shards.gateway.loopback import LoopbackHints
from shardgym.shards.gateway.setbacks import Setback
from shardgym.shards.messages import Traffic

# A URL that has failed is left alone for this long, and for this many times what the failure took to show.
_REST_SECONDS = 1.0
_REST_FACTOR = 6
# The longer an outage has lasted, the longer a request waits: up to this many times `endpoint_timeout`.
_MOST_PATIENCE = 4


@dataclass(eq=False)
class Url:
    """`attempts` are those under way, each with whether it may be moved off a silent URL.

    A `silent` one takes requests and answers none.
    """

    address: str
    down: bool = False
    silent: bool = False
    has_answered: bool = False
    rests_until: float = 0.0
    heard_at: float = 0.0
    last_turn: int = 0
    attempts: dict[asyncio.Timeout, bool] = field(default_factory=dict)

    @property
    def is_well(self) -> bool:
        return not self.down and not self.silent

    def resolve(self, path: str) -> str:
        """The gateway's `/v1` stands for the whole address. Other paths, such as `/tokenize`, lie beside it."""
        if path == "/v1" or path.startswith(("/v1/", "/v1?")):
            return self.address + path.removeprefix("/v1")
        return self.address.removesuffix("/v1") + path

    def call_off(self, *, all_of_them: bool) -> None:
        """Have attempts end, so that their requests are sent again."""
        for attempt, movable in self.attempts.items():
            if (all_of_them or movable) and attempt.when() is None:
                attempt.reschedule(0)


class Upstream:
    def __init__(self, model: Model, endpoint_timeout: float, hints: LoopbackHints | None = None) -> None:
        self.model = model
        self.endpoint_timeout = endpoint_timeout
        self.urls: list[Url] = []
        self.paused = False
        self.requests = self.repeats = self.failures = self.ended = 0
        self.seconds = 0.0
        self.answered_at = 0.0
        self.failed_last = False
        self._hints = hints or LoopbackHints()
        self._clock = asyncio.get_running_loop().time
        self._changed = asyncio.Event()
        self._turn = 0
        self._outage: tuple[float, float] | None = None  # Its first setback and its latest.
        self.move_to(model.urls)

    @property
    def traffic(self) -> Traffic:
        down = sum(not url.is_well for url in self.urls)
        return Traffic(self.requests, self.repeats, self.failures, self.ended, self.seconds, down)

    @property
    def holds_requests(self) -> bool:
        return self.paused or self._outage is not None

    def hint(self, address: str) -> str:
        """For a URL that takes no connection. One that has answered, or is paused, is where it should be."""
        known = self.paused or any(url.address == address and url.has_answered for url in self.urls)
        return "" if known else self._hints.explain(self.model.name, address)

    def count(self, failed: bool, seconds: float) -> None:
        """Take the end of a request."""
        self.ended += 1
        self.failures += failed
        self.seconds += seconds
        self.failed_last = failed

    def move_to(self, addresses: Sequence[str]) -> None:
        """Requests that are under way at any other URL are sent again."""
        old = {url.address: url for url in self.urls}
        wanted = dict.fromkeys(address.rstrip("/") for address in addresses)
        if wanted.keys() != old.keys():
            self.urls = [old.pop(address, Url(address)) for address in wanted]
            self._outage = None
            for url in old.values():
                url.call_off(all_of_them=True)
            self._announce()

    def pause(self, paused: bool) -> None:
        if paused != self.paused:
            self.paused, self._outage = paused, None
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def await_change(self, seconds: float | None) -> bool:
        """Whether the URLs or the pause changed within that time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._changed.wait()
        return False

    def pick(self, home: Url | None, tried: Container[Url]) -> Url | None:
        """A conversation stays at its `home` while that is well. Otherwise the least busy URL takes it."""
        if len(self.urls) <= 1:
            return self.urls[0] if self.urls else None
        if home in self.urls and home.is_well and home not in tried:
            return home
        now = self._clock()
        url = min(
            self.urls,
            key=lambda url: (
                url.silent,
                url.rests_until > now,
                url in tried,
                len(url.attempts),
                url.last_turn,
            ),
        )
        url.last_turn = self._turn = self._turn + 1
        return url

    def has_other(self, tried: Container[Url]) -> bool:
        now = self._clock()
        return any(url not in tried and not url.silent and url.rests_until <= now for url in self.urls)

    def note_answer(self, url: Url) -> None:
        url.down = url.silent = False
        url.has_answered = True
        url.rests_until, url.heard_at = 0.0, self._clock()
        self.answered_at, self._outage = url.heard_at, None

    def note_setback(self, url: Url, setback: Setback, took_seconds: float) -> None:
        now = self._clock()
        if setback.status is not None:
            url.heard_at = now
        if setback.kind != "flaky":
            url.down = setback.kind in ("unreachable", "down")
            slow = _REST_FACTOR * took_seconds * (setback.kind == "unreachable")
            url.rests_until = now + _REST_SECONDS + slow
            self._outage = (now - self._outage_seconds(), now)

    def _outage_seconds(self) -> float:
        """A trainer may stop its policy between steps, so time with no request is no part of one."""
        now = self._clock()
        if self._outage is None or now - self._outage[1] > max(self.endpoint_timeout, 2 * _REST_SECONDS):
            return 0.0
        return now - self._outage[0]

    def patience_seconds(self) -> float:
        """For a request that meets its first setback now. Rows that come late must not all fail in turn."""
        limit = self.endpoint_timeout
        return min(max(limit, self._outage_seconds()), _MOST_PATIENCE * limit)
