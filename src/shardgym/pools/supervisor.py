"""All the workers of one pool: starting them, noticing when none can serve, and shutting them down."""

import asyncio
import atexit
from collections.abc import Callable, Sequence

from shardgym.cluster import exit_hooks
from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import ActorSpec, Cluster
from shardgym.errors import WorkerStartError
from shardgym.outcome import Failure
from shardgym.placement.fit import Demand
from shardgym.pools.announcing import PoolAnnouncer
from shardgym.pools.engine import PoolEngine
from shardgym.pools.host import Host
from shardgym.pools.host_connection import ActorConnection, HostConnection, LocalConnection
from shardgym.pools.item import is_awaited
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.metrics import Census
from shardgym.pools.processes import Recipe, WarmParent
from shardgym.pools.queue import PoolQueue
from shardgym.pools.shares import Share
from shardgym.pools.sharing.lender import Lender
from shardgym.pools.sharing.letters import Ticket
from shardgym.pools.slot import SHUT_DOWN, Slot, WorkerStatus
from shardgym.runtime.ledger import Call, fail
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.worker_bundles import group_wait_seconds, reserve_for_workers


class PoolSupervisor(PoolEngine):
    """The owner's engine. Starting blocks."""

    queue: PoolQueue

    def __init__(self, loop_thread: LoopThread, workers: int, wait_timeout: float) -> None:
        super().__init__(loop_thread, workers, wait_timeout)
        self._tasks = Tasks(self._fail_everything)
        self.queue = PoolQueue(loop_thread, self._tasks, workers)
        self.slots: list[Slot] = []
        self._changed = asyncio.Event()
        self._fault: Failure | None = None
        self._lender: Lender | None = None
        self._tell_status: Callable[[], None] = lambda: None

    def start_local(self, recipe: Recipe) -> None:
        """Raises `WorkerStartError`; the caller then shuts down."""
        parent = WarmParent(recipe, [])
        atexit.register(self.shutdown)
        self._undo.callback(atexit.unregister, self.shutdown)
        self._undo.callback(lambda: self.loop_thread.run(parent.close()))
        self._start([LocalConnection(parent) for _ in range(self.workers)], recipe)

    def start_on(
        self,
        cluster: Cluster | None,
        recipe: Recipe,
        demand: Demand,
        pg_ready_timeout: float | None,
        name: str,
        secrets: Sequence[str],
    ) -> None:
        """By default on Ray. Raises what `start_local` and `reserve_for_workers` raise; the caller then shuts down."""
        seconds = group_wait_seconds(pg_ready_timeout)
        if cluster is None:
            from shardgym.cluster.embedded.connecting import connect

            self._undo.callback(connect(demand.total, seconds).release)
            from shardgym.cluster.ray.cluster import RayCluster

            cluster = RayCluster()
        session = cluster.session()
        self._undo.callback(lambda: self.loop_thread.run(session.close()))
        group = self.loop_thread.run(reserve_for_workers(session, demand, seconds, "pool"))
        exit_hooks.add(self.shutdown)
        self._undo.callback(exit_hooks.remove, self.shutdown)
        specs = [
            ActorSpec(Host.in_actor, (recipe, n), group, n, demand.need, label=f"{name}/{n}")
            for n in range(self.workers)
        ]
        announcer = PoolAnnouncer(session, self, recipe.job_id, name, secrets)
        self._undo.callback(lambda: self.loop_thread.run(announcer.close()))
        self.loop_thread.post(announcer.start)
        self._tell_status = announcer.hurry
        reporter = self._report(session, recipe.job_id, name, announcer.prints, announcer.loads)
        self._undo.callback(self.loop_thread.post, reporter.close, False)
        self._start([ActorConnection(session, spec) for spec in specs], recipe)
        lender = self._lender = Lender(session, self, recipe.job_id, name, announcer.prints)
        self._undo.callback(lambda: self.loop_thread.run(lender.close()))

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
                raise WorkerStartError(f"{failed.name} did not start: {failed.problem}")
            if self._fault is not None:
                raise WorkerStartError(self._fault.message)

    def _fail_everything(self, failure: Failure) -> None:
        """After a failure of our own code, it is not known where each item is."""
        self._fault = failure
        self._changed.set()
        for share in self.queue.turns.shares:
            share.items.clear()
        fail(self.ledger.open_rows(), failure)
        self.queue.fail_leases(failure)

    def status(self) -> list[WorkerStatus]:
        return [slot.status for slot in self.slots]

    def census(self, share: Share | None = None) -> Census:
        share = share or self.queue.own
        return Census(self.status(), sum(map(is_awaited, list(share.items))), share.batches)

    def ticket(self) -> Ticket:
        if self._lender is None:
            raise TypeError(
                "A local WorkerPool cannot be pickled, as only this process reaches its workers. To share a "
                "pool between actors, make it on Ray, with WorkerPool(...) in place of WorkerPool.local(...). "
                "Or make a local pool in each process."
            )
        self._ends_when_collected = False  # Its copies may be all that still refers to it.
        return self.loop_thread.run(self._lender.ticket())

    def stir(self) -> None:
        """On the loop, after a share has changed."""
        self._tasks.call(self.queue.stir)

    def cancel(self, call: Call) -> None:
        call.open_rows.clear()  # Its items are dropped as they leave the queue.

    def queue_lease(self, lease: LeaseState, wait_seconds: float, share: Share | None = None) -> None:
        def time_out() -> None:
            states = ", ".join(sorted({slot.state for slot in self.slots}))
            message = (
                f"No worker came free for a lease in {wait_seconds:g} s; all {len(self.slots)} "
                f"are {states}. Return a lease, add workers, or raise wait_timeout."
            )
            lease.end(Failure("timeout", message))

        timer = self._tasks.call_later(wait_seconds, time_out)
        lease.granted.add_done_callback(lambda _: timer.cancel())
        (share or self.queue.own).leases.append(lease)
        self.stir()

    def _on_change(self) -> None:
        self._changed.set()
        self._tell_status()
        if all(slot.state == "down" for slot in self.slots):
            first = self.slots[0]
            message = f"No worker of the pool starts. {first.name}: {first.problem}"
            self.queue.refuse(Failure("crashed", message))
        else:
            self.queue.refuse(None)

    async def _watch_for_starvation(self) -> None:
        clock = self.loop_thread.loop.time
        served_at = clock()
        while True:
            await asyncio.sleep(min(self.wait_timeout / 4, 1.0))
            if not self.queue.has_items() or any(slot.state not in ("leased", "down") for slot in self.slots):
                served_at = clock()
            elif clock() - served_at >= self.wait_timeout:
                message = (
                    f"The item never started: every worker was leased or down for wait_timeout "
                    f"({self.wait_timeout:g} s). Return a lease, or add workers."
                )
                self.queue.fail_items(Failure("timeout", message))

    async def _drain(self) -> None:
        if self._lender is not None:
            await self._lender.close()  # Copies might never run out of items.
        while self.queue.own.items or self.queue.own.batches:
            await asyncio.sleep(0.005)

    async def _stop(self) -> None:
        await self._tasks.stop()
        self.queue.refuse(SHUT_DOWN)
        for slot in self.slots:
            slot.state = "stopped"
        await asyncio.gather(*(slot.connection.close() for slot in self.slots), return_exceptions=True)
