"""The host's handles on the warm parent and on one worker process."""

import asyncio
import contextlib
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from shardgym.outcome import Failure
from shardgym.pools import journal
from shardgym.pools.journal import Journal
from shardgym.process import stacks
from shardgym.process.child import Child, describe_exit
from shardgym.process.forking import ForkServer
from shardgym.process.log_folders import default_folder, new_job_id
from shardgym.process.stacks import Stack
from shardgym.process.tree import send_signal
from shardgym.runtime.failure_log import FailureLog
from shardgym.shipping import Imports, import_path

CLOSE_GRACE_SECONDS = 5.0
_STACK_SECONDS = 0.1
_STACK_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Recipe:
    """All that a host needs to make workers. `code` is what `worker.preload` loads."""

    code: bytes = field(repr=False)
    imports: Imports
    memory_cap: int | None
    start_timeout: float
    job_id: str = field(default_factory=new_job_id)


class Worker(Protocol):
    """What a host needs of a worker. `WorkerProcess` explains each; the fake cluster has one on its own loop."""

    pid: int
    journal: Journal

    @property
    def rang(self) -> bytes: ...
    @property
    def exit_code(self) -> int | None: ...
    @property
    def warden(self) -> int: ...
    def order(self, order: bytes) -> None: ...
    async def wait(self, seconds: float) -> None: ...
    def crash_trace(self) -> str | None: ...
    async def last_stack(self) -> Stack: ...
    async def kill(self) -> None: ...
    async def retire(self) -> None: ...
    def discard(self) -> None: ...


class Parent(Protocol):
    """Where a host's workers come from. `clock` is the one that they write into the journal."""

    recipe: Recipe
    proven: bool
    log_dir: str | None

    def clock(self) -> float: ...
    def warning(self) -> str: ...
    def log_failure(self, key: int, failure: Failure, seconds: float) -> None: ...
    def start_worker(self) -> Worker: ...
    async def obituary(self) -> str | None: ...
    async def close(self) -> None: ...


class WarmParent:
    """A fresh interpreter that has loaded the pool's code, and so holds no thread of its owner or of Ray.

    It starts on first use, and again if it has died. `proven` says that it has given a working worker.
    `first_path` goes before the owner's import path. With no `log_dir`, output goes where ours does.
    """

    def __init__(self, recipe: Recipe, first_path: list[str], log_dir: str | None = None) -> None:
        self.recipe = recipe
        self.proven = False
        self.log_dir = log_dir
        self._import_path = first_path
        self._warnings: list[str] = []
        # Ray does the same in its actors: a thread for each core in each worker would swamp the machine.
        self._env = {"OMP_NUM_THREADS": "1", **os.environ}
        self._server: ForkServer | None = None
        self._failures: FailureLog | None = None

    @classmethod
    def of_actor(cls, recipe: Recipe, number: int) -> "WarmParent":
        """An actor's own output goes to a file of Ray's that has no bound, so its workers get a log."""
        # The actor's own path has its runtime env. The owner's adds what lies on a shared file system.
        return cls(recipe, import_path(), default_folder(recipe.job_id, "pool", number))

    def clock(self) -> float:
        return time.monotonic()

    def warning(self) -> str:
        """New trouble with the log, if there is any."""
        if self.log_dir and self._server is not None:
            self._server.process.poll()
        return self._warnings.pop(0) if self._warnings else ""

    def log_failure(self, key: int, failure: Failure, seconds: float) -> None:
        if self.log_dir:
            with contextlib.suppress(OSError):
                self._failures = self._failures or FailureLog(self.log_dir, self._warnings.append)
                self._failures.write(key, failure, seconds)

    def start_worker(self) -> "WorkerProcess":
        return WorkerProcess(self)

    def fork(self, fds: list[int]) -> Child:
        if self._server is not None and self._server.process.poll() is not None:
            self._server.close()
            self._server = None
        if self._server is None:
            self.proven = False
            arguments = (self._import_path, self.recipe.imports, self.recipe.code)
            log = Path(self.log_dir, "worker.log") if self.log_dir else None
            self._server = ForkServer(
                "shardgym.pools.worker:preload", arguments, env=self._env, log=log, echo=True
            )
            self._server.process.on_trouble = self._warnings.append
        settings = [self.recipe.memory_cap, bool(self.log_dir)]
        return self._server.fork("shardgym.pools.worker:serve", settings, pass_fds=fds)

    async def obituary(self) -> str | None:
        """How the parent ended, if it has. Its forks read as killed a moment before that is known."""
        if self._server is None:
            return None
        with contextlib.suppress(TimeoutError):
            return describe_exit(await asyncio.wait_for(self._server.process.exited(), 0.5))
        return None

    async def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()
            await server.process.stopped()
        if self._failures is not None:
            await self._failures.close()


class WorkerProcess:
    """One worker. `pid` is 0 until it is built."""

    def __init__(self, parent: WarmParent) -> None:
        self.pid = 0
        self._warden = 0
        self._rang = b""
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        with contextlib.ExitStack() as undo:
            self.journal = journal.Journal()
            undo.callback(os.close, self.journal.fd)
            self._crash_log = journal.scratch_file()
            undo.callback(os.close, self._crash_log)
            self._bell, theirs = socket.socketpair()
            undo.enter_context(self._bell).setblocking(False)
            with theirs:
                self._child = parent.fork([self.journal.fd, theirs.fileno(), self._crash_log])
            self._loop.add_reader(self._bell, self._hear)
            undo.callback(self._loop.remove_reader, self._bell)
            self._descriptors = undo.pop_all()
        self._exit = asyncio.ensure_future(self._child.exited())
        self._exit.add_done_callback(lambda _: self._news.set())

    @property
    def rang(self) -> bytes:
        """What it has rung since the last order. Looks afresh: a stall of this process may have come between."""
        if not self._rang:
            self._hear()
        return self._rang

    @property
    def exit_code(self) -> int | None:
        """Set once the worker and all its descendants are gone."""
        return self._child.returncode

    @property
    def warden(self) -> int:
        """The process that the worker and all its descendants are under; 0 while there is none."""
        if not self._warden and (pid := self._child.pid) is not None:
            with contextlib.suppress(psutil.Error):
                self._warden = psutil.Process(pid).ppid()
        return self._warden

    def _hear(self) -> None:
        try:
            heard = self._bell.recv(1)
        except BlockingIOError:
            return
        except OSError:
            heard = b""
        if heard:
            self._rang = heard
            self._news.set()
        else:
            self._loop.remove_reader(self._bell)

    def order(self, order: bytes) -> None:
        self._rang = b""
        self._news.clear()
        with contextlib.suppress(OSError):  # It has died, which its warden reports.
            self._bell.send(order, socket.MSG_NOSIGNAL)

    async def wait(self, seconds: float) -> None:
        """Until it rings or dies, or the time is up."""
        if not self._rang and self.exit_code is None:
            timer = self._loop.call_later(seconds, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
                self._news.clear()

    def crash_trace(self) -> str | None:
        """Where Python was at a fatal signal."""
        return journal.read_from(self._crash_log).decode(errors="replace").strip() or None

    async def last_stack(self) -> Stack:
        """Where its item is, if that can be found within a moment. It runs no further, and has to be killed."""
        if not self.pid or self.exit_code is not None:
            return ()
        send_signal(self.pid, stacks.DUMP_ALL_SIGNAL)
        dump, until = b"", self._loop.time() + _STACK_SECONDS
        while self._loop.time() < until:
            await asyncio.sleep(_STACK_POLL_SECONDS)
            before, dump = dump, journal.read_from(self._crash_log)
            if dump == before and stacks.in_dump(dump, of_any_thread=False):
                break
        return stacks.in_dump(dump)

    async def kill(self) -> None:
        await self._child.stopped()

    async def retire(self) -> None:
        """Give an idle worker a moment for its `close()`."""
        self.order(journal.CLOSE)
        await self.wait(CLOSE_GRACE_SECONDS)

    def discard(self) -> None:
        """Have it killed without waiting, and let go of its files. Safe to repeat."""
        self._child.stop()
        self._descriptors.close()
