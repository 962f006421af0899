"""Who serves now. The owner of the shards writes it; every dispatcher, here or elsewhere, reads it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from shardgym.shards.messages import DRAINING, Death, Traffic

State = Literal["starting", "ready", "restarting", "failed", "stopped"]


@dataclass(frozen=True)
class ReplicaStatus:
    """One replica at one moment.

    `pid` is its actor's, and `worker_pid` that of the process which runs the environment. `detail` says
    what start-up waits for, or why the replica went down. `start_seconds` is how long its last start took.
    `host` is the name of the machine that has its node, and its `log_dir`.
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
    host: str | None = None

    @property
    def name(self) -> str:
        return f"{self.shard}/{self.replica}"

    @property
    def is_draining(self) -> bool:
        return self.state == "ready" and self.phase == DRAINING

    @property
    def place(self) -> str:
        """Its host, for a message. That may have several nodes, or a new one after a death."""
        if self.host and self.node_id and self.host != self.node_id:
            return f"{self.host} (node {self.node_id[:8]})"
        return self.host or "its node"


@dataclass(frozen=True)
class ReplicaRecord:
    """A replica's status, and what a dispatcher needs besides. Each restart has a new `generation`.

    `drained_generation` is the last that ended with nothing to hand over. One that is `removed` has left its shard.
    """

    status: ReplicaStatus
    generation: int = 0
    actor: Any = None
    serial: bool = False
    death: Death | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    actor_number: int = 0
    drained_generation: int = -1
    removed: bool = False


class ReplicaTable:
    """The only source of which replicas there are. Changed on the loop only; any thread may look one up."""

    def __init__(self, records: Iterable[ReplicaRecord]) -> None:
        self.records: dict[str, ReplicaRecord] = {}
        self.removed: dict[str, ReplicaRecord] = {}
        self.listeners: list[Callable[[ReplicaRecord], None]] = []
        # Rows in flight by replica and client, as of the replica's last report. Only the owner has them.
        self.loads: dict[str, Mapping[str, int]] = {}
        # What each actor's gateway has counted, by replica and actor. Those that have died still count.
        self.traffic: dict[tuple[str, int], dict[str, Traffic]] = {}
        # The URLs of each shard's models, without secrets, as of its last report. Only the owner has them.
        self.models: dict[str, Mapping[str, tuple[str, ...]]] = {}
        self._shards: dict[str, dict[int, ReplicaRecord]] = {}
        self._states: Counter[tuple[str, State]] = Counter()
        for record in records:
            self.update(record)

    def of(self, shard: str) -> Mapping[int, ReplicaRecord]:
        """The shard's replicas, by number."""
        return self._shards[shard]

    def all_are(self, shard: str, *states: State) -> bool:
        return 0 < sum(self._states[shard, state] for state in states) == len(self.of(shard))

    def serving(self, known: ReplicaRecord) -> ReplicaRecord | None:
        """The latest record of an earlier one's generation, if that is still ready."""
        now = self.records.get(known.status.name)
        return now if now and (now.status.state, now.generation) == ("ready", known.generation) else None

    def was_drained(self, known: ReplicaRecord) -> bool:
        """If so, whatever that generation has not answered never began."""
        now = self.records.get(known.status.name) or self.removed[known.status.name]
        return now.drained_generation == known.generation

    def start_seconds(self, shard: str) -> float:
        """How long the slowest of the shard's replicas took for its last start."""
        return max((each.status.start_seconds or 0 for each in list(self.of(shard).values())), default=0)

    def note_traffic(self, record: ReplicaRecord, traffic: Mapping[str, Traffic]) -> None:
        """Counts come by several ways, so older ones may come later."""
        known = self.traffic.setdefault((record.status.name, record.actor_number), {})
        for model, new in traffic.items():
            if model not in known or new[:4] >= known[model][:4]:
                known[model] = new

    def update(self, record: ReplicaRecord) -> None:
        status = record.status
        if (before := self.records.get(status.name)) is not None:
            self._states[status.shard, before.status.state] -= 1
        if record.removed:
            self.removed[status.name] = record
            self.records.pop(status.name, None)
            self._shards[status.shard].pop(status.replica, None)
            self.loads.pop(status.name, None)
        else:
            self._states[status.shard, status.state] += 1
            self.records[status.name] = self._shards.setdefault(status.shard, {})[status.replica] = record
            self.removed.pop(status.name, None)
        for listener in self.listeners:
            listener(record)
