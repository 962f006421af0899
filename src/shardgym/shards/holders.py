"""The two kinds of `ShardSet`: the owner, and a copy that was passed on."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from shardgym.cluster import exit_hooks
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.borrower import Borrower
from shardgym.shards.control.directory import Lender
from shardgym.shards.control.orders import Order
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.control.supervisor import ShardSupervisor
from shardgym.shards.dispatch.dispatcher import Dispatcher
from shardgym.shards.dispatch.submissions import Resolver
from shardgym.shards.episodes.holder import EpisodeHolder
from shardgym.shards.shard_set import Blueprint, ShardSet


class OwnedShardSet(ShardSet):
    def __init__(
        self, blueprint: Blueprint, supervisor: ShardSupervisor, release: Callable[[], None]
    ) -> None:
        super().__init__(blueprint, supervisor.table, supervisor.take, is_owner=True)
        self._supervisor = supervisor
        self._release = release
        self._lender = Lender(blueprint.cluster, supervisor)
        self._lock = threading.RLock()
        self._stopped = False
        exit_hooks.add(self.shutdown)

    def shutdown(self) -> None:
        if os.getpid() != self._loop_thread.pid:
            return
        self._loop_thread.check_may_wait()  # Before the lock, whose holder may be waiting for the loop.
        with self._lock:
            if not self._stopped:
                self._loop_thread.run(self._stop())
                self._stopped = True
                exit_hooks.remove(self.shutdown)
                self._release()
        self._resolver.close()

    async def _order(self, order: Order) -> None:
        self._check_open()
        await self._supervisor.obey(order)

    async def _stop(self) -> None:
        self._telling.cancel()
        try:
            await self._supervisor.stop()
        finally:
            self._lender.close()
        await self._dispatcher.report()

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_open()
        return _copy(self._blueprint, self._dispatcher.table, self._loop_thread.run(self._lender.directory()))


class BorrowedShardSet(ShardSet):
    def __init__(self, blueprint: Blueprint, directory: Any, replicas: Iterable[tuple[str, int]]) -> None:
        # Nothing is sent until the directory has answered: the copy may have been made long ago.
        table = ReplicaTable(ReplicaRecord(ReplicaStatus(shard, replica)) for shard, replica in replicas)
        self._directory = directory
        self._borrower = Borrower(blueprint.cluster, directory, table)
        super().__init__(blueprint, table, self._borrower.tell, is_owner=False)
        self._loop_thread.post(self._borrower.start)
        self._let_go = weakref.finalize(
            self,
            self._loop_thread.post,
            _let_go,
            self._dispatcher,
            self._episodes,
            self._borrower,
            self._resolver,
            self._telling,
        )
        self._let_go.atexit = False

    async def _statuses(self) -> list[ReplicaStatus]:
        await self._borrower.synced.wait()
        return await super()._statuses()

    async def _order(self, order: Order) -> None:
        await self._borrower.order(order)

    def shutdown(self) -> None:
        self._dispatcher.closed = True
        self._let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy(self._blueprint, self._dispatcher.table, self._directory)


def _copy(blueprint: Blueprint, table: ReplicaTable, directory: Any) -> tuple[Any, ...]:
    statuses = (record.status for record in list(table.records.values()))
    return BorrowedShardSet, (blueprint, directory, [(one.shard, one.replica) for one in statuses])


def _let_go(
    dispatcher: Dispatcher, episodes: EpisodeHolder, borrower: Borrower, resolver: Resolver, telling: Tasks
) -> None:
    telling.cancel()
    borrower.close()
    reason = "This copy of the ShardSet was shut down."
    dispatcher.close(reason)
    episodes.close(reason)
    resolver.close()
