"""An event loop whose clock jumps to the next timer, and whose simulated processes can be killed."""

import asyncio
import contextvars
import selectors
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from shardgym.backends.listener import Listener
from shardgym.cluster.loop_thread import LoopThread

_LULL_SECONDS = 1.0


class Process:
    """The tasks and timers that were started in one context."""

    def __init__(self) -> None:
        self.alive = True
        self.tasks: set[asyncio.Task[Any]] = set()
        self.context = contextvars.copy_context()
        self.context.run(CURRENT.set, self)

    def kill(self) -> None:
        self.alive = False
        for task in self.tasks:
            task.cancel()


CURRENT: contextvars.ContextVar[Process | None] = contextvars.ContextVar("process", default=None)


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.demands: deque[Callable[[], bool]] = deque()
        self.patient_demands: deque[Callable[[], bool]] = deque()
        self.threads = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if (events := super().select(0)) or timeout == 0:
            return events
        while self.demands and self.demands[0]():  # One that is not met is enough, however many callers wait.
            self.demands.popleft()
        while self.patient_demands and self.patient_demands[0]():
            self.patient_demands.popleft()
        if self.patient_demands and not self.demands:
            if events := super().select(_LULL_SECONDS):
                return events
            self.demands.append(self.patient_demands.popleft())
        if timeout is None or not self.demands or self.threads:
            return super().select()
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self.clock = _JumpingSelector()
        super().__init__(self.clock)
        # The default of a nanosecond would be lost in rounding once the clock shows some months.
        self._clock_resolution = 1e-6
        self._listeners: dict[tuple[str, int], tuple[asyncio.Server, Any, contextvars.Context]] = {}

    def time(self) -> float:
        return self.clock.now

    def create_task(self, coro: Any, **options: Any) -> Any:
        task = super().create_task(coro, **options)
        if (process := CURRENT.get()) is not None:
            process.tasks.add(task)
            task.add_done_callback(process.tasks.discard)
            if not process.alive:
                task.cancel()
        return task

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        if (process := CURRENT.get()) is None:
            return super().call_at(when, callback, *args, context=context)
        return super().call_at(when, lambda: process.alive and callback(*args), context=context)

    async def create_server(self, factory: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        server = await super().create_server(factory, *args, **options)
        if isinstance(getattr(factory, "__self__", None), Listener):
            self._listeners[server.sockets[0].getsockname()[:2]] = server, factory, contextvars.copy_context()
        return server

    async def create_connection(self, factory: Any, *address: Any, **options: Any) -> Any:  # type: ignore[override]
        """A worker is reached through a socket pair. What TCP has on its way would not keep the clock still."""
        if (found := self._listeners.get(address)) is None or not found[0].is_serving():
            return await super().create_connection(factory, *address, **options)
        (_, greet, context), (ours, theirs) = found, socket.socketpair()
        context.copy().run(self.create_task, self.connect_accepted_socket(greet, theirs))
        return await super().create_connection(factory, sock=ours)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Work on a real thread takes no virtual time."""

        def done(_: object) -> None:
            self.clock.threads -= 1

        future = super().run_in_executor(executor, func, *args)
        self.clock.threads += 1
        future.add_done_callback(done)
        return future


class VirtualLoopThread(LoopThread):
    """Time passes only while some caller waits, so a test sees the same times on every run."""

    def __init__(self) -> None:
        self._virtual = _VirtualLoop()
        super().__init__(self._virtual)

    def wall_time(self) -> float:
        return self.loop.time()

    def demand_time(self, until: Callable[[], bool]) -> None:
        self.post(lambda: self._virtual.clock.demands.append(until))

    def demand_time_in_a_lull(self, until: Callable[[], bool]) -> None:
        self.post(lambda: self._virtual.clock.patient_demands.append(until))
