"""A copy's side of the directory: following the replica table, and passing orders to the owner."""

import asyncio
import contextlib
import uuid
from dataclasses import replace
from typing import Any

from shardgym.cluster.protocol import ActorUnreachableError, Cluster, ClusterError
from shardgym.errors import ClosedError
from shardgym.runtime.beacon import BeaconHolder
from shardgym.runtime.calls import ask
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.directory import POLL_SECONDS, SILENCE_SECONDS, Answer
from shardgym.shards.control.orders import Notice, Order, Restart, Scale
from shardgym.shards.control.policy import Pause, Resume
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable

_MOST_MISSES = 15
_ORDER_TRIES = 4


class Borrower:
    """Keeps a copy of the owner's table up to date. Used on the loop only."""

    def __init__(self, cluster: Cluster, directory: Any, table: ReplicaTable) -> None:
        self.synced = asyncio.Event()
        self._cluster = cluster
        self._beacon = BeaconHolder(cluster)
        self._directory = directory
        self._table = table
        self._seen = 0
        self._closed = False
        self._tasks = Tasks(lambda failure: self._give_up(failure.message))

    def start(self) -> None:
        self._tasks.spawn(self._follow())

    async def _follow(self) -> None:
        misses = 0
        while misses < _MOST_MISSES:
            try:
                version, records = await ask(
                    self._cluster, self._directory, SILENCE_SECONDS, "changes", self._seen, POLL_SECONDS
                )
            except ActorUnreachableError:
                misses += 1
                await asyncio.sleep(1)
                continue
            except ClusterError:
                break
            misses = 0
            self._take(version, records)
            self.synced.set()
        self._give_up("Their owner has shut them down, or is gone.")

    def _take(self, version: int, records: list[ReplicaRecord]) -> None:
        if version > self._seen and not self._closed:
            self._seen = version
            for record in sorted(records, key=lambda each: each.removed):  # So that no shard looks empty.
                self._table.update(record)

    def _give_up(self, detail: str) -> None:
        self.close()
        for record in list(self._table.records.values()):
            self._table.update(ReplicaRecord(replace(record.status, state="stopped", detail=detail)))

    def tell(self, notice: Notice) -> None:
        async def tell() -> None:
            with contextlib.suppress(ClusterError):
                await ask(self._cluster, self._directory, SILENCE_SECONDS, "tell", notice)

        self._tasks.spawn(tell())

    async def order(self, order: Order) -> None:
        """Have the owner obey it. Raises what that does, or `ClosedError` if it is gone or does not answer."""
        name, problem, tries = uuid.uuid4().hex, "it has not answered", 0
        while tries < _ORDER_TRIES and not self._closed:
            tries += 1
            try:
                if isinstance(order, Pause):
                    order = order._replace(beacon=await self._live_beacon())
                answer: Answer | None = await ask(
                    self._cluster, self._directory, SILENCE_SECONDS, "order", name, order, POLL_SECONDS
                )
            except ClusterError as error:
                problem, answer = str(error), None
                await asyncio.sleep(1)
            if answer is not None:
                if answer.error is not None:
                    raise answer.error
                if answer.is_done:
                    if isinstance(order, Scale | Restart):  # So that `status()` shows what was done.
                        await self._catch_up()
                    return
                tries = 0
        if isinstance(order, Resume):
            self._beacon.put_out()  # That ends the pause too.
        raise ClosedError(f"The owner of these shards has shut them down, or cannot be reached: {problem}")

    async def _catch_up(self) -> None:
        with contextlib.suppress(ClusterError):
            self._take(*await ask(self._cluster, self._directory, SILENCE_SECONDS, "changes", self._seen, 0))

    async def _live_beacon(self) -> Any:
        beacon = await self._beacon.light()
        try:
            await ask(self._cluster, beacon, SILENCE_SECONDS, "wait", 0)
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
