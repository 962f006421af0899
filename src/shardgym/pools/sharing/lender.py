"""The owner's side of a shared pool: it queues each copy's items and leases in a share of their own."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardgym.cluster.head import LEAST_SILENCE_SECONDS
from shardgym.cluster.protocol import ActorSpec, Cluster, ClusterError
from shardgym.cluster.reply import Reply
from shardgym.outcome import Failure
from shardgym.pools.item import Item
from shardgym.pools.lease_state import LeaseCall, LeaseState
from shardgym.pools.sharing import letters
from shardgym.pools.sharing.broker import SILENCE_SECONDS, Broker, FromCopy, converse, patience_seconds
from shardgym.runtime.beacon import outlive
from shardgym.runtime.calls import MOST_BATCH_BYTES, ask
from shardgym.runtime.ledger import Call, Row
from shardgym.runtime.tasks import Tasks
from shardgym.status.fingerprints import Fingerprint

if TYPE_CHECKING:
    from shardgym.pools.supervisor import PoolSupervisor

logger = logging.getLogger(__name__)

_LET_GO = Failure("cancelled", "The lease was returned.")
# The news of a start waits this long for other letters, so that a quick item costs one message.
_LINGER_SECONDS = 0.02


class _Parcel(Call):
    """Once its results far outweigh its items, the rest go back to the copy, which knows how many it can take."""

    def __init__(self, loan: "_Loan", letter: letters.Run) -> None:
        super().__init__(letter.timeout)
        self.key = letter.key
        self._loan = loan
        self._number = letter.parcel
        self._owes_news = letter.is_submitted
        self._room_bytes = MOST_BATCH_BYTES + letters.size_of(letter)

    def is_wanted(self) -> bool:
        if self._owes_news and not self.cancelled:
            self._owes_news = False
            self._loan.report_start(self._number)
        return not self.cancelled

    def deliver(self, rows: list[Row]) -> None:
        self._room_bytes -= sum([len(row.result or b"") for row in rows])
        self.is_behind = self._room_bytes < 0
        self._loan.report(self._number, rows)

    def set_aside(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if self.open_rows.pop(row.index, None) is not None:
                self._loan.send_back(self._number, row)


class _Loan:
    """All that one connection has asked for. `news` is set when `outbox` gets a letter."""

    def __init__(self, supervisor: "PoolSupervisor", news: asyncio.Event) -> None:
        self.share = supervisor.queue.add_share()
        self.outbox: list[letters.ToCopy] = []
        self.watching: asyncio.Task[None] | None = None
        self._supervisor = supervisor
        self._loop = supervisor.loop_thread.loop
        self._news = news
        self._parcels: dict[int, _Parcel] = {}
        self._leases: dict[int, LeaseState] = {}

    def read(self, letter: letters.ToOwner) -> None:
        supervisor = self._supervisor
        match letter:
            case letters.Run():
                self._queue_items(letter)
            case letters.Cancel(number):
                self._forget(number)
            case letters.TakeLease(number, wait_seconds):
                lease = self._leases[number] = LeaseState(self._new_reply())
                lease.granted.add_done_callback(
                    lambda got: self._write(letters.Granted(number, got.result()))
                )
                supervisor.queue_lease(lease, wait_seconds, self.share)
            case letters.CallLease(lease_number, number, index, request):
                call = LeaseCall(request, index, self._new_reply())
                call.reply.add_done_callback(lambda got: self.report(number, [got.result()]))
                self._leases[lease_number].call(call)
            case letters.ReturnLease(number):
                self._leases.pop(number).end(_LET_GO)
            case letters.AskCensus():
                self._write(supervisor.census(self.share))

    def _queue_items(self, letter: letters.Run) -> None:
        parcel = self._parcels[letter.parcel] = _Parcel(self, letter)
        self._supervisor.ledger.add(parcel)
        now = self._loop.time()
        for index, payload in letter.payloads.items():
            item = Item(parcel, index, payload, 1)
            item.read_at = now
            self.share.items.append(item)

    def _new_reply(self) -> Reply[Any]:
        return Reply(self._supervisor.loop_thread.check_may_wait)

    def _write(self, letter: letters.ToCopy) -> None:
        self.outbox.append(letter)
        self._news.set()

    def report_start(self, number: int) -> None:
        if not self.outbox:
            self._loop.call_later(_LINGER_SECONDS, self._news.set)
        self.outbox.append(letters.Started(number))

    def report(self, number: int, rows: list[Row]) -> None:
        self._write(letters.Settled.of(number, rows))
        self._forget_if_done(number)

    def send_back(self, number: int, row: Row) -> None:
        last = self.outbox[-1] if self.outbox else None
        if not isinstance(last, letters.Returned) or last.parcel != number:
            self._write(last := letters.Returned(number, {}))
        last.attempts[row.index] = row.attempts
        self._forget_if_done(number)

    def _forget_if_done(self, number: int) -> None:
        if number in self._parcels and not self._parcels[number].open_rows:
            self._forget(number)

    def _forget(self, number: int) -> None:
        if (parcel := self._parcels.pop(number, None)) is not None:
            parcel.cancelled = True
            self._supervisor.ledger.discard(parcel)
            self._supervisor.cancel(parcel)

    def end(self) -> None:
        self._supervisor.queue.remove_share(self.share)
        for number in list(self._parcels):
            self._forget(number)
        for lease in self._leases.values():
            lease.end(_LET_GO)
        if self.watching is not None:
            self.watching.cancel()


class Lender:
    """The broker is started only when the pool is first passed on. Used on the loop only."""

    def __init__(
        self,
        cluster: Cluster,
        supervisor: "PoolSupervisor",
        job_id: str,
        name: str,
        prints: list[Fingerprint],
    ) -> None:
        self._cluster = cluster
        self._job_id, self._name, self._prints = job_id, name, prints
        self._supervisor = supervisor
        self._opening: asyncio.Task[Any] | None = None
        self._loans: dict[str, _Loan] = {}
        self._epoch = 0
        self._is_closed = False
        self._news = asyncio.Event()
        self._tasks = Tasks(lambda failure: None)  # Each connection is dropped, and its copy sends again.

    async def ticket(self) -> letters.Ticket:
        """Raises `ClosedError` or `ClusterError`."""
        self._supervisor.check_open()
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = asyncio.create_task(self._open())
        broker = await asyncio.shield(self._opening)
        return letters.Ticket(
            self._cluster,
            broker,
            self._supervisor.wait_timeout,
            self._supervisor.status(),
            self._job_id,
            self._name,
            self._prints,
        )

    async def _open(self) -> Any:
        patience = patience_seconds(self._supervisor.wait_timeout)
        broker = await self._cluster.spawn(ActorSpec(Broker, (patience,), revived=True))
        if not self._is_closed:
            self._tasks.keep_running(lambda: self._serve(broker))
        return broker

    async def _serve(self, broker: Any) -> None:
        try:
            await converse(self._send(broker), self._receive(broker))
        except ClusterError as error:
            if self._loans:
                logger.warning(
                    "A pool has lost touch with its copies, which send their items again: %s", error
                )
        finally:
            self._epoch += 1
            while self._loans:
                self._loans.popitem()[1].end()

    async def _send(self, broker: Any) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            mail, sack = {}, letters.Sack()
            for name, loan in list(self._loans.items()):
                if loan.outbox and not sack.is_full:
                    mail[name] = sack.fill_from(loan.outbox)
                    if sack.is_full:  # The others come first in the next call.
                        self._loans[name] = self._loans.pop(name)
                        self._news.set()
            if mail:
                await ask(self._cluster, broker, SILENCE_SECONDS, "send_to_copies", mail)

    async def _receive(self, broker: Any) -> None:
        while True:
            entries = await ask(self._cluster, broker, SILENCE_SECONDS, "receive_from_copies", self._epoch)
            for name in self._loans.keys() - entries.keys():
                self._loans.pop(name).end()
            for name, entry in entries.items():
                self._take_in(broker, name, entry)
            self._supervisor.stir()

    def _take_in(self, broker: Any, name: str, entry: FromCopy) -> None:
        if (loan := self._loans.get(name)) is None:
            loan = self._loans[name] = _Loan(self._supervisor, self._news)
        loan.share.parked = entry.is_silent
        for letter in entry.letters:
            loan.read(letter)
            if loan.watching is None and isinstance(letter, letters.TakeLease):
                loan.watching = self._tasks.spawn(self._watch(broker, name, letter.beacon))

    async def _watch(self, broker: Any, name: str, beacon: Any) -> None:
        """Drop the connection once its beacon is gone. That goes through the broker, in case the copy lives."""
        await outlive(self._cluster, beacon)
        while True:
            with contextlib.suppress(ClusterError):
                await ask(self._cluster, broker, SILENCE_SECONDS, "leave", name)
            await asyncio.sleep(1)

    async def close(self) -> None:
        """End every copy's work. Safe to repeat."""
        self._is_closed = True
        if self._opening is not None:
            # Under a silent head it does not open. The session then ends whatever comes of it.
            with contextlib.suppress(ClusterError, TimeoutError):
                broker = await asyncio.wait_for(asyncio.shield(self._opening), LEAST_SILENCE_SECONDS)
                await self._tasks.stop()
                await self._cluster.kill(broker)
            self._opening = None
