"""Watches over one worker: its time limit, its memory cap, and its replacement.

A host runs in a Ray actor, or for a local pool in its owner. It runs no user code, so it always answers.
"""

import asyncio
import itertools
import os
import pickle
from typing import NamedTuple

from shardgym.cluster.protocol import Site
from shardgym.outcome import Failure
from shardgym.pools import journal, memory
from shardgym.pools.journal import Request, Results
from shardgym.pools.processes import Parent, Recipe, WarmParent, Worker
from shardgym.process.child import describe_exit
from shardgym.runtime.timeouts import explained, stood_at

HEARTBEAT_SECONDS = 1.0
_TICK_SECONDS = 0.1
# A shorter item is left to the worker's own check of its peak, as weighing all its processes is slow.
_WEIGH_AFTER_SECONDS = 0.03
_BEGIN_SECONDS = 10.0
_LEAST_PAUSE_SECONDS = 1e-4


class Started(NamedTuple):
    pid: int
    host_pid: int
    node_id: str | None = None
    host: str | None = None
    log_dir: str | None = None


class NotStarted(NamedTuple):
    failure: Failure
    host: str | None


class Report(NamedTuple):
    """The results of the next items of a batch.

    With `running`, the item after those is under way, and a further report follows. No other item of the
    batch has started, or will. Without `alive`, the worker is being replaced. `warning` is about its log.
    """

    results: Results
    running: bool = False
    alive: bool = True
    warning: str = ""


class Host:
    """Takes one call at a time, except for `close`."""

    def __init__(self, parent: Parent, site: Site | None = None) -> None:
        """Without a `site` it runs in the pool's owner, and shares the parent with the other hosts."""
        self._parent = parent
        self._site = site
        self._clock = parent.clock
        self._cap = parent.recipe.memory_cap
        self._worker: Worker | None = None
        self._starting: asyncio.Task[Failure | None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._leaving: asyncio.Task[None] | None = None
        self._reports: asyncio.Queue[Report | Exception] = asyncio.Queue()
        self._weighed_at = 0.0

    @classmethod
    def in_actor(cls, site: Site, recipe: Recipe, number: int) -> "Host":
        if site.simulation is not None:
            return cls(site.simulation.warm_parent(site, recipe), site)
        return cls(WarmParent.of_actor(recipe, number), site)

    async def ready(self) -> Started | NotStarted:
        """Wait for a worker that can take a batch, and start one if need be."""
        site = self._site
        if self._starting is None and not self._is_sound():
            self._starting = asyncio.create_task(self._start())
        if self._starting is not None:
            failure = await self._starting
            self._starting = None
            if failure is not None:
                return NotStarted(failure, None if site is None else site.host)
        pid = self._worker.pid if self._worker else 0
        if site is None:
            return Started(pid, os.getpid())
        return Started(pid, site.pid, site.node_id, site.host, self._parent.log_dir)

    async def run(self, request: Request) -> Report | None:
        """Start a batch, and `follow` it."""
        worker = self._worker
        if worker is None or worker.exit_code is not None:
            return Report(Results.empty(), alive=False)
        self._watching = asyncio.create_task(self._watch(worker, request))
        return await self.follow()

    async def follow(self) -> Report | None:
        """The next report on the batch; None if there is no news within a heartbeat."""
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                report = await self._reports.get()
        except TimeoutError:
            return None
        if isinstance(report, Exception):
            raise report
        return report._replace(warning=warning) if (warning := self._parent.warning()) else report

    async def check(self) -> bool:
        """Whether the idle worker lives, and is within its memory cap."""
        return self._is_sound()

    async def dismiss(self) -> None:
        """End the worker: by its `close()` if it is idle, and else at once."""
        # A shutdown that follows the return of a lease must not cut that `close()` short.
        if self._leaving is None or self._leaving.done():
            self._leaving = asyncio.create_task(self._see_off())
        await asyncio.shield(self._leaving)

    async def _see_off(self) -> None:
        busy = False
        while tasks := [task for task in (self._watching, self._starting) if task and task.cancel()]:
            busy = True
            await asyncio.wait(tasks, timeout=_TICK_SECONDS)
        self._watching = self._starting = None
        self._reports = asyncio.Queue()
        if (worker := self._worker) is not None:
            try:
                if worker.pid and not busy:
                    await worker.retire()
                if worker.pid:  # Otherwise the warm parent may still be loading, and cannot answer.
                    await worker.kill()
            finally:
                worker.discard()
                self._worker = None

    async def close(self) -> None:
        await self.dismiss()
        if self._site is not None:
            await self._parent.close()

    def _is_sound(self) -> bool:
        worker = self._worker
        return worker is not None and worker.exit_code is None and self._weigh(worker) is None

    def _weigh(self, worker: Worker) -> Failure | None:
        self._weighed_at = self._clock()
        held = memory.breach(worker.warden, self._cap) if self._cap and worker.warden else None
        return None if held is None else self._over_memory(f"{held / 2**20:.0f} MiB, which is ")

    def _over_memory(self, held: str = "") -> Failure:
        cap = f"{(self._cap or 0) / 2**20:.0f} MiB"
        return Failure(
            "memory", f"The worker held {held}more than memory_per_worker ({cap}), and was killed."
        )

    async def _start(self) -> Failure | None:
        if (old := self._worker) is not None:
            await old.kill()
            old.discard()
            self._worker = None
        try:
            worker = self._worker = self._parent.start_worker()
        except OSError as error:
            return Failure.from_exception(error)
        seconds = self._parent.recipe.start_timeout
        deadline = self._clock() + seconds
        greeting = Results.empty()
        while True:
            await worker.wait(_TICK_SECONDS)
            now, rang = self._clock(), worker.rang
            worker.journal.read(greeting)
            if rang == journal.DONE:
                payload = greeting.payloads[0]
                if not greeting.oks[0]:
                    failure: Failure = pickle.loads(payload)
                    return failure
                worker.pid = pickle.loads(payload)
                self._parent.proven = True
                return None
            if over := self._over_memory() if rang else self._weigh(worker):
                return over
            building = worker.journal.began is not None
            step = "running the constructor" if building else "importing the pool's code"
            if worker.exit_code is not None:
                end = (not building and await self._parent.obituary()) or describe_exit(worker.exit_code)
                return Failure("crashed", f"The process {end} while {step}.", traceback=worker.crash_trace())
            if now > deadline:
                self._parent.proven &= building
                return Failure("timeout", f"It was still {step} after start_timeout ({seconds:g} s).")

    async def _watch(self, worker: Worker, request: Request) -> None:
        try:
            report = await self._see_through(worker, request)
        except Exception as error:
            self._reports.put_nowait(error)
        else:
            if not report.alive:
                self._starting = asyncio.create_task(self._start())
            self._reports.put_nowait(report)

    def _log_failures(self, keys: list[int], results: Results) -> None:
        """The keys are those of the last results."""
        if self._parent.log_dir and keys and not all(results.oks[-len(keys) :]):
            for key, ok, seconds, payload in zip(
                keys, *(each[-len(keys) :] for each in results), strict=True
            ):
                if not ok:
                    self._parent.log_failure(key, pickle.loads(payload), seconds)

    async def _see_through(self, worker: Worker, request: Request) -> Report:
        log = worker.journal
        log.write(request)
        worker.order(journal.RUN)
        sent_at = self._clock()
        results = Results.empty()
        unfinished = len(request.payloads)
        announced = False
        keys = iter(request.keys)

        def read() -> int:
            count = log.read(results)
            self._log_failures(list(itertools.islice(keys, count)), results)
            return count

        pause = min(_TICK_SECONDS, request.limit_seconds, request.budget_seconds)
        while True:
            await worker.wait(pause)
            # The clock is read before the journal; the worker does it the other way round.
            now, rang, exit_code = self._clock(), worker.rang, worker.exit_code
            unfinished -= read()
            if rang == journal.DONE:
                log.clear()
                return Report(results, alive=exit_code is None)
            kill_at = sent_at + _BEGIN_SECONDS if log.began is None else log.latest + request.limit_seconds
            failure = None
            if rang:
                failure = self._over_memory()
            elif exit_code is not None:
                message = f"The worker {describe_exit(exit_code)} while it ran the item."
                failure = Failure("crashed", message, traceback=worker.crash_trace())
            elif now >= kill_at:
                message = f"The item ran past its limit of {request.limit_seconds:g} s, and was killed."
                failure = Failure("timeout", message)
            elif now - log.latest > _WEIGH_AFTER_SECONDS or now - self._weighed_at > HEARTBEAT_SECONDS:
                failure = self._weigh(worker)
            if failure is not None:
                # A large item travels alone, and may outgrow the cap while it is still being read.
                at_fault = log.began is not None or (failure.kind == "memory" and len(request.payloads) == 1)
                seconds = now - (sent_at if log.began is None else log.latest)
                if failure.kind == "timeout":  # The difference may round to just under the limit.
                    seconds = max(seconds, request.limit_seconds)
                    stack = await worker.last_stack()
                    failure = explained(failure, stood_at(stack), stack=stack)
                await worker.kill()
                # The item may have ended just before the kill. That is too late if its time was up.
                is_late = at_fault and failure.kind == "timeout"
                if (is_late or not read()) and at_fault and unfinished:
                    results.add_failure(failure, seconds)
                    self._log_failures([next(keys)], results)
                return Report(results, alive=False)
            wake_at = kill_at
            if log.began is not None and unfinished and not announced:
                stop_at = log.began + request.budget_seconds
                if now >= stop_at:
                    self._reports.put_nowait(Report(results, running=True))
                    results, unfinished, announced = Results.empty(), 1, True
                else:
                    wake_at = min(kill_at, stop_at)
            pause = min(_TICK_SECONDS, max(wake_at - now, _LEAST_PAUSE_SECONDS))
