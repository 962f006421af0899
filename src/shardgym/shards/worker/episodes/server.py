"""The worker's end of the connections of those who hold episodes. It runs on the same thread as the host."""

import asyncio
import socket
from collections.abc import Callable

from shardgym.backends.base import Backend
from shardgym.cluster.loop_thread import LoopThread
from shardgym.runtime.tasks import Tasks
from shardgym.shards.episodes.wire import BEAT_SECONDS, OPEN, Answer, Batch, Channel, Request
from shardgym.shards.worker.episodes.call_records import CallRecords
from shardgym.shards.worker.episodes.calls import Hosted
from shardgym.shards.worker.episodes.host import EpisodeHost
from shardgym.shards.worker_messages import Review, Reviewed

# A change of load reaches the holders who had no part in it within this time.
_LOAD_SECONDS = 0.02


class EpisodeServer:
    """`review(requests)` and `fail(reason)` are for the actor."""

    def __init__(
        self,
        backend: Backend,
        shared: memoryview,
        loop_thread: LoopThread,
        records: CallRecords,
        review: Callable[[list[Review]], None],
        fail: Callable[[str], None],
    ) -> None:
        self.records = records
        self.tasks = Tasks(lambda failure: fail(failure.message))
        self.accepting = True
        self.holders: set[_Holder] = set()
        self.unflushed: set[_Holder] = set()
        self._reviews: list[Review] = []
        self._review = review
        self._load = 0
        self._beating = self._telling = False
        self.host = EpisodeHost(
            backend, shared, loop_thread, self.tasks, lambda one: self._reviews.append(one), fail, self._flush
        )

    def adopt(self, own: socket.socket) -> None:
        self.tasks.spawn(self._adopt(own))

    async def _adopt(self, own: socket.socket) -> None:
        holder = _Holder(self)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: holder.channel, own)
        if not self.accepting:
            holder.channel.close()
        elif holder.channel.transport is not None:
            self.holders.add(holder)
            holder.flush()

    def take_review(self, reviewed: Reviewed) -> None:
        self.host.take_review(reviewed)
        self.host.end_turn()

    def _flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()
        if self._reviews:
            reviews, self._reviews = self._reviews, []
            self._review(reviews)
        before, self._load = self._load, len(self.host.episodes)
        if self._load != before and not self._telling:
            self._telling = True
            self.tasks.call_later(_LOAD_SECONDS, self._tell_load)
        if self.host.is_busy:
            self.keep_beating()

    def keep_beating(self) -> None:
        if not self._beating:
            self._beating = True
            self.tasks.call_later(BEAT_SECONDS, self._beat)

    def _tell_load(self) -> None:
        self._telling = False
        for holder in self.holders:
            if holder.told_load != self._load:
                holder.flush()

    def _beat(self) -> None:
        self._beating = False
        self.unflushed.update(
            holder for holder in self.holders if holder.channel.take_heard() or holder.episodes
        )
        self._flush()

    def hang_up(self) -> None:
        """In silence: the worker's death is the outcome of its calls."""
        self.accepting = False
        self.records.leave_to_actor()
        self.host.halt()
        for holder in list(self.holders):
            holder.channel.close()
            holder.leave("")


class _Holder:
    def __init__(self, server: EpisodeServer) -> None:
        self.episodes: dict[int, Hosted] = {}
        # A holder cannot see how its large message gets on, and would take the wait for our silence.
        guarded = server.tasks.guarded
        self.channel = Channel(guarded(self._take), guarded(self.leave), on_part=server.keep_beating)
        self.told_load = -1
        self._server = server
        self._answers: list[Answer] = []
        self._opens = 0
        self._keys: dict[int, int] = {}  # Of each episode's call that lacks its answer.

    def _take(self, requests: list[Request]) -> None:
        host, records = self._server.host, self._server.records
        for request in requests:
            id, verb, _, key = request
            self._opens += verb == OPEN
            records.end(self._keys.pop(id, 0))  # It is closed under that call.
            if key and (verb == OPEN or id in self.episodes):
                self._keys[id] = key
                records.begin(key)
            host.take(self, request)
        host.end_turn()

    def answer(self, answer: Answer) -> None:
        records = self._server.records
        records.end(key := self._keys.pop(answer[0], 0))
        if (failure := answer[2]) is not None:
            answer = (*answer[:2], records.recorded(key, failure, answer[4]), *answer[3:])
        self._answers.append(answer)
        self._server.unflushed.add(self)

    def flush(self) -> None:
        host = self._server.host
        answers, self._answers, self.told_load = self._answers, [], len(host.episodes)
        self.channel.send(tuple(Batch(answers, self.told_load, host.most, self._opens)))

    def leave(self, why: str) -> None:
        server = self._server
        server.holders.discard(self)
        while self._keys:
            server.records.end(self._keys.popitem()[1])
        while self.episodes:
            episode = self.episodes.popitem()[1]
            episode.holder = None
            server.host.end(episode)
        server.host.end_turn()
