"""The gateway as its actor sees it: the models, the pause, and what became of each row's requests."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from shardgym.backends.models import Model
from shardgym.outcome import Failure
from shardgym.process.ports import allow_many_sockets
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import explained
from shardgym.shards.gateway.loopback import LoopbackHints
from shardgym.shards.gateway.setbacks import CONNECT_SECONDS
from shardgym.shards.gateway.traces import RunningRows, Trace
from shardgym.shards.gateway.upstream import Upstream, Url
from shardgym.shards.messages import PolicyState, Traffic
from shardgym.shards.worker.shared_state import FIRST_CALL
from shardgym.shards.worker_messages import Review

if TYPE_CHECKING:
    from shardgym.shards.gateway.exchange import Exchange
    from shardgym.shards.gateway.server import Server

# The time that the gateway gets to see that a client has closed a connection.
CLOSING_SECONDS = 0.25
# A call's trace stays if its episode was closed under it. Beyond this many, the oldest go.
_MOST_CALL_TRACES = 100_000
_FILE_POLL_SECONDS = 0.5
_START_POLL_SECONDS = 1.0


class Gateway:
    """It is in the actor, as users' code may block the worker. Until `open`, as on the fake, it has no URL."""

    rows: RunningRows

    def __init__(
        self, tasks: Tasks, endpoint_timeout: float, policy: PolicyState, hints: LoopbackHints | None = None
    ) -> None:
        self.url = ""
        # Other users of the host can reach the port, and the gateway adds the keys.
        self.secret = secrets.token_hex(16)
        self.on_use: Callable[[], None] = lambda: None  # Called before the first request is read.
        self.tasks = tasks
        self.policy = policy
        self.hints = hints or LoopbackHints()
        self.on_doubt: Callable[[], None] = lambda: None  # Called when `doubts` has changed.
        self.upstreams: dict[str, Upstream] = {}
        self.traces: dict[int, Trace] = {}
        # Requests under way that name no running row: the model, the last row begun by then, the time, the outage.
        self.unnamed: dict[Exchange, tuple[Upstream, int, float, Callable[[], Failure | None]]] = {}
        self._call_traces: OrderedDict[int, Trace] = OrderedDict()
        self._unaccounted: dict[Upstream, tuple[float, Failure]] = {}  # The last such failure, and its time.
        self._doubts: dict[Url, str] = {}
        self._endpoint_timeout = endpoint_timeout
        self._listener: socket.socket | None = None
        self._server: Server | None = None

    def open(self) -> None:
        """Take a port. aiohttp takes 0.2 s to import, so the server comes with the first request."""
        allow_many_sockets()
        listener = self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{self.secret}"
        asyncio.get_running_loop().add_reader(listener, self.tasks.call, self._serve, listener)

    def _serve(self, listener: socket.socket) -> None:
        from shardgym.shards.gateway.server import Server

        asyncio.get_running_loop().remove_reader(listener)
        self.on_use()
        self._server = Server(self)
        self.tasks.spawn(self._server.listen(listener))

    async def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            if self._server is None:
                asyncio.get_running_loop().remove_reader(listener)
            else:
                await self._server.close()
            listener.close()

    def add(self, models: Iterable[Model]) -> None:
        for model in models:
            upstream = self.upstreams[model.name] = Upstream(model, self._endpoint_timeout, self.hints)
            self._apply(upstream, moved=True)
            if model.url_file is not None:
                self.tasks.spawn(self._follow_file(upstream, model.url_file))

    def steer(self, policy: PolicyState) -> None:
        moved, self.policy = policy.moves != self.policy.moves, policy
        for upstream in self.upstreams.values():
            self._apply(upstream, moved)

    def _apply(self, upstream: Upstream, moved: bool) -> None:
        if upstream.model.is_policy:
            if moved and self.policy.urls:
                upstream.move_to(self.policy.urls)
            upstream.pause(self.policy.paused)
        self._try_loopback(upstream)

    @property
    def doubts(self) -> str:
        """The loopback URLs at which nothing has listened yet, each with its hint."""
        return "; ".join(filter(None, self._doubts.values()))

    def _try_loopback(self, upstream: Upstream) -> None:
        """Without waiting for a row to need them."""

        async def until_it_listens(url: Url) -> None:
            while url in upstream.urls and not upstream.paused:
                if (error := await _connection_error(upstream, url.address)) is None:
                    break
                if error != self._doubts[url] and url in upstream.urls:
                    self._doubts[url] = error
                    self.on_doubt()
                await asyncio.sleep(_START_POLL_SECONDS)
            if self._doubts.pop(url):
                self.on_doubt()

        for url in upstream.urls if self.url else ():
            if url not in self._doubts and not url.has_answered and self.hints.may_apply(url.address):
                self._doubts[url] = ""
                self.tasks.spawn(until_it_listens(url))

    async def _follow_file(self, upstream: Upstream, path: str) -> None:
        """As in Gym, a URL that has been withdrawn is used for a grace only: another job may get that host."""
        clock = asyncio.get_running_loop().time
        seen: tuple[str, float] | None = None
        published_at = clock()
        first = True
        while True:
            steered = upstream.model.is_policy and bool(self.policy.urls)
            with contextlib.suppress(OSError):  # The file system's trouble is not the server's.
                if (now := await asyncio.to_thread(_published, path)) is not None:
                    published_at = clock()
                    if now != seen and not (first and steered):  # Of the two, the later word holds.
                        upstream.move_to([now[0]])
                        self._try_loopback(upstream)
                elif clock() - published_at > upstream.model.url_file_grace_seconds and not steered:
                    upstream.move_to([])
                seen, first = now, False
            await asyncio.sleep(_FILE_POLL_SECONDS)

    async def await_models(
        self, seconds: float, have_begun: Callable[[], bool], on_waiting: Callable[[str], None]
    ) -> None:
        """Return once each model has a URL that takes connections. Raises `TimeoutError`.

        The seconds count only once they `have_begun`: as in Gym, they do not cut short the servers' own start.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        while complaints := "; ".join(
            filter(None, await asyncio.gather(*map(_absence, self.upstreams.values())))
        ):
            if not have_begun():
                deadline = clock() + seconds
            elif clock() >= deadline:
                raise TimeoutError(
                    f"{complaints} after {seconds:g} s. Start that server, correct its URL, or raise "
                    "model_endpoint_readiness_timeout_seconds (0 skips this wait)."
                )
            on_waiting(complaints)
            await asyncio.sleep(_START_POLL_SECONDS)

    def serves(self, url: str) -> bool:
        """Whether it is a page, such as `/health`, of a model whose requests come through us, now or once."""
        steered = self.policy.paused or bool(self.policy.urls)
        return any(
            _is_page_of(url, address)
            for each in self.upstreams.values()
            if each.model.is_gyms or each.requests or (each.model.is_policy and steered)
            for address in (*each.model.urls, *(one.address for one in each.urls))
        )

    def may_yet_fail_rows(self) -> bool:
        """A client that gives up on a request may get its result to us before we see its connection close."""
        return bool(self.unnamed) and any(each.holds_requests for each in self.upstreams.values())

    def traffic(self) -> Mapping[str, Traffic]:
        return {name: upstream.traffic for name, upstream in self.upstreams.items() if upstream.requests}

    def trace(self, number: int) -> Trace | None:
        if number >= FIRST_CALL:
            if len(self._call_traces) > _MOST_CALL_TRACES:
                self._call_traces.popitem(last=False)
            return self._call_traces.setdefault(number, Trace())
        if number not in self.traces and self.rows.is_running(number):
            self.traces[number] = Trace()
        return self.traces.get(number)

    def fail_unaccounted(self, upstream: Upstream, last_begun: int, failure: Failure) -> None:
        """Fail the rows, and the calls of episodes, that a request with no number may belong to."""
        self._unaccounted[upstream] = asyncio.get_running_loop().time(), failure
        self.rows.fail(self.rows.begun(upstream.model.routes, last_begun), failure)

    def review_call(self, call: Review, seconds: float) -> Failure | None:
        """As `review`, for a call of an episode."""
        trace = self._call_traces.pop(call.number, None)
        for upstream, (at, outage) in self._unaccounted.items():
            if at >= call.began and _is_for(upstream, call.route):
                return outage
        if trace is None:
            failure = self.review(0, call.route, call.failure, seconds)[0]
        else:
            failure = trace.given_up or trace.review(call.failure, seconds)[0]
        if failure is None or failure.kind != "timeout":
            return failure
        if trace is None:
            return explained(failure, self._unnamed_waits(call.route, lambda _, began: began >= call.began))
        # The worker has dropped the call already, which may have closed its request.
        at, words = trace.abandoned or (0.0, "")
        is_closed = not trace.waits and at > call.began + seconds - CLOSING_SECONDS
        return explained(failure, words if is_closed else trace.describe())

    def waits_of(self, number: int, route: str, runs_alone: bool) -> tuple[str, bool]:
        """For a row that times out: a sentence on its requests, if any, and whether it is surely waiting for one."""
        if (trace := self.traces.get(number)) is not None:
            return trace.describe(), bool(trace.waits)
        if runs_alone:
            own = next((each for each, (_, last, *_) in self.unnamed.items() if last == number), None)
            return ("", False) if own is None else (own.describe(), True)
        return self._unnamed_waits(route, lambda last_begun, _: number <= last_begun), False

    def _unnamed_waits(self, route: str, came_after: Callable[[int, float], bool]) -> str:
        """A Python env's requests name no row. Of each model's, this tells the oldest that may be the row's."""
        oldest: dict[Upstream, Exchange] = {}
        for exchange, (upstream, last_begun, began, _) in self.unnamed.items():
            if upstream not in oldest and came_after(last_begun, began) and _is_for(upstream, route):
                oldest[upstream] = exchange
        now = asyncio.get_running_loop().time()
        return " ".join(
            f"A request that may be its own had waited {now - each.began:.1f} s for {each.model}, at {each.request}."
            for each in oldest.values()
        )

    def review(
        self, number: int, route: str, failure: Failure | None, seconds: float
    ) -> tuple[Failure | None, bool]:
        """For a row that ends: its true failure, and whether the models are, or may be, the cause."""
        if (trace := self.traces.pop(number, None)) is not None:
            return trace.review(failure, seconds)
        if failure is None or failure.kind != "timeout":
            return failure, failure is not None and self._is_troubled(route)
        for upstream, last_begun, began, held_up in self.unnamed.values():
            may_be_its = number <= last_begun and _is_for(upstream, route)
            if may_be_its and upstream.answered_at < began and (outage := held_up()):
                return outage, True
        # Only a backend that sends all its requests our way shows that a row waited for none.
        return failure, bool(self.unnamed) or not any(each.model.is_gyms for each in self.upstreams.values())

    def _is_troubled(self, route: str) -> bool:
        return any(each.failed_last and _is_for(each, route) for each in self.upstreams.values())


def _is_for(upstream: Upstream, route: str) -> bool:
    return upstream.model.routes is None or route in upstream.model.routes


def _is_page_of(url: str, address: str) -> bool:
    """A deeper path beside the model's may be another service behind the same ingress."""
    address = address.rstrip("/")
    return url.startswith(f"{address}/") or url.rpartition("/")[0] == address.removesuffix("/v1")


def _published(path: str) -> tuple[str, float] | None:
    try:
        url = Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
        return (url, os.stat(path).st_mtime) if url else None
    except FileNotFoundError:
        return None


async def _absence(upstream: Upstream) -> str | None:
    """Why no URL of the model can be reached, if that may change. As in Gym, an unknown host will not."""
    if not upstream.model.is_gyms:
        return None
    errors = await asyncio.gather(*(_connection_error(upstream, url.address) for url in upstream.urls))
    if not upstream.urls:
        return f"{upstream.model.name} has no URL in {upstream.model.url_file}"
    return "; ".join(filter(None, errors)) if all(errors) else None


async def _connection_error(upstream: Upstream, address: str) -> str | None:
    try:
        parts = urlsplit(address)
        async with asyncio.timeout(CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(
                parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            )
        writer.close()
    except (ValueError, socket.gaierror):
        return None
    except OSError as error:
        return (
            f"{upstream.model.name} cannot reach {address} ({type(error).__name__}{upstream.hint(address)})"
        )
    return None
