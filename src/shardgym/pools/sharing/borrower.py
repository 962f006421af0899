"""A copy's side of a shared pool: its connection to the owner."""

import asyncio
import contextlib
import uuid
from dataclasses import replace
from typing import Any

from shardgym.cluster.protocol import ActorUnreachableError, ClusterError, DisconnectedError
from shardgym.outcome import Failure
from shardgym.pools.cuts import CutError, ask_across
from shardgym.pools.engine import PoolEngine
from shardgym.pools.lease_state import LeaseState
from shardgym.pools.metrics import Census
from shardgym.pools.sharing import letters
from shardgym.pools.sharing.broker import SILENCE_SECONDS, converse, patience_seconds
from shardgym.pools.sharing.copy_queue import CopyQueue
from shardgym.pools.slot import WorkerStatus
from shardgym.runtime.beacon import BeaconHolder
from shardgym.runtime.calls import ask_briefly
from shardgym.runtime.ledger import Call, fail
from shardgym.runtime.tasks import Tasks
from shardgym.status.notices import Load

_JOIN_SECONDS = 30.0
# Ray calls the broker unavailable both while it restarts, and once its node has died.
_JOIN_TRIES = 20
# How long a busy owner is given where we can do without its answer.
_GRACE_SECONDS = 2.0

_SHUT_DOWN = Failure("cancelled", "This copy of the pool was shut down.")
_OWNER_GONE = "The pool's owner has shut it down, or is gone. Have a new pool passed here."
_NO_RAY = (
    "This process is not connected to the pool's Ray cluster. "
    "A copy of a pool works only in that cluster's actors, tasks and drivers."
)


class Borrower(PoolEngine):
    """A copy's engine. It connects in the background, so unpickling never blocks."""

    queue: CopyQueue

    def __init__(self, ticket: letters.Ticket) -> None:
        super().__init__(ticket.cluster.loop_thread, len(ticket.statuses), ticket.wait_timeout)
        self._beacon = BeaconHolder(ticket.cluster)
        self._why_closed = "This copy of the pool has been shut down. Have the pool passed here again."
        self._ticket = ticket
        self._tasks = Tasks(self._fail_everything)
        self.queue = CopyQueue(self.loop_thread, self._tasks, self.workers)
        self._name = ""
        self._census = Census(ticket.statuses)
        self._wants_census = False
        self._census_came = asyncio.Event()
        self._has_ended = False
        self._patience_seconds = patience_seconds(ticket.wait_timeout)
        self._owner_silent = Failure(
            "crashed",
            f"The pool's owner has not answered for {self._patience_seconds:g} s. See if its process is stuck, "
            "or raise wait_timeout.",
        )
        # The owner tells of the items that have reached it.
        self._reporter = self._report(
            ticket.cluster,
            ticket.job_id,
            ticket.name,
            ticket.prints,
            lambda: {ticket.name: Load(queued=self.queue.unsent())},
        )
        self._undo.callback(lambda: self.loop_thread.run(self._stop()))
        self.loop_thread.post(self._tasks.keep_running, self._serve)

    def ticket(self) -> letters.Ticket:
        return self._ticket._replace(statuses=self._census.workers)

    def cancel(self, call: Call) -> None:
        call.open_rows.clear()
        self.queue.note_cancel()

    def queue_lease(self, lease: LeaseState, wait_seconds: float) -> None:
        # The owner times the wait too, and can say what the workers are doing.
        message = (
            f"No worker came free for a lease in {wait_seconds:g} s, and the pool's owner has not answered. "
            "It may be busy: raise wait_timeout."
        )
        timer = self._tasks.call_later(wait_seconds + _GRACE_SECONDS, lease.end, Failure("timeout", message))
        lease.granted.add_done_callback(lambda _: timer.cancel())
        self.queue.leases.add(lease, wait_seconds)
        self._tasks.call(self.queue.stir)

    def status(self) -> list[WorkerStatus]:
        return list(self._latest_census().workers)

    def census(self) -> Census:
        census = self._latest_census()
        return census._replace(queued=census.queued + self.queue.unsent())

    def _latest_census(self) -> Census:
        if not self.loop_thread.is_current():
            self.loop_thread.run(self._ask_for_census())
        return self._census

    async def _ask_for_census(self) -> None:
        if not self._has_ended:
            self._wants_census = True
            self._census_came.clear()
            self.queue.news.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    await self._census_came.wait()

    def _fail_everything(self, failure: Failure) -> None:
        fail(self.ledger.open_rows(), failure)
        self.queue.fail_everything(failure)

    async def _ask(self, seconds: float, method: str, *args: Any) -> Any:
        return await ask_across(self._ticket.cluster, self._ticket.broker, seconds, method, *args)

    async def _serve(self) -> None:
        loss = ClusterError("a task of shardgym has failed")  # If this is not the first run.
        while (refusal := await self._join()) is None:
            # Only now: had the owner gone, the items would be `cancelled`, and no attempt of theirs.
            self._beacon.put_out()
            self.queue.start_over(str(loss), isinstance(loss, CutError))
            try:
                await converse(self._send(), self._receive())
            except ClusterError as error:
                loss = error
        self._why_closed = refusal
        self._end(Failure("cancelled", refusal))

    async def _join(self) -> str | None:
        """Open a new connection, or say why there can be none."""
        name = uuid.uuid4().hex
        former, self._name = self._name, name
        for _ in range(_JOIN_TRIES):
            try:
                await self._ask(_JOIN_SECONDS, "join", name, former)
                return None
            except ActorUnreachableError:
                await asyncio.sleep(1)
            except DisconnectedError:
                return _NO_RAY
            except ClusterError:
                break
        return _OWNER_GONE

    async def _send(self) -> None:
        while True:
            await self.queue.news.wait()
            beacon = await self._beacon.light() if self.queue.leases else None
            self.queue.news.clear()
            due = self.queue.write(beacon)
            if self._wants_census:
                self._wants_census = False
                due.append(letters.AskCensus())
            if due:
                await self._ask(SILENCE_SECONDS, "send_to_owner", self._name, due)

    async def _receive(self) -> None:
        while (mail := await self._ask(SILENCE_SECONDS, "receive_from_owner", self._name)) is not None:
            for letter in mail.letters:
                if isinstance(letter, Census):
                    self._note_census(letter)
                else:
                    self.queue.read(letter)
            self.queue.refuse(self._owner_silent if mail.silent_seconds > self._patience_seconds else None)
        raise ClusterError("the broker has dropped it")

    def _note_census(self, census: Census) -> None:
        self._census = census
        self._census_came.set()

    def _end(self, failure: Failure) -> None:
        self.closed = self._has_ended = True
        self._tasks.cancel()
        self._reporter.close(with_last_report=failure is _SHUT_DOWN)
        self._beacon.put_out()
        self.queue.refuse(failure)
        self._note_census(Census([replace(worker, state="stopped") for worker in self._census.workers]))

    async def _drain(self) -> None:
        while not (self._has_ended or self.queue.is_empty()):
            await asyncio.sleep(0.005)

    async def _stop(self) -> None:
        if not self._has_ended:
            await self._tasks.stop()
            self._end(_SHUT_DOWN)
            with contextlib.suppress(ClusterError):  # Then the broker goes by our silence.
                await ask_briefly(
                    self._ticket.cluster, self._ticket.broker, _GRACE_SECONDS, "leave", self._name
                )
        await self._beacon.wait_until_out()
