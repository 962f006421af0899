"""What stands behind a `WorkerPool`: the workers' supervisor for its owner, and a borrower for each copy."""

import abc
import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import Cluster
from shardgym.errors import ClosedError, WouldHangError
from shardgym.pools.batching import Pace
from shardgym.pools.callback_thread import CallbackThread
from shardgym.pools.item import Item
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.metrics import Census, PoolMetrics
from shardgym.pools.slot import WorkerStatus
from shardgym.runtime.ledger import Call, Ledger
from shardgym.status.fingerprints import Fingerprint
from shardgym.status.notices import Load
from shardgym.status.posting import Reporter

if TYPE_CHECKING:
    from shardgym.pools.sharing.letters import Ticket


class Intake(Protocol):
    """Where a holder's items go."""

    pace: Pace

    def put(self, item: Item) -> None:
        """Safe from any thread."""


class PoolEngine(abc.ABC):
    """Its public methods are safe from any thread, but for `queue_lease`. Shutting down blocks."""

    queue: Intake

    def __init__(self, loop_thread: LoopThread, workers: int, wait_timeout: float) -> None:
        self.loop_thread = loop_thread
        self.workers = workers
        self.wait_timeout = wait_timeout
        self.ledger = Ledger()
        self.metrics = PoolMetrics()
        self.closed = False
        self.callbacks = CallbackThread()
        self._why_closed = "This pool has been shut down. Make a new one."
        self._ends_when_collected = True
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._undo.callback(self.callbacks.close)

    @abc.abstractmethod
    def cancel(self, call: Call) -> None:
        """Drop the call's open rows. Does not block."""

    @abc.abstractmethod
    def queue_lease(self, lease: LeaseState, wait_seconds: float) -> None:
        """On the loop."""

    @abc.abstractmethod
    def status(self) -> list[WorkerStatus]: ...

    @abc.abstractmethod
    def census(self) -> Census:
        """As this holder sees the pool."""

    @abc.abstractmethod
    def ticket(self) -> "Ticket":
        """What a new copy needs."""

    @abc.abstractmethod
    async def _drain(self) -> None:
        """Wait until this holder's items have run."""

    def _report(
        self,
        cluster: Cluster,
        job_id: str,
        name: str,
        prints: list[Fingerprint],
        loads: Callable[[], dict[str, Load]],
    ) -> Reporter:
        """Begin to tell `shardgym status` of this holder's items."""
        reporter = Reporter(cluster, job_id, self.ledger.is_empty, prints)
        reporter.load_sources.append(loads)
        self.metrics.report_to(reporter, name)
        self.loop_thread.post(reporter.start)
        return reporter

    def check_open(self) -> None:
        self.loop_thread.check_process()
        if self.closed:
            raise ClosedError(self._why_closed)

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
        self.closed, self._ends_when_collected = True, False
        try:
            if wait:
                self.loop_thread.run(self._finish_items())
        finally:
            with self._lock:
                self._undo.close()

    async def _finish_items(self) -> None:
        for call in {row.call for row in self.ledger.open_rows()}:
            call.catch_up()
        await self._drain()

    def abandon(self) -> None:
        """Shut down without blocking, as a finalizer must."""
        if self._ends_when_collected and os.getpid() == self.loop_thread.pid:
            self.loop_thread.post(lambda: threading.Thread(target=self.shutdown, daemon=True).start())
