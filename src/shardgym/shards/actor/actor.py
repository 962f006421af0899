"""The object inside a replica's actor. It runs no user code, so it always answers."""

import asyncio
import contextlib
import pickle
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from shardgym.backends.base import Catalog, StartError
from shardgym.cluster.protocol import Site
from shardgym.cluster.silence import BEATS
from shardgym.outcome import Failure
from shardgym.redaction import redact
from shardgym.runtime.tasks import Tasks
from shardgym.shards.actor.readiness import fetch_over_http, pass_gate
from shardgym.shards.actor.row_deadlines import RowDeadlines
from shardgym.shards.actor.worker_handle import ProcessWorker, Worker
from shardgym.shards.messages import (
    CLOSE_SECONDS,
    PATIENCE,
    Announced,
    Assignment,
    Check,
    Checked,
    Death,
    Failed,
    FromWorker,
    Note,
    Progress,
    Ready,
    Report,
    Results,
    Rows,
    Start,
)
from shardgym.shards.worker.shared_state import EXECUTING, HELD_UNTIL

# Above this, Ray passes a result through shared memory, and the driver's loop never copies it.
_LARGE_RESULT_BYTES = 100_000
_COLLECT_SECONDS = 2.0


class ReplicaActor:
    _assignment: Assignment
    _worker: Worker
    _deadlines: RowDeadlines

    def __init__(self, site: Site) -> None:
        self._site = site
        self._version = 0
        self._changed = asyncio.Event()
        self._phase = ("starting the worker", "")
        self._gate_complaints = ""
        self._catalog: Catalog | None = None
        self._notes: list[str] = []
        self._backend_ready = False
        self._launched = False
        self._checked = True
        self._ending: asyncio.Task[None] | None = None
        self._death: Death | None = None
        self._tasks = Tasks(lambda failure: self._end(Death(failure.message), 0))

    async def hello(self) -> str:
        """The node's id, once the actor runs."""
        return self._site.node_id

    async def start(self, assignment: Assignment) -> Report:
        """Begin to start up, without waiting. `report` tells how it goes."""
        self._assignment = assignment
        simulation = self._site.simulation
        try:
            launch = ProcessWorker if simulation is None else simulation.launch
            self._worker = launch(self._site, assignment, self._tasks, self._receive)
        except OSError as error:
            self._death = Death(f"Cannot start the worker: {error}. Check nemo_gym_log_dir.", "error")
            return self._report()
        self._launched = True
        self._deadlines = RowDeadlines(
            self._worker,
            self._tasks,
            assignment.health_timeout,
            self._clean,
            lambda why: self._end(Death(why, deliberate=True), 0),
        )
        site = self._site
        self._worker.send(Start(assignment, self._worker.log_dir, site.node_address, site.cluster_address))
        self._tasks.spawn(self._watch_worker())
        if assignment.readiness is not None:
            self._gate_complaints = "not asked yet"
            self._tasks.spawn(self._pass_gate())
        return self._report()

    async def report(self, seen_version: int, wait_seconds: float) -> Report:
        """The state, as soon as it differs from the version seen, or else after the wait."""
        if self._version == seen_version:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await self._changed.wait()
        return self._report()

    async def submit(self, client: str, rows: Rows, cancelled: Collection[int]) -> None:
        if self._ending is None:
            self._deadlines.submit(client, rows, cancelled)
        else:
            self._deadlines.turn_away(client, rows)

    async def leave(self, client: str) -> None:
        """The client has got the news of the death. A kill before that could overtake the news."""
        self._deadlines.forget(client)

    async def collect(self, client: str, wait_seconds: float, rows: Rows) -> tuple[Results, Death | None]:
        await self.submit(client, rows, ())
        results, death = await self._deadlines.collect(client, wait_seconds)
        payloads: list[Any] = results.payloads
        for position, payload in enumerate(payloads):
            if payload is not None and len(payload) > _LARGE_RESULT_BYTES:
                payloads[position] = pickle.PickleBuffer(payload)
        return results, death

    async def stop(self) -> None:
        """Close the backend and end every process, in a bounded time."""
        if not self._launched:
            return
        self._end(Death("The shards were shut down.", deliberate=True), CLOSE_SECONDS)
        if self._ending is not None:
            await self._ending

    async def hand_over(self) -> None:
        """After a death: wait until the processes are gone, and each client has learnt its rows' fate."""
        await self.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COLLECT_SECONDS):
                while self._launched and not self._deadlines.is_collected():
                    await asyncio.sleep(0.01)

    def _report(self) -> Report:
        phase, detail = self._phase
        if self._gate_complaints and self._backend_ready:
            phase, detail = "waiting for services", self._gate_complaints
        elif self._gate_complaints:
            detail = f"{detail}{'; ' * bool(detail)}also waiting for services: {self._gate_complaints}"
        ready = self._backend_ready and not self._gate_complaints
        return Report(
            version=self._version,
            state="dead" if self._death else "ready" if ready else "starting",
            phase=phase,
            detail=self._redact(detail),
            node_id=self._site.node_id,
            pid=self._site.pid,
            worker_pid=self._worker.pid if self._launched else None,
            log_dir=self._worker.log_dir if self._launched else "",
            catalog=self._catalog,
            serial=self._launched and self._deadlines.serial,
            notes=tuple(self._notes),
            served=self._deadlines.served if self._launched else 0,
            loads=self._deadlines.loads if self._launched else {},
            death=self._death,
        )

    def _touch(self) -> None:
        self._version += 1
        self._changed.set()

    def _redact(self, text: str) -> str:
        return redact(text, self._assignment.secrets)

    def _clean(self, failure: Failure) -> Failure:
        trace = failure.traceback and self._redact(failure.traceback)
        return replace(failure, message=self._redact(failure.message), traceback=trace)

    def _receive(self, messages: list[FromWorker]) -> None:
        for message in messages:
            if not isinstance(message, Results):
                self._take_news(message)
            # Once the rows are being dropped, the errors that this causes are not their outcomes.
            elif self._ending is None:
                self._deadlines.finish(message)

    def _take_news(self, message: FromWorker) -> None:
        match message:
            case Checked():
                self._checked = True
                return
            case Progress(detail=detail) if self._backend_ready:
                self._deadlines.hint = detail
                return
            case Progress(phase, detail):
                self._phase = (phase, detail)
            case Announced(catalog):
                self._catalog = catalog
            case Note(line):
                self._notes.append(self._redact(line))
            case Ready(catalog, serial):
                self._catalog, self._deadlines.serial, self._backend_ready = catalog, serial, True
                self._phase = ("serving", "")
                self._tasks.spawn(self._keep_checking())
            case Failed(kind, reason):
                self._end(Death(reason, kind), CLOSE_SECONDS)
            case _:
                return
        self._touch()

    async def _pass_gate(self) -> None:
        def on_waiting(complaints: str) -> None:
            if complaints != self._gate_complaints:
                self._gate_complaints = complaints
                self._touch()

        simulation = self._site.simulation
        readiness: Any = self._assignment.readiness
        try:
            await pass_gate(
                readiness, fetch_over_http if simulation is None else simulation.fetch, on_waiting
            )
        except Exception as error:
            self._phase = ("waiting for services", "")
            text = str(error) if isinstance(error, StartError | TimeoutError) else repr(error)
            self._end(Death(text, "timeout" if isinstance(error, TimeoutError) else "error"), CLOSE_SECONDS)

    async def _watch_worker(self) -> None:
        obituary, own_doing = await self._worker.ended()
        self._end(Death(obituary, by_row=own_doing and self._worker.shared[EXECUTING] != 0), 0)

    async def _keep_checking(self) -> None:
        limit = self._assignment.health_timeout
        idle_beats = 0
        while idle_beats < BEATS * PATIENCE:
            await asyncio.sleep(limit / BEATS)
            held = self._worker.shared[HELD_UNTIL]
            if 0 < held < asyncio.get_running_loop().time() * 1000:
                reason = "The worker process was killed: a call to its environments ran past its timeout."
                self._end(Death(reason, deliberate=True), 0)
                return
            if self._checked:
                self._checked, idle_beats = False, 0
                self._worker.send(Check())
            elif (
                not held and not self._worker.shared[EXECUTING]
            ):  # Busy is not dead, and has its own deadline.
                idle_beats += 1
        reason = f"The worker process has not answered check() for {limit * PATIENCE:g} s, and runs no row."
        self._end(Death(reason), 0)

    def _end(self, death: Death, grace_seconds: float) -> None:
        """Only the first cause counts."""
        if self._ending is None:
            self._death = replace(death, reason=self._redact(death.reason))
            grace_seconds = grace_seconds if self._backend_ready else 0  # There is nothing to close yet.
            self._ending = asyncio.create_task(self._wind_down(self._death, grace_seconds))
            self._touch()

    async def _wind_down(self, death: Death, grace_seconds: float) -> None:
        self._tasks.cancel()
        try:
            try:
                if grace_seconds:
                    self._deadlines.abort_all()
            finally:
                await self._worker.stop(grace_seconds)
        finally:
            self._deadlines.close(death)
