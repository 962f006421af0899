"""A replica's worker on the fake: the real runner, on the fake's loop instead of in a process."""

import asyncio
import contextlib
import contextvars
import dataclasses
import pickle
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

from shardgym.backends.base import AGENT, Backend, BackendContext, Catalog, agent_map_of
from shardgym.backends.registry import create_backend
from shardgym.cluster.loop_thread import LoopThread
from shardgym.config.backend_specs import spec_of
from shardgym.errors import ShardGymError
from shardgym.outcome import Failure
from shardgym.process.child import how_it_ended
from shardgym.process.stacks import Stack
from shardgym.shards.worker.frames import FrameReader
from shardgym.shards.worker.runner import Runner
from shardgym.shards.worker.shared_state import SIZE_BYTES
from shardgym.shards.worker_messages import ToWorker
from shardgym.testing.virtual_time import Process

# Ends the worker that the running code is in, with an exit code.
KILL_WORKER: contextvars.ContextVar[Callable[[int], None]] = contextvars.ContextVar("kill_worker")


@dataclasses.dataclass
class Script:
    """What a test has arranged for one shard, or one pool."""

    start_seconds: float = 0.0
    start_error: BaseException | None = None
    start_errors_left: float = 0
    runtime_env_seconds: float = 0.0
    runtime_env_error: str | None = None
    run: Callable[[Any], Any] | None = None
    agents: Sequence[str] | None = None
    servers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    async def start(self) -> None:
        """Take as long as was arranged, and then fail if that was."""
        await asyncio.sleep(self.start_seconds)
        if self.start_error is not None and self.start_errors_left > 0:
            self.start_errors_left -= 1
            raise self.start_error


def crash(exit_code: int = -signal.SIGSEGV) -> NoReturn:
    """Call this in an environment or a pool's item on a `FakeCluster` to kill its worker, as a segfault would."""
    kill = KILL_WORKER.get(None)
    if kill is None:
        raise ShardGymError("crash() works only inside an environment that runs on a FakeCluster.")
    kill(exit_code)
    raise asyncio.CancelledError


class _StandIn(Backend):
    """Takes the place of a shard's servers."""

    def __init__(self, context: BackendContext, script: Script) -> None:
        super().__init__(context)
        self._script = script

    async def start(self) -> Catalog:
        shard = self.context.shard
        paths = [PurePath(path) for path in shard.config_paths if "resources_servers" in PurePath(path).parts]
        sources = {path.stem: f"{path.stem}_simple_agent" for path in paths}
        agents = tuple(self._script.agents or sources.values() or shard.routes or [shard.name])
        tasksets = self.context.config.get("environment_server_routes", {})
        return Catalog(
            agents,
            sources={name: agent for name, agent in sources.items() if agent in agents},
            tasksets={name: agent for name, agent in tasksets.items() if agent in agents},
            servers={**dict.fromkeys(agents, AGENT), **self._script.servers},
            agent_map=agent_map_of(self.context.config),
        )

    def run(self, row: Any, route: str) -> Any:
        if self._script.run is None:
            name = self.context.shard.name
            raise ShardGymError(
                f"No NeMo Gym runs on a FakeCluster. Call cluster.host({name!r}, run=...) first."
            )
        return self._script.run(row)


class FakeWorker:
    can_block = False

    def __init__(
        self,
        pid: int,
        log_dir: str,
        script: Script,
        on_messages: Callable[[list[Any]], None],
        loop_thread: LoopThread,
    ) -> None:
        self.pid = pid
        self.log_dir = log_dir
        self.shared = memoryview(bytearray(SIZE_BYTES)).cast("q")
        self.process = Process()
        self._script = script
        self._on_messages = on_messages
        self._loop = asyncio.get_running_loop()
        self._actor_context = contextvars.copy_context()
        self._outbox: list[bytes] = []
        self._exit: asyncio.Future[int] = self._loop.create_future()
        self._runner = Runner(self._reply, self.shared, self._create, loop_thread)
        self.process.context.run(KILL_WORKER.set, self.kill)

    def _create(self, context: BackendContext) -> Backend:
        script = self._script
        stand_in = not spec_of(context.shard.backend).runs_on_fake or script.run is not None
        backend = _StandIn(context, script) if stand_in else create_backend(context)
        start = backend.start

        async def scripted_start() -> Catalog:
            context.progress("booting", "")
            await script.start()
            return await start()

        backend.start = scripted_start  # type: ignore[method-assign]
        return backend

    def send(self, message: ToWorker) -> None:
        self._loop.call_soon(self._deliver, pickle.dumps(message, 5), context=self.process.context)

    def _deliver(self, data: bytes) -> None:
        if self.process.alive:
            self._runner.chores.call(self._runner.receive, pickle.loads(data))

    def _reply(self, data: bytes) -> None:
        if self.process.alive:
            self._outbox.append(data)
            if len(self._outbox) == 1:
                self._loop.call_soon(self._flush, context=self._actor_context)

    def _flush(self) -> None:
        frames, self._outbox = self._outbox, []
        self._on_messages(FrameReader().feed(b"".join(frames)))

    def interrupt(self) -> None:
        """Blocking code takes no virtual time, so there is never any to interrupt."""

    async def frozen_stack(self, in_main_thread: bool) -> Stack:
        return ()

    def log_failure(self, key: int, failure: Failure, seconds: float | None) -> None:
        """The fake writes no files."""

    async def close_log(self) -> None:
        pass

    def kill(self, exit_code: int = -signal.SIGKILL) -> None:
        if self.process.alive:
            self.shared = memoryview(bytearray(self.shared)).cast(
                "q"
            )  # The runner's unwinding must not show.
            self._runner.abandon()
            self.process.kill()
            self._exit.set_result(exit_code)

    async def ended(self) -> tuple[str, bool]:
        code = await asyncio.shield(self._exit)
        return how_it_ended("The worker process", code), -code not in (signal.SIGKILL, signal.SIGTERM)

    async def stop(self, grace_seconds: float) -> None:
        if self.process.alive and self._runner.ready and grace_seconds:
            closing = self.process.context.run(self._loop.create_task, self._close())
            await asyncio.wait([closing], timeout=grace_seconds)
        self.kill()

    async def _close(self) -> None:
        with contextlib.suppress(Exception):
            await self._runner.close()
