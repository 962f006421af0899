"""A holder's connections to the replicas of one shard, and which of them takes the next episode."""

import asyncio
import math
from collections.abc import Callable

from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.control.restart_policy import restart_wait_seconds
from shardgym.shards.dispatch.records import QueueSettings
from shardgym.shards.episodes.connection import Connection
from shardgym.shards.episodes.wire import BEAT_SECONDS, SILENT_SECONDS, Answer
from shardgym.shards.messages import PATIENCE

SHUT_DOWN = Failure("cancelled", "The shards were shut down.")
# Episodes wait this long for a replica that has just been dialled, or a burst would pass the emptiest by.
_FIRST_ANSWER_SECONDS = 1.0
# A socket closes at once, but the reason comes through Ray.
_OBITUARY_SECONDS = 2.0


class Replicas:
    """`on_lost(connection, failure)` has to end that connection's episodes."""

    def __init__(
        self,
        cluster: Cluster,
        settings: QueueSettings,
        table: ReplicaTable,
        tasks: Tasks,
        on_answers: Callable[[Connection, list[Answer]], None],
        on_lost: Callable[[Connection, Failure], None],
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._table = table
        self._tasks = tasks
        self._on_answers = on_answers
        self._on_lost = on_lost
        self._clock = asyncio.get_running_loop().time
        self._connections: dict[int, Connection] = {}
        self._out_of_reach: dict[int, tuple[float, str]] = {}  # Since when, and why.
        self._closed: Failure | None = None
        self._draining = {n for n, record in table.of(settings.shard).items() if record.status.is_draining}
        self._first_answers_due = 0.0
        self._drained_at = -math.inf
        self._all_dialled = False

    def all(self) -> list[Connection]:
        return list(self._connections.values())

    def follow(self, record: ReplicaRecord) -> None:
        status = record.status
        if status.shard != self._settings.shard:
            return
        self._all_dialled = False
        (self._draining.add if status.is_draining else self._draining.discard)(status.replica)
        if status.state != "ready":
            self._out_of_reach.pop(status.replica, None)
        connection = self._connections.get(status.replica)
        if connection is not None and (
            status.state != "ready" or record.generation != connection.record.generation
        ):
            reason = "It has been restarted." if record.death is None else record.death.reason
            lost = Failure("crashed", f"The episode was lost with its replica. {reason}")
            self._drop(connection, SHUT_DOWN if status.state == "stopped" and not record.removed else lost)

    def _drop(self, connection: Connection, failure: Failure) -> None:
        if self._connections.get(replica := connection.record.status.replica) is connection:
            del self._connections[replica]
            self._all_dialled = False
            connection.close()
            self._on_lost(connection, failure)

    def _note_loss(self, connection: Connection, why: str) -> None:
        replica = connection.record.status.replica
        if not connection.ready:
            self._out_of_reach[replica] = self._out_of_reach.get(replica, (self._clock(),))[0], why
        seconds = _OBITUARY_SECONDS if connection.ready else BEAT_SECONDS
        connection.close()
        self._tasks.call_later(seconds, self._drop, connection, Failure("crashed", why))

    def least_loaded(self) -> Connection | None:
        """Of those that have room."""
        if not self._all_dialled and self._closed is None:
            self._dial_all()
        connections = self._connections.values()
        if self._clock() < self._first_answers_due and not all(each.ready for each in connections):
            return None
        # One that has missed a few beats is likely to be frozen.
        usable = (c for c in self._taking() if c.load < c.most)
        return min(
            usable, key=lambda c: (c.silent_beats * BEAT_SECONDS > SILENT_SECONDS / 2, c.load), default=None
        )

    def _taking(self) -> list[Connection]:
        draining = self._draining
        return [each for replica, each in self._connections.items() if each.ready and replica not in draining]

    def _dial_all(self) -> None:
        self._all_dialled = True
        for replica, record in self._table.of(self._settings.shard).items():
            if record.status.state == "ready" and replica not in self._connections:
                if replica not in self._out_of_reach:
                    self._first_answers_due = self._clock() + _FIRST_ANSWER_SECONDS
                connection = self._connections[replica] = Connection(record, self._take, self._note_loss)
                connection.begin(self._cluster, self._tasks.spawn)

    def _take(self, connection: Connection, answers: list[Answer]) -> None:
        self._out_of_reach.pop(connection.record.status.replica, None)
        self._on_answers(connection, answers)

    def are_full(self) -> bool:
        """Whether there are replicas that serve, and none of them has room."""
        any_ready = any(each.ready for each in self._connections.values())
        return any_ready and all(each.load >= each.most for each in self._taking())

    def hopeless(self) -> Failure | None:
        """Why no wait for a replica can succeed, if so."""
        shard, limit = self._settings.shard, self._clock() - PATIENCE * self._settings.health_timeout
        if self._closed is not None or self._table.all_are(shard, "stopped"):
            return self._closed or SHUT_DOWN
        for replica, record in self._table.of(shard).items():
            if record.status.state != "failed" and self._out_of_reach.get(replica, (limit,))[0] >= limit:
                return None
        return self._unserved()

    def overdue(self, timeout: float, waited: float) -> Failure | None:
        """For an episode that has waited for its timeout. As a row does, it waits out one restart."""
        shard = self._settings.shard
        if self._draining and not self._taking():  # The drain has a deadline of its own.
            self._drained_at = self._clock()
            return None
        if self.are_full():
            most = max(each.most for each in self._connections.values())
            message = (
                f"No room for the episode within {timeout:g} s: each replica of {shard!r} holds its most, "
                f"{most}. Close episodes sooner, add replicas, or raise max_episodes or timeout."
            )
            return Failure("timeout", message, "TimeoutError")
        if any(each.ready for each in self._connections.values()):
            return None
        limit = restart_wait_seconds(row_timeout=timeout, start_seconds=self._table.start_seconds(shard))
        return self._unserved() if min(waited, self._clock() - self._drained_at) >= limit else None

    def _unserved(self) -> Failure:
        replica, record = next(iter(self._table.of(self._settings.shard).items()))
        status = record.status
        busy = "Its worker has not answered." if status.state == "ready" else status.detail
        why = self._out_of_reach.get(replica, (0, busy))[1]
        return Failure(
            "crashed",
            f"No replica of {status.shard!r} takes episodes. {status.name} is {status.state}. {why}",
        )

    def drop_all(self, failure: Failure) -> None:
        for connection in self.all():
            self._drop(connection, failure)

    def close(self, failure: Failure) -> None:
        self._closed = failure
        self.drop_all(failure)
