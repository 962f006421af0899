"""The thread that makes Ray's blocking calls for the loop, in order."""

import asyncio
import concurrent.futures
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from shardgym.cluster.head import LEAST_SILENCE_SECONDS, SilentHeadError
from shardgym.cluster.protocol import DisconnectedError
from shardgym.cluster.ray import private
from shardgym.cluster.ray.errors import translate
from shardgym.cluster.silence import answer_within

T = TypeVar("T")

# Ray itself gives a call up after this long.
_SILENCE_SECONDS = 60.0
_POLL_SECONDS = 0.25


class Control:
    """One for each connection, as a call to a head that was left may never return.

    The thread is a daemon, so that a dead cluster cannot hold up exit.
    """

    _lock = threading.Lock()
    _latest: ClassVar[dict[int, "Control"]] = {}

    def __init__(self, connection: object) -> None:
        self._connection = connection
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._busy_since = math.inf
        threading.Thread(target=self._serve, name="shardgym-ray", daemon=True).start()

    @classmethod
    def current(cls) -> "Control":
        with cls._lock:
            connection, latest = private.connection(), cls._latest.get(os.getpid())
            if latest is None or latest._connection != connection:
                if latest is not None:
                    latest._jobs.put(None)
                latest = cls._latest[os.getpid()] = cls(connection)
            return latest

    def is_connected(self) -> bool:
        return self._connection is not None and private.connection() == self._connection

    def check_connected(self) -> None:
        # With no Ray connected, most of Ray's calls would start a cluster of their own.
        if not self.is_connected():
            raise DisconnectedError("this process is no longer connected to the Ray cluster of these shards")

    async def ask(self, function: Callable[[], T]) -> T:
        """Its result. Raises `ClusterError`. If it is cancelled before its turn, it is not called."""
        try:
            return await answer_within(
                _SILENCE_SECONDS, self._post(function), lambda: SilentHeadError.after(_SILENCE_SECONDS)
            )
        except TimeoutError:
            raise SilentHeadError.after(_SILENCE_SECONDS) from None

    async def tell(self, function: Callable[[], object]) -> None:
        """Call a function that cleans up. A silent head is not waited for, and gets the call when it is back."""

        def insist() -> None:
            while True:
                try:
                    function()
                except TimeoutError:
                    time.sleep(_POLL_SECONDS)
                    self.check_connected()
                else:
                    return

        done = self._post(insist)
        done.add_done_callback(lambda _: done.cancelled() or done.exception())
        while not done.done() and time.monotonic() - self._busy_since < LEAST_SILENCE_SECONDS:
            await asyncio.wait([done], timeout=_POLL_SECONDS)
        if done.done():
            done.result()

    def _post(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        self.check_connected()
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((function, future))
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._run(*job)
            del job

    def _run(self, function: Callable[[], Any], future: concurrent.futures.Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            self._busy_since = time.monotonic()
            try:
                self.check_connected()
                future.set_result(function())
            except BaseException as error:
                future.set_exception(translate(error))
            self._busy_since = math.inf
