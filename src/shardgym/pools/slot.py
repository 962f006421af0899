"""The life of one of a pool's workers, as its owner sees it: start, feed, lend, and replace."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardgym.cluster.protocol import ActorLostError, ActorUnreachableError, ClusterError
from shardgym.disks import rays_disk_hint
from shardgym.errors import WorkerStartError
from shardgym.outcome import Failure
from shardgym.pools.cuts import CutError
from shardgym.pools.finishing import finish
from shardgym.pools.host import NotStarted, Report
from shardgym.pools.host_connection import HostConnection
from shardgym.pools.item import Item, is_suspect, lose
from shardgym.pools.journal import Request
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.queue import PoolQueue
from shardgym.pools.shares import Share
from shardgym.runtime.ledger import fail

logger = logging.getLogger(__name__)

State = Literal["starting", "idle", "busy", "leased", "down", "stopped"]

SHUT_DOWN = Failure("cancelled", "The pool was shut down.")
_STATE_LOST = Failure("crashed", "The leased worker has ended, and its state with it. Take a new lease.")
# A host answers every second, so this much silence means that it is frozen or cut off.
_ANSWER_SECONDS = 30.0
_IDLE_CHECK_SECONDS = 2.0
_MOST_FAILED_STARTS = 3
_MOST_BACKOFF_SECONDS = 30.0


@dataclass(frozen=True)
class WorkerStatus:
    """`pid` runs the items, and `host_pid` watches it. `restarts` counts the processes that came before."""

    worker: int
    state: State = "starting"
    node_id: str | None = None
    pid: int | None = None
    host_pid: int | None = None
    restarts: int = 0
    host: str | None = None
    log_dir: str | None = None


class Slot:
    """`problem` says why the last start failed. `on_change` is called when the slot goes down or comes up."""

    def __init__(
        self,
        number: int,
        connection: HostConnection,
        queue: PoolQueue,
        start_timeout: float,
        on_change: Callable[[], None],
    ) -> None:
        self.connection = connection
        self.state: State = "starting"
        self.problem: str | None = None
        self._status = WorkerStatus(number)
        self._queue = queue
        self._start_timeout = start_timeout
        self._on_change = on_change
        self._used = False

    @property
    def status(self) -> WorkerStatus:
        return replace(self._status, state=self.state)

    @property
    def name(self) -> str:
        """With the host where it ran last."""
        status = self._status
        return f"Pool worker {status.worker}" + (f" on {status.host}" if status.host else "")

    async def serve(self) -> None:
        """Run until cancelled."""
        while True:
            await self._bring_up()
            try:
                await self._work()
            except Exception as error:
                self.state = "starting"
                await self.connection.reset()
                if not isinstance(error, ClusterError | WorkerStartError):
                    raise
                logger.warning("%s was lost, and is replaced: %s", self.name, error)

    async def _call(self, method: str, *args: Any) -> Any:
        answer = await self.connection.call(method, *args, seconds=_ANSWER_SECONDS)
        warned = self._queue.hosts_warned_of  # A host's workers share its disk.
        if isinstance(answer, Report) and answer.warning and self._status.host not in warned:
            warned.add(self._status.host)
            logger.warning("%s: %s", self.name, answer.warning)
        return answer

    async def _bring_up(self) -> None:
        """Try until a worker is ready. After a few failures the slot is `down`, and is not waited for."""
        self.state = "starting"
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + self._start_timeout
        tries = failures = 0
        down = False
        while True:
            try:
                await self._await_worker()
            except Exception as error:
                self.problem = str(error)
                if isinstance(error, ActorLostError) and not isinstance(error, ActorUnreachableError):
                    self.problem += f" {rays_disk_hint(self._status.host)}"
                # Ray takes a while to notice a dead node, and until then sends new actors there.
                failures += not isinstance(error, ActorLostError)
            else:
                self.state, self.problem = "idle", None
                self._on_change()
                return
            if not down and (failures >= _MOST_FAILED_STARTS or clock() >= give_up_at):
                self.state, down = "down", True
                logger.error("%s is down, and is retried: %s", self.name, self.problem)
            self._on_change()
            await self.connection.reset()
            tries += 1
            longest = _MOST_BACKOFF_SECONDS if down else 1.0
            await asyncio.sleep(min(0.05 * 2 ** min(tries, 10), longest))

    async def _await_worker(self) -> None:
        # The host's own deadline says more, so it gets the time to pass first.
        started = await self.connection.call("ready", seconds=self._start_timeout + 10)
        if isinstance(started, NotStarted):
            self._status, failure = replace(self._status, host=started.host), started.failure
            raise WorkerStartError(f"{failure}\n{failure.traceback or ''}".rstrip())
        before = self._status
        if (started.pid, started.host_pid) != (before.pid, before.host_pid):
            restarts = before.restarts + (before.pid is not None)
            self._status = replace(before, **started._asdict(), restarts=restarts)
            self._used = False

    async def _work(self) -> None:
        """Serve until the worker needs replacing."""
        queue = self._queue
        alive, items_first = True, True
        while alive:
            # Leases and batches take turns, so that neither starves the other.
            if not (items_first and queue.has_items()) and (taken := queue.take_lease()):
                share, lease = taken
                with queue.turns.lease_of(share):
                    await self._lend(share, lease)
                return
            items_first = False
            share, batch = queue.take()
            if batch:
                self.state, self._used = "busy", True
                began = queue.turns.begin_batch(share)
                try:
                    alive = await self._run(share, batch)
                finally:
                    queue.turns.end_batch(share, began)
            else:
                self.state = "idle"
                alive = await queue.wait(self._used, _IDLE_CHECK_SECONDS) or await self._call("check")

    async def _run(self, share: Share, held: list[Item]) -> bool:
        """See a batch through, so that each item is answered or queued again. Says if the worker lives."""
        queue = self._queue
        budget = share.pace.budget_seconds(len(held))
        keys = [item.call.key + item.index for item in held]
        request = Request([item.payload for item in held], held[0].call.timeout or 0.0, budget, keys)
        sent = running = answered = False
        try:
            # A suspect is not blamed for a worker that was gone before it came.
            if is_suspect(held[0]) and not await self._call("check"):
                return False
            sent, began = True, queue.clock()
            report: Report | None = await self._call("run", request)
            while True:
                if report is not None:
                    done = len(report.results.oks)
                    _, seconds, payloads = report.results
                    began = finish(held, report.results, began)
                    timed = done if report.alive else max(done - 1, 0)
                    share.pace.observe(timed, sum(seconds[:timed]), sum(map(len, payloads[:timed])))
                    held, running, answered = held[done:], report.running, answered or done > 0
                    if not running:
                        if not (answered or report.alive):
                            self._lose(share, held, "It ended before it began the item.")
                            held = []
                        return report.alive
                    queue.put_back(share, held[1:])
                    held = held[:1]
                    held[0].queued_seconds = began - held[0].read_at  # For an end that brings no report.
                if running and queue.must_give_way(share, held[0]):
                    await self._call("dismiss")
                    lose(held, excused=True)
                    return False
                report = await self._call("follow")
        except asyncio.CancelledError:
            fail(held, SHUT_DOWN)
            held = []
            raise
        except Exception as error:
            if not isinstance(error, ClusterError):
                held = []  # The supervisor fails them.
                raise
            is_cut = isinstance(error, CutError)
            if running and not is_cut:
                fail(held, Failure("crashed", f"{self.name} was lost while it ran the item. {error}"))
            elif sent:
                self._lose(share, held, str(error), excused=is_cut)
            held = [] if sent else held
            raise
        finally:
            queue.put_back(share, held)

    def _lose(self, share: Share, items: list[Item], reason: str, excused: bool = False) -> None:
        """Queue items again that are not known to have ended their worker."""
        again, spent = lose(items, excused)
        for item in spent:
            message = f"{item.attempts} workers were lost while they had the item. {self.name} was the last."
            fail([item], Failure("crashed", f"{message} {reason}"))
        self._queue.put_back(share, again)

    async def _lend(self, share: Share, lease: LeaseState) -> None:
        self.state = "starting"
        try:
            if self._used:
                await self._call("dismiss")
            await self._await_worker()
        except BaseException:
            share.leases.appendleft(lease)
            self._queue.stir()
            raise
        if lease.ended:
            return
        self.state = "leased"
        lease.granted.set_result(None)
        try:
            alive = await self._serve_lease(lease)
        except asyncio.CancelledError:
            lease.end(SHUT_DOWN)
            raise
        except ClusterError as error:
            lease.end(Failure("crashed", f"{_STATE_LOST.message} {self.name} was lost. {error}"))
            raise
        finally:
            lease.end(_STATE_LOST)
        self.state = "starting"
        if alive:
            await self._call("dismiss")

    async def _serve_lease(self, lease: LeaseState) -> bool:
        """Run the lease's calls until the lease ends, and say whether the worker lives."""
        while not lease.ended:
            if not lease.calls:
                lease.news.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_CHECK_SECONDS):
                        await lease.news.wait()
                if not lease.news.is_set() and not await self._call("check"):
                    return False
                continue
            report: Report | None = await self._call("run", lease.calls[0].request)
            while report is None or report.running:
                if lease.ended:
                    return True
                report = await self._call("follow")
            lease.answer(report.results)
            if not report.alive:
                return False
        return True
