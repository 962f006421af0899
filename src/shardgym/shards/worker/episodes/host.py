"""The episodes of one worker: each call gets one answer in time, and each env is closed.

It runs on a thread that runs no env's code, so it keeps deadlines whatever the envs do.
"""

import contextvars
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from shardgym.backends.base import Backend
from shardgym.cluster.loop_thread import LoopThread, Wakeup
from shardgym.outcome import Failure
from shardgym.runtime.tasks import Tasks
from shardgym.runtime.timeouts import explained
from shardgym.shards.episodes.wire import (
    CLOSE,
    ENDED,
    FULL,
    LIVES,
    OPEN,
    RESET,
    SILENT_SECONDS,
    Answer,
    Request,
)
from shardgym.shards.messages import PATIENCE, STUCK_SECONDS
from shardgym.shards.worker.episodes.calls import Call, Ending, Hosted
from shardgym.shards.worker.episodes.clocks import CallClocks
from shardgym.shards.worker.episodes.on_loop import LoopCalls
from shardgym.shards.worker.episodes.on_threads import ThreadCalls
from shardgym.shards.worker.episodes.randomness import with_own_generators
from shardgym.shards.worker.shared_state import (
    CALLS_DUE,
    CALLS_SERVED,
    DRAINING,
    EPISODES,
    FIRST_CALL,
    MOST_EPISODES,
    OUTAGE,
    REVIEWED,
    TICKS,
)
from shardgym.shards.worker.striking import GRACE_SECONDS
from shardgym.shards.worker_messages import Review, Reviewed

_TICK_SECONDS = 0.05
_UNREVIEWED = Failure(
    "crashed", "The replica did not confirm in time that the call's models and services were well."
)


class Holder(Protocol):
    episodes: dict[int, Hosted]

    def answer(self, answer: Answer) -> None: ...


class EpisodeHost:
    """Made on the main thread. `after_turn` follows all that may have given answers, or changed the `load`."""

    def __init__(
        self,
        backend: Backend,
        shared: memoryview,
        loop_thread: LoopThread,
        tasks: Tasks,
        review: Callable[[Review], None],
        fail: Callable[[str], None],
        after_turn: Callable[[], None],
    ) -> None:
        shard = self._shard = backend.context.shard
        self.most = min(shard.max_episodes, backend.most_episodes or shard.max_episodes)
        shared[MOST_EPISODES] = min(self.most, 2**62)
        self.episodes: set[Hosted] = set()
        self._fail = fail
        self._shared = shared
        self._tasks = tasks
        self._review = review
        self._after_turn = after_turn
        self._clock = loop_thread.loop.time
        self._context = contextvars.copy_context()
        self._numbers = itertools.count(FIRST_CALL)
        self._finished: deque[tuple[Call, Ending, float]] = deque()
        self._wake = Wakeup(loop_thread, tasks.guarded(self._collect))
        self._on_loop = LoopCalls(backend, shared, self._finish)
        self._runner: LoopCalls | ThreadCalls = self._on_loop
        on_fake = loop_thread.is_current()  # Where a thread's work would take no virtual time anyway.
        if backend.episodes_block and not backend.episodes_take_turns and not on_fake:
            self._runner = ThreadCalls(backend, self._on_loop, self._finish)
        self._clocks = CallClocks(shared)
        self._fresh: list[Call] = []
        self._running: dict[Call, None] = {}
        self._dropped: dict[Call, float] = {}  # Whose work has not ended, with the time of the drop.
        self._in_review: dict[int, tuple[Call, Ending, float, float]] = {}
        self._ticking = self._sweeping = self._halted = False
        self._ticked_at = 0.0

    @property
    def is_busy(self) -> bool:
        return not self._halted and bool(self._running or self._dropped or self._in_review)

    def take(self, holder: Holder, request: Request) -> None:
        id, verb, payload, key = request
        if verb == OPEN:
            # Counted first, so that a drain which begins just now cannot miss it.
            self._shared[EPISODES] = len(self.episodes) + 1
            if len(self.episodes) >= self.most or self._shared[DRAINING]:
                holder.answer((id, FULL, None, None, 0.0))
                return
            payload, route, timeout = payload
            holder.episodes[id] = Hosted(holder, id, route, timeout, with_own_generators(self._context))
            self.episodes.add(holder.episodes[id])
        if (episode := holder.episodes.get(id)) is None:  # It has ended, and word of that is on its way.
            return
        if verb == CLOSE:
            self.end(episode)
        else:
            self._begin(episode, verb, payload, episode.timeout, key)

    def _begin(self, episode: Hosted, verb: str, payload: bytes, seconds: float, key: int = 0) -> None:
        call = episode.call = Call(episode, next(self._numbers), verb, payload, seconds, key)
        self._fresh.append(call)
        self._running[call] = None

    def end_turn(self) -> None:
        if self._fresh:
            # Now, as a call may take the GIL for good before the next tick.
            due = self._due(self._fresh)
            self._shared[CALLS_DUE] = min(self._shared[CALLS_DUE] or due, due)
            calls, self._fresh = self._fresh, []
            if self._shared[OUTAGE]:  # They wait, as rows do.
                self._fresh = [call for call in calls if call.verb != CLOSE and not call.dropped]
                calls = [call for call in calls if call.verb == CLOSE or call.dropped]
            if calls:
                self._runner.run(calls)
        if not self._ticking and self.is_busy:
            self._ticking, self._ticked_at = True, self._clock()
            self._tasks.call_later(_TICK_SECONDS, self._tick)
        if not self._sweeping and self.episodes and not self._halted:
            self._sweeping = True
            self._tasks.call_later(self._shard.episode_idle_timeout / 10, self._sweep)
        self._after_turn()
        self._shared[EPISODES] = len(self.episodes)

    def _due(self, calls: Iterable[Call]) -> int:
        return int(
            min(self._clock() + max(min(call.left for call in calls), 0) + SILENT_SECONDS, 1e15) * 1000
        )

    def _finish(self, call: Call, ending: Ending) -> None:
        """From the thread that ran the call."""
        self._finished.append((call, ending, self._clock()))
        self._wake()

    def _collect(self) -> None:
        for _ in range(len(self._finished)):
            call, ending, ended_at = self._finished.popleft()
            call.tag.key = 0
            if call in self._running:
                del self._running[call]
                call.episode.call = None
                self._conclude(call, ending, 0.0 if call.began is None else ended_at - call.began)
            elif call in self._dropped:
                self._forget(call)
        self.end_turn()

    def _conclude(self, call: Call, ending: Ending, seconds: float) -> None:
        episode, now = call.episode, self._clock()
        episode.idle_since = now
        if call.verb == CLOSE:
            self.episodes.remove(episode)
            self._tell(episode, ENDED, ending, seconds)
        elif self._shared[REVIEWED]:
            episode.idle_since = math.inf
            self._in_review[call.number] = call, ending, seconds, now
            self._review(Review(call.number, episode.route, now - seconds, ending[0]))
        else:
            self._deliver(call, ending, seconds)

    def take_review(self, reviewed: Reviewed) -> None:
        if (held := self._in_review.pop(reviewed.number, None)) is not None:
            call, (_, payload), seconds, _ = held
            call.episode.idle_since = self._clock()
            self._deliver(call, (reviewed.failure, payload), seconds)

    def _deliver(self, call: Call, ending: Ending, seconds: float) -> None:
        failure, episode = ending[0], call.episode
        if failure is None:
            self._shared[CALLS_SERVED] += call.verb not in (OPEN, RESET)
        elif call.verb == OPEN or call.dropped or failure.kind in ("timeout", "crashed"):
            self._tell(episode, ENDED, ending, seconds)
            self.end(episode)
            return
        self._tell(episode, LIVES, ending, seconds)

    def _tell(self, episode: Hosted, state: int, ending: Ending, seconds: float) -> None:
        if (holder := episode.holder) is not None:
            holder.answer((episode.id, state, *ending, seconds))
            if state == ENDED:
                del holder.episodes[episode.id]
                episode.holder = None

    def end(self, episode: Hosted) -> None:
        """Drop its call, and close its env once that has stopped, or has failed to."""
        episode.ending = True
        if (call := episode.call) is None:
            self._close(episode)
        elif call.verb != CLOSE and not call.dropped:
            self._drop(call)

    def _close(self, episode: Hosted) -> None:
        if episode.ending and not self._halted and episode in self.episodes:
            episode.context = episode.context.copy()  # A call that is stuck has the other in use.
            self._begin(episode, CLOSE, b"", PATIENCE * self._shard.health_timeout)

    def _drop(self, call: Call) -> None:
        call.dropped = True
        del self._running[call]
        self._dropped[call] = self._clock()
        self._on_loop.cancel(call)

    def _forget(self, call: Call) -> None:
        del self._dropped[call]
        self._release(call)

    def _release(self, call: Call) -> None:
        if call.episode.call is call:
            call.episode.call = None
            self._close(call.episode)

    def _tick(self) -> None:
        self._ticking = False
        if self._halted:
            return
        now = self._clock()
        self._shared[TICKS] += 1
        for call in self._clocks.look(self._running, now - self._ticked_at, now):
            timeout = self._timeout(call)  # First, as dropping it changes where it is.
            self._drop(call)
            self._conclude(call, (timeout, None), call.age)
        self._shared[CALLS_DUE] = self._due(self._running) if self._running else 0
        for call, since in list(self._dropped.items()):
            self._stop(call, now - since)
        if len(self._dropped) > self.most + len(self.episodes):
            self._fail(f"{len(self._dropped)} calls of episodes that have ended would not stop.")
        for number, (call, (failure, _), _, since) in list(self._in_review.items()):
            if now - since > max(call.episode.timeout, PATIENCE * self._shard.health_timeout):
                self.take_review(Reviewed(number, failure or _UNREVIEWED))
        self.end_turn()

    def _timeout(self, call: Call) -> Failure:
        what = "building the env" if call.verb == OPEN else f"{call.verb}()"
        key = "health_timeout" if call.verb == CLOSE else "timeout or rollout_timeout"
        words, stack = self._on_loop.locate(call)
        message = f"No result of {what} within {call.seconds:g} s. Raise {key}."
        return explained(Failure("timeout", message, "TimeoutError"), words, stack=stack)

    def _stop(self, call: Call, seconds: float) -> None:
        """Go on trying to end a dropped call. One that is stuck for good takes no episode's place."""
        if (thread := call.thread) is None:
            if self._clocks.hog == call.number:
                self._on_loop.dislodge(call)
        elif not thread.is_alive:
            self._forget(call)
            return
        elif call.began is not None and seconds >= GRACE_SECONDS:
            thread.work.strike()
        if seconds > STUCK_SECONDS and (call.began is not None or thread is None):
            self._release(call)

    def _sweep(self) -> None:
        self._sweeping = False
        seconds = self._shard.episode_idle_timeout
        message = f"The episode was ended after {seconds:g} s without a call. Raise episode_idle_timeout."
        limit = self._clock() - seconds
        for episode in list(self.episodes):
            if episode.call is None and episode.idle_since <= limit and not episode.ending:
                self._tell(episode, ENDED, (Failure("crashed", message, "EpisodeIdle"), None), 0.0)
                self.end(episode)
        self.end_turn()

    def halt(self) -> None:
        """No env's code begins after this, until `end_all`."""
        self._halted = True
        self._shared[CALLS_DUE] = 0
        for episode in self.episodes:
            self.end(episode)

    def end_all(self) -> None:
        self._halted = False
        self._shared[CALLS_SERVED] = 0
        for episode in self.episodes:
            self.end(episode)
        self.end_turn()
