"""Letting other actors and tasks follow the replica table, through a small actor beside the owner."""

import asyncio
import contextlib
import time
from typing import Any, NamedTuple

from shardgym.cluster.protocol import ActorSpec, Cluster, ClusterError, Site
from shardgym.errors import ShardGymError
from shardgym.runtime.calls import ask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.orders import Notice, Order, Restart, Scale
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.control.supervisor import ShardSupervisor

POLL_SECONDS = 30.0
SILENCE_SECONDS = 120.0
# An order that takes long is answered with "not yet" this often, and then given again.
_NOT_YET_SECONDS = 10.0
# An order's result is kept this long, in case its answer was lost.
_KEEP_SECONDS = 3600.0


class Answer(NamedTuple):
    is_done: bool
    error: ShardGymError | None = None


class Directory:
    """The object in that actor. It dies with the owner, which is how borrowers learn of that.

    If it dies alone, Ray starts it again, empty, and the owner fills it.
    """

    def __init__(self, site: Site) -> None:
        self._version = 0
        self._records: dict[str, tuple[int, ReplicaRecord]] = {}
        self._notices: list[Notice] = []
        self._orders: dict[str, Order] = {}  # Those that the owner has not fetched yet.
        self._answers: dict[str, Answer] = {}
        self._changed = asyncio.Condition()

    async def publish(self, records: list[ReplicaRecord]) -> None:
        async with self._changed:
            self._version = max(self._version + 1, time.monotonic_ns())  # Above those of an earlier life.
            self._records.update({record.status.name: (self._version, record) for record in records})
            self._changed.notify_all()

    async def changes(self, seen: int, wait_seconds: float) -> tuple[int, list[ReplicaRecord]]:
        await self._wait(lambda: self._version > seen, wait_seconds)
        return max(self._version, seen), [
            record for version, record in self._records.values() if version > seen
        ]

    async def tell(self, notice: Notice) -> None:
        async with self._changed:
            self._notices.append(notice)
            self._changed.notify_all()

    async def order(self, name: str, order: Order, wait_seconds: float) -> Answer | None:
        """The owner's answer, if it comes within the wait."""
        async with self._changed:
            self._orders[name] = order
            self._changed.notify_all()
        await self._wait(lambda: name in self._answers, wait_seconds)
        return self._answers.pop(name, None)

    async def answer(self, name: str, answer: Answer) -> None:
        async with self._changed:
            self._answers[name] = answer
            self._changed.notify_all()

    async def requests(self, wait_seconds: float) -> tuple[list[Notice], dict[str, Order], int]:
        """The notices and the orders that have come, and the number of replicas that are listed."""
        await self._wait(lambda: self._notices or self._orders, wait_seconds)
        notices, orders, self._notices, self._orders = self._notices, self._orders, [], {}
        return notices, orders, len(self._records)

    async def _wait(self, condition: Any, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)


class Lender:
    """The owner's side. The directory is started only when the shards are first passed on."""

    def __init__(self, cluster: Cluster, supervisor: ShardSupervisor) -> None:
        self._cluster = cluster
        self._supervisor = supervisor
        self._opening: asyncio.Task[Any] | None = None
        self._unpublished: dict[str, ReplicaRecord] = {}
        self._news = asyncio.Event()
        self._published = asyncio.Event()
        self._obeying: dict[str, asyncio.Task[ShardGymError | None]] = {}
        self._tasks = Tasks(lambda failure: None)  # They carry no rows, and begin again.

    async def directory(self) -> Any:
        if self._opening is None:
            self._opening = asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def _open(self) -> Any:
        self._supervisor.table.listeners.append(self._note)
        actor = await self._cluster.spawn(ActorSpec(Directory, (), revived=True))
        self._tasks.keep_running(lambda: self._publish(actor))
        self._tasks.keep_running(lambda: self._listen(actor))
        return actor

    def _note(self, record: ReplicaRecord) -> None:
        self._unpublished[record.status.name] = record
        self._published.clear()
        self._news.set()

    async def _publish(self, actor: Any) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            records, self._unpublished = self._unpublished, {}
            try:
                await ask(self._cluster, actor, SILENCE_SECONDS, "publish", list(records.values()))
            except BaseException as error:
                self._unpublished = records | self._unpublished
                self._news.set()
                if not isinstance(error, ClusterError):
                    raise
                await asyncio.sleep(1)
            if not self._unpublished:
                self._published.set()

    async def _listen(self, actor: Any) -> None:
        table, listed = self._supervisor.table, 0
        while True:
            if listed < len(table.records) + len(table.removed):
                for record in (table.records | table.removed).values():
                    self._note(record)
            try:
                notices, orders, listed = await ask(
                    self._cluster, actor, SILENCE_SECONDS, "requests", POLL_SECONDS
                )
            except ClusterError:
                notices, orders, listed = [], {}, 0
                await asyncio.sleep(1)
            for notice in notices:
                self._supervisor.take(notice)
            for name, order in orders.items():
                self._tasks.spawn(self._obey(actor, name, order))

    async def _obey(self, actor: Any, name: str, order: Order) -> None:
        if isinstance(order, Scale | Restart):
            answer = await self._obey_once(name, order)
        else:
            await self._supervisor.obey(order)
            answer = Answer(True)
        with contextlib.suppress(ClusterError):  # The borrower asks again.
            await ask(self._cluster, actor, SILENCE_SECONDS, "answer", name, answer)

    async def _obey_once(self, name: str, order: Order) -> Answer:
        async def obey() -> ShardGymError | None:
            try:
                await self._supervisor.obey(order)
                return None
            except ShardGymError as error:
                return error
            finally:
                asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._obeying.pop, name)

        if name not in self._obeying:
            self._obeying[name] = asyncio.create_task(obey())
        done, _ = await asyncio.wait([self._obeying[name]], timeout=_NOT_YET_SECONDS)
        if not done:
            return Answer(False)
        await self._published.wait()
        return Answer(True, done.pop().result())

    def close(self) -> None:
        self._tasks.cancel()
