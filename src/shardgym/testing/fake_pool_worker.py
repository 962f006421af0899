"""A pool's worker on the fake: it speaks to the real host through a real journal, from the fake's loop."""

import asyncio
import contextlib
import inspect
import os
import pickle
import signal
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from shardgym.outcome import Failure
from shardgym.pools import journal
from shardgym.pools.journal import Journal, Request
from shardgym.pools.processes import CLOSE_GRACE_SECONDS, Recipe
from shardgym.pools.target import UNLOADABLE_ITEM, UNPICKLABLE_RESULT, Target, pickled_failure
from shardgym.process import stacks
from shardgym.process.stacks import Stack
from shardgym.shipping import dumps
from shardgym.testing.fake_worker import KILL_WORKER, Script
from shardgym.testing.virtual_time import Process


class FakeParent:
    log_dir: str | None = None

    def __init__(self, recipe: Recipe, script: Script, pids: Iterator[int]) -> None:
        self.recipe = recipe
        self.proven = False
        self._script = script
        self._pids = pids
        self._latest: FakePoolWorker | None = None

    def clock(self) -> float:
        return asyncio.get_running_loop().time()

    def warning(self) -> str:
        return ""

    def log_failure(self, key: int, failure: Failure, seconds: float) -> None:
        """The fake writes no files."""

    def start_worker(self) -> "FakePoolWorker":
        self._latest = FakePoolWorker(next(self._pids), self.recipe, self._script)
        return self._latest

    def kill(self) -> None:
        """SIGKILL the worker."""
        if self._latest is not None:
            self._latest.discard()
            self._latest = None  # It holds a file.

    async def obituary(self) -> str | None:
        return None

    async def close(self) -> None:
        self.kill()


class FakePoolWorker:
    """Only what an item awaits takes time. It has no processes, and so no memory to weigh."""

    warden = 0

    def __init__(self, own_pid: int, recipe: Recipe, script: Script) -> None:
        self.pid = 0
        self.rang = b""
        self.exit_code: int | None = None
        self.journal = Journal()
        weakref.finalize(self, os.close, self.journal.fd)
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self._process = Process()
        self._process.context.run(KILL_WORKER.set, self._exit)
        self._begin(self._build(own_pid, recipe, script))

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._work = work
        self._process.context.copy().run(self._loop.create_task, work).add_done_callback(self._ring)

    def _ring(self, _: object) -> None:
        if self._process.alive:
            self.rang = journal.DONE
            self._news.set()

    def _record(self, ok: bool, payload: bytes) -> float:
        if not self._process.alive:
            raise asyncio.CancelledError
        return journal.record(self.journal.fd, self._loop.time(), ok, payload)

    async def _build(self, own_pid: int, recipe: Recipe, script: Script) -> None:
        self._record(True, b"")
        try:
            await script.start()
            target, init_args, init_kwargs, warmup = pickle.loads(recipe.code)
            if warmup is not None:
                warmup()
            self._target = Target(target, init_args, init_kwargs)
        except BaseException as error:
            self._record(False, pickled_failure(error))
        else:
            self._record(True, dumps(own_pid))

    async def _run(self, request: Request) -> None:
        function = self._target.function(request.method)
        began = started = self._record(True, b"")
        room = journal.MOST_RESULT_BYTES
        for payload in request.payloads:
            ok, data = await _run_one(function, payload)
            ended, room = self._record(ok, data), room - len(data)
            if ended >= min(began + request.budget_seconds, started + request.limit_seconds) or room < 0:
                return
            started = ended

    async def _close(self) -> None:
        with contextlib.suppress(Exception):
            if inspect.iscoroutine(closing := self._target.close()):
                await closing

    def _exit(self, code: int) -> None:
        if self._process.alive:
            self._process.kill()
            self.exit_code = code
            self._news.set()

    def order(self, order: bytes) -> None:
        self.rang = b""
        self._news.clear()
        if self._process.alive and order == journal.RUN:
            self._begin(self._run(journal.read_request(self.journal.fd)))
        elif self._process.alive:
            self._begin(self._close())

    async def wait(self, seconds: float) -> None:
        if not self.rang and self.exit_code is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._news.wait()

    def crash_trace(self) -> str | None:
        return None

    async def last_stack(self) -> Stack:
        return stacks.of_awaitable(self._work)

    async def kill(self) -> None:
        self.discard()

    async def retire(self) -> None:
        self.order(journal.CLOSE)
        await self.wait(CLOSE_GRACE_SECONDS)

    def discard(self) -> None:
        self._exit(-signal.SIGKILL)


async def _run_one(function: Callable[[Any], Any], payload: bytes) -> tuple[bool, bytes]:
    blame = UNLOADABLE_ITEM
    try:
        item = pickle.loads(payload)
        blame = ""
        if inspect.iscoroutine(value := function(item)):
            value = await value
        blame = UNPICKLABLE_RESULT
        return True, dumps(value, "result")
    except BaseException as error:
        return False, pickled_failure(error, blame)
