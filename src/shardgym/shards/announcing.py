"""What `shardgym status` is told of the replicas, from before they are placed until they have stopped."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from shardgym.cluster.protocol import Cluster
from shardgym.runtime.tasks import Tasks
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaTable
from shardgym.shards.messages import CUT_OFF, DRAINING, WAITING_FOR_SERVICES
from shardgym.status.notices import LogPlace, Member, Part
from shardgym.status.posting import Announcer, note_log_place

_STATES_BY_PHASE = {
    CUT_OFF: "cut off",
    DRAINING: "draining",
    "paused": "paused",
    WAITING_FOR_SERVICES: "held",
}


def announce(cluster: Cluster, table: ReplicaTable, job_id: str, secrets: Iterable[str]) -> None:
    """For the owner, from any thread. It ends by itself with the replicas."""
    cluster.loop_thread.call(lambda: _ShardAnnouncer(cluster, table, job_id, secrets))


class _ShardAnnouncer:
    def __init__(self, cluster: Cluster, table: ReplicaTable, job_id: str, secrets: Iterable[str]) -> None:
        self._table = table
        self._members: dict[str, dict[int, Member]] = {}
        self._logs: dict[str, dict[str, list[LogPlace]]] = {}
        self._restarts: Counter[str] = Counter()
        self._restarts_seen: Counter[str] = Counter()
        self._tasks = Tasks(lambda failure: None)
        self._is_closed = False
        self._announcer = Announcer(cluster, job_id, secrets, self._describe)
        self._brief = functools.lru_cache(self._announcer.brief)  # Replicas say the same things.
        for record in table.records.values():
            self._follow(record)
        table.listeners.append(self._tasks.guarded(self._follow))
        self._announcer.start()

    def _follow(self, record: ReplicaRecord) -> None:
        status = record.status
        members, logs = self._members.setdefault(status.shard, {}), self._logs.setdefault(status.shard, {})
        note_log_place(logs, status.replica, status.node_id, status.host, status.log_dir)
        # A new replica may have the number of one that has left, and begins at 0.
        self._restarts[status.shard] += max(status.restarts - self._restarts_seen[status.name], 0)
        self._restarts_seen[status.name] = status.restarts
        if status.name in self._table.records:
            members[status.replica] = _member(record, self._brief)
        else:
            members.pop(status.replica, None)
        if status.state != "stopped" or not all(
            self._table.all_are(shard, "stopped") for shard in self._members
        ):
            self._announcer.hurry()
        elif not self._is_closed:
            self._is_closed = True
            self._tasks.spawn(self._announcer.close())

    def _describe(self) -> list[Part]:
        return [
            Part(
                name=shard,
                kind="shard",
                members=list(members.values()),
                restarts=self._restarts[shard],
                models={
                    model: list(map(_plain, urls))
                    for model, urls in self._table.models.get(shard, {}).items()
                    if urls
                },
                logs=self._logs[shard],
            )
            for shard, members in self._members.items()
        ]


def _member(record: ReplicaRecord, brief: Callable[[str], str]) -> Member:
    status = record.status
    state: str = status.state
    detail = status.detail
    if state == "ready":
        state = _STATES_BY_PHASE.get(status.phase, state)
    elif state == "starting":
        detail = f"{status.phase}: {detail}" if detail else status.phase
    return Member(
        number=status.replica,
        state=state,
        host=status.host,
        restarts=status.restarts,
        detail=brief(detail),
        serial=record.serial,
    )


def _plain(url: str) -> str:
    """Without its user and its query: a key there may go by any name."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "(not a URL)"
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
