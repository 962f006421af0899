"""All the workers of one pool: starting them, noticing when none can serve, and shutting them down."""

import asyncio
import atexit
import contextlib
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from shardgym.cluster import exit_hooks
from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import ActorSpec
from shardgym.errors import ClosedError, WorkerStartError
from shardgym.outcome import Failure
from shardgym.pools.callback_thread import CallbackThread
from shardgym.pools.host import Host
from shardgym.pools.host_connection import ActorConnection, HostConnection, LocalConnection
from shardgym.pools.processes import Recipe, WarmParent
from shardgym.pools.queue import PoolQueue
from shardgym.pools.slot import SHUT_DOWN, Slot

if TYPE_CHECKING:
    from shardgym.placement.fit import Demand


class PoolSupervisor:
    """Its public methods block, and are safe from any thread but the loop's."""

    def __init__(self, workers: int, wait_timeout: float) -> None:
        self.loop_thread = LoopThread.shared()
        self.queue = PoolQueue(self.loop_thread, workers)
        self.wait_timeout = wait_timeout
        self.slots: list[Slot] = []
        self.closed = False
        self._workers = workers
        self._owner_pid = os.getpid()
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self.callbacks = CallbackThread()
        self._undo.callback(self.callbacks.close)

    def start_local(self, recipe: Recipe) -> None:
        """Raises `WorkerStartError`; the caller then shuts down."""
        parent = WarmParent(recipe, recipe.import_path)
        atexit.register(self.shutdown)
        self._undo.callback(atexit.unregister, self.shutdown)
        self._start([LocalConnection(parent) for _ in range(self._workers)], recipe, parent.close)

    def start_on_ray(self, recipe: Recipe, demand: "Demand", pg_ready_timeout: float | None) -> None:
        """Raises what `start_local` and `build_placement_group` raise; the caller then shuts down."""
        from shardgym.cluster.embedded.connecting import connect
        from shardgym.cpu_actors.launcher import group_wait_seconds, place

        seconds = group_wait_seconds(pg_ready_timeout)
        self._undo.callback(connect(demand.total).release)
        from shardgym.cluster.ray import groups as ray_groups
        from shardgym.cluster.ray.cluster import RayCluster

        group = place(demand, seconds, private=True)
        self._undo.callback(ray_groups.remove, group)
        exit_hooks.add(self.shutdown)
        self._undo.callback(exit_hooks.remove, self.shutdown)
        cluster = RayCluster()
        specs = [ActorSpec(Host.in_actor, (recipe,), group, n, demand.need) for n in range(self._workers)]
        self._start([ActorConnection(cluster, spec) for spec in specs], recipe, cluster.close)

    def _start(
        self, connections: Sequence[HostConnection], recipe: Recipe, last_step: Callable[[], Awaitable[None]]
    ) -> None:
        self.slots = [
            Slot(number, connection, self.queue, recipe.start_timeout, self._on_change)
            for number, connection in enumerate(connections)
        ]
        self._undo.callback(lambda: self.loop_thread.run(self._stop(last_step)))
        self.loop_thread.run(self._bring_up())

    async def _bring_up(self) -> None:
        self._tasks = [asyncio.create_task(slot.serve()) for slot in self.slots]
        self._tasks.append(asyncio.create_task(self._watch_for_starvation()))
        while any(slot.status.pid is None for slot in self.slots):
            self._changed.clear()
            await self._changed.wait()  # Each slot's first start has a deadline.
            if failed := next((slot for slot in self.slots if slot.problem), None):
                raise WorkerStartError(f"Pool worker {failed.status.worker} did not start: {failed.problem}")

    def _on_change(self) -> None:
        self._changed.set()
        if all(slot.state == "down" for slot in self.slots):
            self.queue.refuse(Failure("crashed", f"No worker of the pool starts: {self.slots[0].problem}"))
        else:
            self.queue.refuse(None)

    async def _watch_for_starvation(self) -> None:
        served_at = time.monotonic()
        while True:
            await asyncio.sleep(min(self.wait_timeout / 4, 1.0))
            if not self.queue.items or any(slot.state not in ("leased", "down") for slot in self.slots):
                served_at = time.monotonic()
            elif time.monotonic() - served_at >= self.wait_timeout:
                message = (
                    f"The item never started: every worker was leased or down for wait_timeout "
                    f"({self.wait_timeout:g} s). Return a lease, or add workers."
                )
                self.queue.fail_items(Failure("timeout", message))

    def check_open(self) -> None:
        if os.getpid() != self._owner_pid:
            raise ClosedError("This pool belongs to the process that made it. Make another after the fork.")
        if self.closed:
            raise ClosedError("This pool has been shut down. Make a new one.")

    def shutdown(self, wait: bool = False) -> None:
        if os.getpid() != self._owner_pid:
            return
        self.closed = True
        try:
            if wait:
                self.loop_thread.run(self._drain())
        finally:
            with self._lock:
                self._undo.close()

    def abandon(self) -> None:
        """Shut down without blocking, as a finalizer must."""
        if not self.closed and os.getpid() == self._owner_pid:
            self.loop_thread.post(lambda: threading.Thread(target=self.shutdown, daemon=True).start())

    async def _drain(self) -> None:
        while self.queue.items or any(slot.state == "busy" for slot in self.slots):
            await asyncio.sleep(0.005)

    async def _stop(self, last_step: Callable[[], Awaitable[None]]) -> None:
        # In a loop, as `wait_for` in Python 3.11 can swallow a cancellation.
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)
        self.queue.refuse(SHUT_DOWN)
        for slot in self.slots:
            slot.state = "stopped"
        await asyncio.gather(*(slot.connection.close() for slot in self.slots), return_exceptions=True)
        await last_step()
