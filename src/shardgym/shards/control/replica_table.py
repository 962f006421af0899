"""Who serves now. The owner of the shards writes it; every dispatcher, here or elsewhere, reads it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardgym.shards.messages import Death

State = Literal["starting", "ready", "restarting", "failed", "stopped"]


@dataclass(frozen=True)
class ReplicaStatus:
    """One replica at one moment.

    `pid` is its actor's, and `worker_pid` that of the process which runs the environment. `detail` says
    what start-up waits for, or why the replica went down. `start_seconds` is how long its last start took.
    """

    shard: str
    replica: int
    state: State = "starting"
    node_id: str | None = None
    pid: int | None = None
    in_flight: int = 0
    restarts: int = 0
    worker_pid: int | None = None
    phase: str = "placing"
    detail: str = ""
    start_seconds: float | None = None
    log_dir: str | None = None

    @property
    def name(self) -> str:
        return f"{self.shard}/{self.replica}"


@dataclass(frozen=True)
class ReplicaRecord:
    """A replica's status, and what a dispatcher needs besides. Each new actor has a new `generation`."""

    status: ReplicaStatus
    generation: int = 0
    actor: Any = None
    serial: bool = False
    death: Death | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)


class ReplicaTable:
    """Changed on the loop only."""

    def __init__(self, records: Iterable[ReplicaRecord]) -> None:
        self.records = {record.status.name: record for record in records}
        self.listeners: list[Callable[[ReplicaRecord], None]] = []
        # Rows in flight by replica and client, as of the replica's last report. Only the owner has them.
        self.loads: dict[str, Mapping[str, int]] = {}

    def update(self, record: ReplicaRecord) -> None:
        self.records[record.status.name] = record
        for listener in self.listeners:
            listener(record)
