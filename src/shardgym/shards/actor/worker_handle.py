"""The actor's handle on its worker process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from shardgym.cluster.loop_thread import post
from shardgym.cluster.protocol import Site
from shardgym.outcome import Failure
from shardgym.process.child import module_command, spawn
from shardgym.process.log_folders import default_folder
from shardgym.process.memory_files import memory_file
from shardgym.process.stacks import Stack
from shardgym.process.tree import send_signal
from shardgym.runtime.failure_log import FailureLog
from shardgym.runtime.tasks import Tasks
from shardgym.shards.actor.frozen_stacks import FrozenStacks
from shardgym.shards.messages import Assignment
from shardgym.shards.worker.frames import FrameReader, frame_parts
from shardgym.shards.worker.shared_state import INTERRUPT_SIGNAL, SIZE_BYTES, open_shared_state
from shardgym.shards.worker_messages import FromWorker, Listen, Note, ToWorker

_SOCKET_BUFFER_BYTES = 4 * 2**20
_READ_BYTES = 2**20


class Worker(Protocol):
    """What the actor needs of a worker. The fake cluster has one that runs on its own loop."""

    shared: memoryview
    log_dir: str
    #: Whether its code takes time without awaiting, which on the fake it does not.
    can_block: bool

    @property
    def pid(self) -> int | None: ...

    def send(self, message: ToWorker) -> None: ...

    def interrupt(self) -> None:
        """Raise in the row that the shared state names, or have it say where it is, if its code is running."""

    async def frozen_stack(self, in_main_thread: bool) -> Stack:
        """Where users' code holds a worker that does not answer, if that can be found within a moment."""

    def log_failure(self, key: int, failure: Failure, seconds: float | None) -> None:
        """Never blocks, and works after the worker's end too."""

    async def close_log(self) -> None:
        """Give the disk a moment for the last failures."""

    async def ended(self) -> tuple[str, bool]:
        """Wait for the end, and for its last messages. Returns how it ended, and whether by its own doing."""

    async def stop(self, grace_seconds: float) -> None:
        """End the worker and all its descendants, in a bounded time."""


def log_folder(assignment: Assignment) -> str:
    """A relative one is taken from the driver's folder if this host has it, and never from one that Ray deletes."""
    if not assignment.log_dir:
        return default_folder(assignment.job_id, assignment.shard, assignment.replica)
    bases = (Path(assignment.cwd), Path.cwd())
    base = next((each for each in bases if not _is_rays_copy(each) and os.path.isdir(each)), "~")
    return str(Path(os.path.expanduser(base), os.path.expanduser(assignment.log_dir)).absolute())


def _is_rays_copy(folder: Path) -> bool:
    return "runtime_resources" in folder.parts


class ProcessWorker:
    """Raises `OSError` if no process can be started."""

    can_block = True

    def __init__(
        self,
        site: Site,
        assignment: Assignment,
        tasks: Tasks,
        on_messages: Callable[[list[FromWorker]], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks
        self._on_messages = on_messages
        self._reader = FrameReader()
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._unsent: deque[memoryview] = deque()
        # Ray has already entered a runtime env's working_dir. Otherwise paths mean what they do on the driver.
        stays = _is_rays_copy(Path.cwd()) or not os.path.isdir(assignment.cwd)
        cwd = Path.cwd() if stays else Path(assignment.cwd)
        self.log_dir = log_folder(assignment)
        env = {**os.environ, **assignment.env, "PYTHONUNBUFFERED": "1", "RAY_ADDRESS": site.cluster_address}
        env.update(SHARDGYM_SHARD=assignment.shard, SHARDGYM_REPLICA=str(assignment.replica))
        env["SHARDGYM_LOG_DIR"] = self.log_dir
        if assignment.ports:
            env.update(
                SHARDGYM_PORT_LOW=str(assignment.ports[0]), SHARDGYM_PORT_HIGH=str(assignment.ports[-1])
            )
        paths = filter(None, sys.path)

        def complain(text: str) -> None:
            tasks.call(on_messages, [Note(text)])

        self._failures = FailureLog(self.log_dir, lambda text: post(self._loop, complain, text))
        self._stacks = FrozenStacks()
        self._channel, theirs = socket.socketpair()
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        with theirs, memory_file() as file:
            file.truncate(SIZE_BYTES)
            self.shared = open_shared_state(file.fileno())
            fds = [theirs.fileno(), file.fileno(), self._stacks.fd, self._failures.fd]
            command = module_command(sys.executable, "shardgym.shards.worker.main", *fds, *paths)
            self._child = spawn(command, env=env, cwd=cwd, log=Path(self.log_dir, "worker.log"), pass_fds=fds)
        self._child.on_trouble = complain
        self._channel.setblocking(False)
        self._loop.add_reader(self._channel, tasks.call, self._read)

    @property
    def pid(self) -> int | None:
        return self._child.pid

    def _read(self) -> bool:
        try:
            count = self._channel.recv_into(self._scratch)
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            self._loop.remove_reader(self._channel)
        elif messages := self._reader.feed(self._scratch[:count]):
            self._on_messages(messages)
        return count > 0

    def send(self, message: ToWorker) -> None:
        if type(message) is Listen:  # From now on the worker logs the failures of episodes.
            self._failures.start()
        self._unsent.extend(map(memoryview, frame_parts(message)))
        self._write()

    def _write(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                while self._unsent:
                    part = self._unsent[0]
                    if (sent := self._channel.send(part, socket.MSG_NOSIGNAL)) < len(part):
                        self._unsent[0] = part[sent:]
                        break
                    self._unsent.popleft()
        except OSError:  # The worker is dead, which `ended` reports.
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._channel, self._tasks.call, self._write)
        else:
            self._loop.remove_writer(self._channel)

    def interrupt(self) -> None:
        if self._child.poll() is None and self.pid:
            send_signal(self.pid, INTERRUPT_SIGNAL)

    async def frozen_stack(self, in_main_thread: bool) -> Stack:
        if self._child.poll() is not None or not self.pid:
            return ()
        return await self._stacks.look(self.pid, in_main_thread)

    def log_failure(self, key: int, failure: Failure, seconds: float | None) -> None:
        self._failures.write(key, failure, seconds)

    async def close_log(self) -> None:
        await self._failures.close()

    async def ended(self) -> tuple[str, bool]:
        code = await self._child.exited()
        while self._read():
            pass
        from_outside = -code in (signal.SIGKILL, signal.SIGTERM)
        return self._child.obituary("The worker process"), not from_outside

    async def stop(self, grace_seconds: float) -> None:
        await self._child.stopped(grace_seconds)
        self._stacks.close()
