"""A holder's connection to the episodes of one generation of a replica."""

import asyncio
from collections.abc import Callable

from shardgym.backends.wire import Endpoint, keep_from_forks, packet, tune
from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.shards.control.replica_table import ReplicaRecord
from shardgym.shards.episodes.records import Held
from shardgym.shards.episodes.wire import CLOSE, OPEN, Answer, Batch, Channel, Request

_DIAL_SECONDS = 5.0


class Connection:
    """It is `ready` once the worker has said how full it is, and until it is lost."""

    def __init__(
        self,
        record: ReplicaRecord,
        on_answers: Callable[["Connection", list[Answer]], None],
        on_lost: Callable[["Connection", str], None],
    ) -> None:
        self.record = record
        self.ready = False
        self.episodes: dict[int, Held] = {}
        self.waiting: dict[Held, None] = {}  # For an answer.
        self.requests: list[Request] = []
        self.silent_beats = 0
        self.most = 0
        self._on_answers = on_answers
        self._on_lost = on_lost
        self._channel: Channel | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._told_load = self._opens = self._opens_seen = 0

    @property
    def load(self) -> int:
        """The episodes of all holders, with ours that are on their way."""
        return self._told_load + self._opens - self._opens_seen

    def is_idle(self) -> bool:
        return not self.waiting

    def begin(self, cluster: Cluster, spawn: Callable[..., asyncio.Task[None]]) -> None:
        self._dialling = spawn(self._dial(cluster))

    async def _dial(self, cluster: Cluster) -> None:
        """A worker that is busy answers late. Episodes wait for it only within their own deadlines."""
        try:
            endpoint: Endpoint | str = await cluster.call(self.record.actor, "episode_endpoint")
            if isinstance(endpoint, Endpoint):
                if (nearby := endpoint.nearby()) is None:
                    await cluster.call(self.record.actor, "open_port")
                endpoint = nearby or endpoint
        except ClusterError as error:
            endpoint = f"Its actor on {self.record.status.host} does not answer: {error}"
        if isinstance(endpoint, str):
            self._on_lost(self, endpoint)
            return
        where = f"{self.record.status.host} ({endpoint.host}, port {endpoint.port})"
        channel = self._channel = Channel(
            self._take,
            lambda why: self._on_lost(self, f"The connection to {where} was lost: {why}."),
            endpoint.proof,
        )
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: channel, endpoint.host, endpoint.port
                )
            keep_from_forks(channel)
            tune(transport.get_extra_info("socket"))
            transport.write(packet(endpoint.key))
        except OSError as error:
            remedy = "Let this node reach the shard's port range (port_range_low to port_range_high)."
            self._on_lost(self, f"Cannot connect to {where}: {str(error) or 'no answer'}. {remedy}")

    def _take(self, message: Batch) -> None:
        answers, self._told_load, self.most, self._opens_seen = message
        self.ready, self.silent_beats = True, 0
        self._on_answers(self, answers)

    def beat(self) -> None:
        """Silence is counted in beats, as our own stall is not the worker's."""
        heard = self._channel is not None and self._channel.take_heard()
        self.silent_beats = 0 if heard else self.silent_beats + bool(self.waiting)

    def send(self, held: Held, verb: str, payload: object) -> None:
        self._opens += verb == OPEN
        self.waiting[held] = None
        self.requests.append((held.id, verb, payload, held.asks[0].key if held.asks and verb != CLOSE else 0))

    def flush(self) -> None:
        requests, self.requests = self.requests, []
        if self._channel is not None:
            self._channel.send(requests)

    def close(self) -> None:
        self.ready = False
        if self._dialling is not None:
            self._dialling.cancel()
        if self._channel is not None:
            self._channel.close()
