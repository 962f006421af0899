"""The door between the threads that drive episodes and the loop."""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from shardgym.cluster.loop_thread import Wakeup, post
from shardgym.cluster.protocol import Cluster
from shardgym.outcome import Failure
from shardgym.shards.control.replica_table import ReplicaTable
from shardgym.shards.dispatch.records import QueueSettings
from shardgym.shards.episodes import counting
from shardgym.shards.episodes.records import Ask
from shardgym.shards.episodes.shard_episodes import ShardEpisodes
from shardgym.status.posting import Reporter


class EpisodeHolder:
    """Any thread may add to `inbox`, and then calls `wake`. The methods run on the loop."""

    def __init__(
        self, cluster: Cluster, settings: Sequence[QueueSettings], table: ReplicaTable, reporter: Reporter
    ) -> None:
        self.reporter = reporter
        self.loop_thread = cluster.loop_thread
        self.settings = {each.shard: each for each in settings}
        self.ids = itertools.count()
        self.inbox: deque[Ask] = deque()
        self.wake = Wakeup(self.loop_thread, self._drain)
        self._cluster = cluster
        self._table = table
        self._shards: dict[str, ShardEpisodes] = {}
        self._done: list[Ask] = []
        self._closed: Failure | None = None
        self.loop_thread.post(reporter.load_sources.append, lambda: counting.loads(self.metrics()))

    def _drain(self) -> None:
        for _ in range(len(self.inbox)):
            ask = self.inbox.popleft()
            name = ask.held.shard
            assert name is not None
            if (shard := self._shards.get(name)) is None:
                shard = self._shards[name] = ShardEpisodes(
                    self._cluster, self.settings[name], self._table, self._done.append, self._end_turn
                )
                if self._closed is not None:
                    shard.close(self._closed)
            shard.ask(ask)
        self._end_turn()

    def _end_turn(self) -> None:
        """Send what has come together, and wake each caller's loop once."""
        for shard in self._shards.values():
            shard.end_turn()
        futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        for ask in self._done:
            ask.done = True
            if isinstance(waiter := ask.waiter, asyncio.Future):
                futures[waiter.get_loop()].append(waiter)
            elif waiter is not None:
                waiter.set_result(None)
        self._done.clear()
        for loop, theirs in futures.items():
            post(loop, _resolve, theirs)

    def metrics(self) -> dict[str, float]:
        return {name: count for shard in self._shards.values() for name, count in shard.metrics().items()}

    def backlog(self, shard: str) -> tuple[int, float]:
        return self._shards[shard].backlog() if shard in self._shards else (0, 0.0)

    def close(self, reason: str) -> None:
        self._closed = Failure("cancelled", reason)
        for shard in self._shards.values():
            shard.close(self._closed)
        self._end_turn()


def _resolve(futures: list[asyncio.Future[Any]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
