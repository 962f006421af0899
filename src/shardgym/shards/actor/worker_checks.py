"""Asking a worker's `check()` again and again, for as long as it is well."""

import asyncio

from shardgym.cluster.silence import BEATS
from shardgym.runtime.timeouts import held_at
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.messages import PATIENCE, Death
from shardgym.shards.worker.shared_state import CALLS_DUE, EXECUTING, HELD_UNTIL, TICKS
from shardgym.shards.worker_messages import Check


class WorkerChecks:
    def __init__(self, worker: Worker, health_timeout: float) -> None:
        self.answered = True
        self._worker = worker
        self._limit = health_timeout

    async def until_failure(self) -> Death:
        idle_beats = ticks = 0
        while idle_beats < BEATS * PATIENCE:
            await asyncio.sleep(self._limit / BEATS)
            shared = self._worker.shared
            now = asyncio.get_running_loop().time() * 1000
            if 0 < shared[HELD_UNTIL] < now or 0 < shared[CALLS_DUE] < now:
                reason = "The worker process was killed: a call to its environments ran past its timeout."
                return Death(await self._with_place(reason), deliberate=True)
            gil_is_held, ticks = shared[CALLS_DUE] and shared[TICKS] == ticks, shared[TICKS]
            if self.answered:
                self.answered, idle_beats = False, 0
                self._worker.send(Check())
            elif not (shared[HELD_UNTIL] or shared[EXECUTING] or gil_is_held):
                # Busy is not dead, and has its own deadline.
                idle_beats += 1
        seconds = self._limit * PATIENCE
        reason = f"The worker process has not answered check() for {seconds:g} s, and runs no row."
        return Death(await self._with_place(reason))

    async def _with_place(self, reason: str) -> str:
        stack = await self._worker.frozen_stack(bool(self._worker.shared[EXECUTING]))
        return f"{reason} {held_at(stack)}".rstrip()
