"""Letting other actors and tasks follow the replica table, through a small actor beside the owner."""

import asyncio
import contextlib
import time
import uuid
from dataclasses import replace
from typing import Any

from shardgym.cluster.protocol import ActorSpec, ActorUnreachableError, Cluster, ClusterError, Site
from shardgym.errors import ClosedError
from shardgym.runtime.beacon import BeaconHolder
from shardgym.runtime.calls import ask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.policy import Pause, PolicyOrder, Resume
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.control.supervisor import ShardSupervisor

_POLL_SECONDS = 30.0
_SILENCE_SECONDS = 120.0
_MOST_MISSES = 15
_ORDER_TRIES = 4


class Directory:
    """The object in that actor. It dies with the owner, which is how borrowers learn of that.

    If it dies alone, Ray starts it again, empty, and the owner fills it.
    """

    def __init__(self, site: Site) -> None:
        self._version = 0
        self._records: dict[str, tuple[int, ReplicaRecord]] = {}
        self._excuses: list[tuple[str, int]] = []
        self._orders: dict[str, PolicyOrder] = {}  # Those that the owner has not fetched yet.
        self._obeyed: set[str] = set()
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

    async def excuse(self, name: str, generation: int) -> None:
        async with self._changed:
            self._excuses.append((name, generation))
            self._changed.notify_all()

    async def order(self, name: str, order: PolicyOrder, wait_seconds: float) -> bool:
        """Whether the owner has obeyed it within the wait."""
        async with self._changed:
            self._orders[name] = order
            self._changed.notify_all()
        await self._wait(lambda: name in self._obeyed, wait_seconds)
        obeyed = name in self._obeyed
        self._obeyed.discard(name)
        return obeyed

    async def obeyed(self, name: str) -> None:
        async with self._changed:
            self._obeyed.add(name)
            self._changed.notify_all()

    async def requests(
        self, wait_seconds: float
    ) -> tuple[list[tuple[str, int]], dict[str, PolicyOrder], int]:
        """The excuses and the orders that have come, and the number of replicas that are listed."""
        await self._wait(lambda: self._excuses or self._orders, wait_seconds)
        excuses, orders, self._excuses, self._orders = self._excuses, self._orders, [], {}
        return excuses, orders, len(self._records)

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
        self._news.set()

    async def _publish(self, actor: Any) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            records, self._unpublished = self._unpublished, {}
            try:
                await ask(self._cluster, actor, _SILENCE_SECONDS, "publish", list(records.values()))
            except BaseException as error:
                self._unpublished = records | self._unpublished
                self._news.set()
                if not isinstance(error, ClusterError):
                    raise
                await asyncio.sleep(1)

    async def _listen(self, actor: Any) -> None:
        records, listed = self._supervisor.table.records, 0
        while True:
            if listed < len(records):
                for record in records.values():
                    self._note(record)
            try:
                excuses, orders, listed = await ask(
                    self._cluster, actor, _SILENCE_SECONDS, "requests", _POLL_SECONDS
                )
            except ClusterError:
                excuses, orders, listed = [], {}, 0
                await asyncio.sleep(1)
            for excuse in excuses:
                self._supervisor.excuse(*excuse)
            for name, order in orders.items():
                self._tasks.spawn(self._obey(actor, name, order))

    async def _obey(self, actor: Any, name: str, order: PolicyOrder) -> None:
        await self._supervisor.policy.obey(order)
        with contextlib.suppress(ClusterError):  # The borrower asks again.
            await ask(self._cluster, actor, _SILENCE_SECONDS, "obeyed", name)

    def close(self) -> None:
        self._tasks.cancel()


class Borrower:
    """Keeps a copy of the owner's table up to date. Used on the loop only."""

    def __init__(self, cluster: Cluster, directory: Any, table: ReplicaTable) -> None:
        self.synced = asyncio.Event()
        self._cluster = cluster
        self._beacon = BeaconHolder(cluster)
        self._directory = directory
        self._table = table
        self._closed = False
        self._tasks = Tasks(lambda failure: self._give_up(failure.message))

    def start(self) -> None:
        self._tasks.spawn(self._follow())

    async def _follow(self) -> None:
        seen = misses = 0
        while misses < _MOST_MISSES:
            try:
                seen, records = await ask(
                    self._cluster, self._directory, _SILENCE_SECONDS, "changes", seen, _POLL_SECONDS
                )
            except ActorUnreachableError:
                misses += 1
                await asyncio.sleep(1)
                continue
            except ClusterError:
                break
            misses = 0
            for record in records:
                self._table.update(record)
            self.synced.set()
        self._give_up("Their owner has shut them down, or is gone.")

    def _give_up(self, detail: str) -> None:
        self.close()
        for record in list(self._table.records.values()):
            self._table.update(ReplicaRecord(replace(record.status, state="stopped", detail=detail)))

    def excuse(self, name: str, generation: int) -> None:
        async def tell() -> None:
            with contextlib.suppress(ClusterError):
                await ask(self._cluster, self._directory, _SILENCE_SECONDS, "excuse", name, generation)

        self._tasks.spawn(tell())

    async def order(self, order: PolicyOrder) -> None:
        """Have the owner obey it. Raises `ClosedError` if the owner is gone, or does not answer."""
        name, problem = uuid.uuid4().hex, "it has not answered"
        for _ in range(_ORDER_TRIES):
            if self._closed:
                break
            try:
                if isinstance(order, Pause):
                    order = order._replace(beacon=await self._live_beacon())
                if await ask(
                    self._cluster, self._directory, _SILENCE_SECONDS, "order", name, order, _POLL_SECONDS
                ):
                    return
            except ClusterError as error:
                problem = str(error)
                await asyncio.sleep(1)
        if isinstance(order, Resume):
            self._beacon.put_out()  # That ends the pause too.
        raise ClosedError(f"The owner of these shards has shut them down, or cannot be reached: {problem}")

    async def _live_beacon(self) -> Any:
        beacon = await self._beacon.light()
        try:
            await ask(self._cluster, beacon, _SILENCE_SECONDS, "wait", 0)
        except ActorUnreachableError:
            pass  # It may be slow to start, and another pause may rest on it.
        except ClusterError:  # It has died alone, and would end the pause at once.
            self._beacon.put_out()
            raise
        return beacon

    def close(self) -> None:
        self._closed = True
        self._tasks.cancel()
        self._beacon.put_out()
        self.synced.set()
