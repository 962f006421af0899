"""The main thread's handle on the episodes. Nothing is started, and no port is taken, until a holder asks."""

import asyncio
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardgym.backends.base import Backend, StartError
from shardgym.backends.wire import Endpoint
from shardgym.cluster.loop_thread import LoopThread, post
from shardgym.shards.worker_messages import FromWorker, Listening, Review, Reviewed

if TYPE_CHECKING:
    from shardgym.shards.worker.episodes.server import EpisodeServer

# The backend's own `close` has to fit in `CLOSE_SECONDS` too.
_CLOSE_SECONDS = 3.0
_POLL_SECONDS = 0.01


class EpisodeService:
    """`secrets` are kept out of failures."""

    def __init__(
        self,
        shared: memoryview,
        send: Callable[[FromWorker], None],
        fail: Callable[[str], None],
        loop_thread: LoopThread | None,
        failure_log: int | None,
    ) -> None:
        self.secrets: tuple[str, ...] = ()
        self._shared = shared
        self._send = send
        self._fail = fail
        self._loop_thread = loop_thread
        self._failure_log = failure_log
        self._server: EpisodeServer | None = None
        self._endpoint: Endpoint | None = None

    async def listen(self, backend: Backend) -> None:
        from shardgym.shards.worker.episodes.call_records import CallRecords
        from shardgym.shards.worker.episodes.randomness import keep_apart
        from shardgym.shards.worker.episodes.server import EpisodeServer

        if self._server is None:
            keep_apart()
            self._loop_thread = self._loop_thread or LoopThread(asyncio.SelectorEventLoop())
            here = functools.partial(post, asyncio.get_running_loop())
            review, fail = functools.partial(here, self._ask), functools.partial(here, self._fail)
            records = CallRecords(self._shared, self.secrets, self._failure_log)
            self._server = EpisodeServer(backend, self._shared, self._loop_thread, records, review, fail)
        try:
            adopt = functools.partial(self._post, self._server.adopt)
            self._endpoint = self._endpoint or await backend.context.listen(adopt, is_open=False)
        except StartError as error:
            self._send(Listening(str(error)))
        else:
            self._send(Listening(self._endpoint))

    def _post(self, function: Callable[..., object], *args: Any) -> None:
        assert self._server is not None and self._loop_thread is not None
        self._loop_thread.post(self._server.tasks.call, function, *args)

    def _ask(self, reviews: list[Review]) -> None:
        for review in reviews:
            self._send(review)

    def take(self, reviewed: Reviewed) -> None:
        if self._server is not None:
            self._post(self._server.take_review, reviewed)

    def hang_up(self) -> None:
        if self._server is not None:
            self._post(self._server.hang_up)

    async def end_all(self) -> None:
        """After `hang_up`: close the envs, and wait briefly for that."""
        if self._server is not None:
            self._post(self._server.host.end_all)
            for _ in range(int(_CLOSE_SECONDS / _POLL_SECONDS)):
                if not self._server.host.episodes:
                    return
                await asyncio.sleep(_POLL_SECONDS)

    def resume(self) -> None:
        if self._server is not None:
            self._post(setattr, self._server, "accepting", True)
