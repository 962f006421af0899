"""The block that `ShardSet.paused()` returns."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from shardgym.cluster.loop_thread import LoopThread
from shardgym.errors import ClosedError
from shardgym.shards.control.policy import Pause, PolicyOrder, Resume


class Paused:
    """For `with` and `async with`. `holder` is kept alive meanwhile, as it lets go when collected."""

    def __init__(
        self,
        loop_thread: LoopThread,
        order: Callable[[PolicyOrder], Coroutine[Any, Any, None]],
        timeout: float,
        holder: object,
    ) -> None:
        self._loop_thread = loop_thread
        self._order = order
        self._timeout = timeout
        self._holder = holder
        self._names: list[str] = []

    def _pause(self) -> Coroutine[Any, Any, None]:
        self._loop_thread.check_may_wait()
        self._names.append(uuid.uuid4().hex)
        return self._order(Pause(self._names[-1], self._timeout))

    async def _resume(self, name: str) -> None:
        async def resume() -> None:
            with contextlib.suppress(ClosedError):  # Then there is nothing left to hold.
                await self._order(Resume(name))

        # A second Ctrl-C must not leave the policy paused.
        await asyncio.shield(resume())

    def __enter__(self) -> None:
        pausing = self._pause()
        try:
            self._loop_thread.run(pausing)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._loop_thread.run(self._resume(self._names.pop()))

    async def __aenter__(self) -> None:
        pausing = self._pause()
        try:
            await self._on_our_loop(pausing)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(self._on_our_loop(self._resume(self._names.pop())))

    def _on_our_loop(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop_thread.loop)
        self._loop_thread.demand_time(future.done)
        return asyncio.wrap_future(future)
