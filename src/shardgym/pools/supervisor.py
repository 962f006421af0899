"""All the workers of one pool: starting them, noticing when none can serve, and shutting them down."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Sequence

from shardgym.cluster import exit_hooks
from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import ActorSpec, Cluster
from shardgym.errors import ClosedError, WorkerStartError, WouldHangError
from shardgym.outcome import Failure
from shardgym.placement.fit import Demand
from shardgym.pools.callback_thread import CallbackThread
from shardgym.pools.host import Host
from shardgym.pools.host_connection import ActorConnection, HostConnection, LocalConnection
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.processes import Recipe, WarmParent
from shardgym.pools.queue import PoolQueue
from shardgym.pools.slot import SHUT_DOWN, Slot
from shardgym.runtime.ledger import Call, Ledger, fail
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.worker_bundles import group_wait_seconds, reserve_for_workers


class PoolSupervisor:
    """Its public methods are safe from any thread, but for `queue_lease`. Starting and shutting down block."""

    def __init__(self, loop_thread: LoopThread, workers: int, wait_timeout: float) -> None:
        self.loop_thread = loop_thread
        self.ledger = Ledger()
        self._tasks = Tasks(self._fail_everything)
        self.queue = PoolQueue(loop_thread, self._tasks, workers)
        self.wait_timeout = wait_timeout
        self.slots: list[Slot] = []
        self.closed = False
        self._workers = workers
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._changed = asyncio.Event()
        self._fault: Failure | None = None
        self.callbacks = CallbackThread()
        self._undo.callback(self.callbacks.close)

    def start_local(self, recipe: Recipe) -> None:
        """Raises `WorkerStartError`; the caller then shuts down."""
        parent = WarmParent(recipe, [])
        atexit.register(self.shutdown)
        self._undo.callback(atexit.unregister, self.shutdown)
        self._undo.callback(lambda: self.loop_thread.run(parent.close()))
        self._start([LocalConnection(parent) for _ in range(self._workers)], recipe)

    def start_on(
        self,
        cluster: Cluster | None,
        recipe: Recipe,
        demand: Demand,
        pg_ready_timeout: float | None,
        name: str,
    ) -> None:
        """By default on Ray. Raises what `start_local` and `reserve_for_workers` raise; the caller then shuts down."""
        seconds = group_wait_seconds(pg_ready_timeout)
        if cluster is None:
            from shardgym.cluster.embedded.connecting import connect

            self._undo.callback(connect(demand.total).release)
            from shardgym.cluster.ray.cluster import RayCluster

            cluster = RayCluster()
        session = cluster.session()
        self._undo.callback(lambda: self.loop_thread.run(session.close()))
        group = self.loop_thread.run(reserve_for_workers(session, demand, seconds, "pool"))
        exit_hooks.add(self.shutdown)
        self._undo.callback(exit_hooks.remove, self.shutdown)
        specs = [
            ActorSpec(Host.in_actor, (recipe,), group, n, demand.need, label=f"{name}/{n}")
            for n in range(self._workers)
        ]
        self._start([ActorConnection(session, spec) for spec in specs], recipe)

    def _start(self, connections: Sequence[HostConnection], recipe: Recipe) -> None:
        self.slots = [
            Slot(number, connection, self.queue, recipe.start_timeout, self._on_change)
            for number, connection in enumerate(connections)
        ]
        self._undo.callback(lambda: self.loop_thread.run(self._stop()))
        self.loop_thread.run(self._bring_up())

    async def _bring_up(self) -> None:
        for slot in self.slots:
            self._tasks.keep_running(slot.serve)
        self._tasks.keep_running(self._watch_for_starvation)
        while any(slot.status.pid is None for slot in self.slots):
            self._changed.clear()
            await self._changed.wait()  # Each slot's first start has a deadline.
            if failed := next((slot for slot in self.slots if slot.problem), None):
                raise WorkerStartError(f"Pool worker {failed.status.worker} did not start: {failed.problem}")
            if self._fault is not None:
                raise WorkerStartError(self._fault.message)

    def _fail_everything(self, failure: Failure) -> None:
        """After a failure of our own code, it is not known where each item is."""
        self._fault = failure
        self._changed.set()
        self.queue.items.clear()
        fail(self.ledger.open_rows(), failure)
        while self.queue.leases:
            self.queue.leases.popleft().end(failure)

    def cancel(self, call: Call) -> None:
        call.open_rows.clear()  # Its items are dropped as they leave the queue.

    def queue_lease(self, lease: LeaseState, wait_seconds: float) -> None:
        """On the loop."""

        def time_out() -> None:
            states = ", ".join(sorted({slot.state for slot in self.slots}))
            message = (
                f"No worker came free for a lease in {wait_seconds:g} s; all {len(self.slots)} "
                f"are {states}. Return a lease, add workers, or raise wait_timeout."
            )
            lease.end(Failure("timeout", message))

        timer = self._tasks.call_later(wait_seconds, time_out)
        lease.granted.add_done_callback(lambda _: timer.cancel())
        self.queue.leases.append(lease)
        self._tasks.call(self.queue.stir)

    def _on_change(self) -> None:
        self._changed.set()
        if all(slot.state == "down" for slot in self.slots):
            self.queue.refuse(Failure("crashed", f"No worker of the pool starts: {self.slots[0].problem}"))
        else:
            self.queue.refuse(None)

    async def _watch_for_starvation(self) -> None:
        clock = self.loop_thread.loop.time
        served_at = clock()
        while True:
            await asyncio.sleep(min(self.wait_timeout / 4, 1.0))
            if not self.queue.items or any(slot.state not in ("leased", "down") for slot in self.slots):
                served_at = clock()
            elif clock() - served_at >= self.wait_timeout:
                message = (
                    f"The item never started: every worker was leased or down for wait_timeout "
                    f"({self.wait_timeout:g} s). Return a lease, or add workers."
                )
                self.queue.fail_items(Failure("timeout", message))

    def check_open(self) -> None:
        self.loop_thread.check_process()
        if self.closed:
            raise ClosedError("This pool has been shut down. Make a new one.")

    def check_may_await_future(self) -> None:
        self.loop_thread.check_may_wait()
        if self.callbacks.is_current():
            raise WouldHangError(
                "A callback of a pool's future waits for another of its futures, which the same thread "
                "would have to resolve. Use add_done_callback on that one too, or pool.map."
            )

    def shutdown(self, wait: bool = False) -> None:
        if os.getpid() != self.loop_thread.pid:
            return
        self.loop_thread.check_may_wait()  # Before the lock, whose holder may be waiting for the loop.
        self.closed = True
        try:
            if wait:
                self.loop_thread.run(self._drain())
        finally:
            with self._lock:
                self._undo.close()

    def abandon(self) -> None:
        """Shut down without blocking, as a finalizer must."""
        if not self.closed and os.getpid() == self.loop_thread.pid:
            self.loop_thread.post(lambda: threading.Thread(target=self.shutdown, daemon=True).start())

    async def _drain(self) -> None:
        while self.queue.items or any(slot.state == "busy" for slot in self.slots):
            await asyncio.sleep(0.005)

    async def _stop(self) -> None:
        await self._tasks.stop()
        self.queue.refuse(SHUT_DOWN)
        for slot in self.slots:
            slot.state = "stopped"
        await asyncio.gather(*(slot.connection.close() for slot in self.slots), return_exceptions=True)
