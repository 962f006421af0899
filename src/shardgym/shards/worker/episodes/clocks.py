"""The deadlines of the calls in a worker. A call is not charged for the time in which others keep it from running."""

import time
from collections.abc import Collection

from shardgym.shards.messages import MOST_STRETCH
from shardgym.shards.worker.episodes.calls import Call
from shardgym.shards.worker.shared_state import EXECUTING, OUTAGE, PAUSED, REVIEWED

# A longer gap between two looks means that the whole process stood still, which is no waiting call's doing.
_LONGEST_GAP_SECONDS = 0.25


class CallClocks:
    """`hog` is the row or call that has held the main thread from one look to the next, or 0."""

    def __init__(self, shared: memoryview) -> None:
        self.hog = 0
        self._shared = shared
        self._executing = 0
        self._process_cpu = time.process_time()

    def look(self, calls: Collection[Call], seconds: float, now: float) -> list[Call]:
        """Charge the time since the last look, and return the calls that are past their deadlines."""
        shared = self._shared
        before, self._executing = self._executing, shared[EXECUTING]
        self.hog = before if before == self._executing else 0
        if shared[PAUSED] and shared[REVIEWED]:  # A call may be waiting for the policy.
            return []
        used = self._cpu_of(calls, seconds)
        all_used, plain = sum(used.values()), min(seconds, _LONGEST_GAP_SECONDS)
        for call in calls:
            call.age += seconds
            if call.began is None:
                call.left -= plain * shared[OUTAGE]
            elif own := used.get(call):
                call.left -= max(min(own, seconds), min(seconds - all_used + own, plain))
            elif call.thread is not None or self._executing in (0, call.number):
                call.left -= min(plain, now - call.began)
        return [call for call in calls if call.left <= 0 or call.age > MOST_STRETCH * call.seconds]

    def _cpu_of(self, calls: Collection[Call], seconds: float) -> dict[Call, float]:
        """What each call on a thread has used since the last look, if the worker was busy enough to matter."""
        before, self._process_cpu = self._process_cpu, time.process_time()
        busy = self._process_cpu - before > seconds / 4
        used = {}
        for call in calls:
            last, thread = call.cpu, call.thread
            call.cpu = thread.work.cpu_seconds() if busy and thread is not None else None
            if last is not None and call.cpu is not None and call.cpu > last:
                used[call] = call.cpu - last
        return used
