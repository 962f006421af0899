"""The object inside a replica's actor. It runs no user code, so it always answers."""

import asyncio
import contextlib
import functools
from collections.abc import Collection
from dataclasses import replace

from shardgym.backends.wire import Endpoint
from shardgym.cluster.protocol import Site
from shardgym.outcome import Failure
from shardgym.redaction import redact
from shardgym.runtime.tasks import Tasks
from shardgym.shards.actor.call_reviews import CallReviews
from shardgym.shards.actor.draining import Drain
from shardgym.shards.actor.holds import Holds
from shardgym.shards.actor.reports import Reports
from shardgym.shards.actor.row_deadlines import RowDeadlines
from shardgym.shards.actor.service_gate import ServiceGate
from shardgym.shards.actor.service_watch import ServiceWatch
from shardgym.shards.actor.startup_waits import StartupWaits
from shardgym.shards.actor.worker_checks import WorkerChecks
from shardgym.shards.actor.worker_handle import ProcessWorker, Worker
from shardgym.shards.gateway.gateway import Gateway
from shardgym.shards.gateway.loopback import LoopbackHints
from shardgym.shards.messages import (
    CLOSE_SECONDS,
    Assignment,
    Death,
    Hold,
    Life,
    News,
    PolicyState,
    Report,
    Results,
    Rows,
)
from shardgym.shards.worker.failures import redacted
from shardgym.shards.worker.shared_state import CALLS_DUE, EXECUTING
from shardgym.shards.worker_messages import (
    Announced,
    Checked,
    Failed,
    FromWorker,
    Listen,
    Listening,
    Located,
    Models,
    Note,
    OpenPort,
    Overtook,
    PortOpened,
    Progress,
    Ready,
    Refusing,
    Review,
    Revive,
    Start,
)
from shardgym.shipping import out_of_band

_COLLECT_SECONDS = 2.0
# A client that is slow to learn of a death is told for this many generations.
_MOST_GENERATIONS = 4


class ReplicaActor:
    """It serves one generation, and further ones after each warm death."""

    _assignment: Assignment
    _worker: Worker
    _gateway: Gateway
    _deadlines: RowDeadlines
    _checks: WorkerChecks
    _reviews: CallReviews
    _drain: Drain

    def __init__(self, site: Site) -> None:
        self._site = site
        self._reports = Reports(site, self._redact)
        self._backend_ready = False
        self._launched = False
        self._is_restart = False
        self._generations: dict[int, RowDeadlines] = {}
        self._holds = Holds()
        self._gate: ServiceGate | None = None
        self._services: ServiceWatch | None = None
        self._ending: asyncio.Task[None] | None = None
        self._death: Death | None = None
        self._listening: asyncio.Future[Endpoint | str] | None = None
        self._port_open = asyncio.Event()
        self._tasks = Tasks(lambda failure: self._end(Death(failure.message), 0))
        self._lasting = Tasks(lambda failure: self._end(Death(failure.message), 0))  # Across generations.
        self._waits = StartupWaits(self._tasks, self._reports.touch, self._watch_services, self._fail_start)

    async def hello(self) -> str:
        """The node's id, once the actor runs."""
        return self._site.node_id

    async def start(self, assignment: Assignment, life: Life) -> Report:
        """Begin to start up, without waiting. `report` tells how it goes."""
        if self._launched:
            return await self._revive(life)
        site, self._assignment, self._is_restart = self._site, assignment, life.generation > 0
        hints = LoopbackHints(site.host, assignment.driver_host, self._reports.warn)
        gateway = self._gateway = Gateway(self._lasting, assignment.endpoint_timeout, life.policy, hints)
        gateway.on_doubt = self._reports.touch
        try:
            if site.simulation is None:
                gateway.open()
            launch = ProcessWorker if site.simulation is None else site.simulation.launch
            self._worker = launch(site, assignment, self._tasks, self._receive)
        except OSError as error:
            self._death = Death(f"Cannot start the worker: {error}.", "error")
            return self._report()
        self._launched = True
        self._reviews = CallReviews(self._worker, gateway, self._lasting.call_later)
        gateway.on_use = self._reviews.begin
        gateway.add(assignment.models)
        self._begin_generation(life, last_number=0)
        addresses = (site.node_address, site.cluster_address, gateway.url)
        self._worker.send(Start(assignment, self._worker.log_dir, *addresses, life.actor_number))
        if assignment.readiness is not None:
            self._gate = ServiceGate(site, assignment.readiness, gateway)
            self._waits.add("services", functools.partial(self._gate.wait, self._is_restart, hints))
        return self._report()

    async def _revive(self, life: Life) -> Report:
        if self._ending is not None and self._death is not None and self._death.warm:
            await self._ending
            self._drain.turn(False)
            self._ending = self._death = None
            self._backend_ready, self._reports.phase = False, ("reviving", "")
            self._holds.refusal = ""
            self._gateway.steer(life.policy)
            self._begin_generation(life, self._deadlines.last_number)
            self._worker.send(Revive(self._deadlines.last_number))
            self._reports.touch()
        return self._report()

    def _begin_generation(self, life: Life, last_number: int) -> None:
        health_timeout = self._assignment.health_timeout
        self._deadlines = self._gateway.rows = self._generations[life.generation] = RowDeadlines(
            self._worker,
            self._gateway,
            self._tasks,
            health_timeout,
            last_number,
            self._clean,
            lambda why: self._end(Death(why, deliberate=True), 0),
        )
        self._deadlines.services = self._services
        self._generations.pop(life.generation - _MOST_GENERATIONS, None)
        self._drain = Drain(
            self._deadlines,
            self._worker.shared,
            self._tasks,
            health_timeout,
            self._note_drain,
            lambda death: self._end(death, CLOSE_SECONDS),
        )
        self._checks = WorkerChecks(self._worker, health_timeout)
        self._apply_holds()
        self._tasks.spawn(self._watch_worker())

    async def report(self, seen_version: int, wait_seconds: float) -> Report:
        """The state, as soon as it differs from the version seen, or else after the wait."""
        await self._reports.await_change(seen_version, wait_seconds)
        return self._report()

    async def steer(self, policy: PolicyState) -> None:
        if self._launched and policy.version > self._gateway.policy.version:
            self._gateway.steer(policy)
            self._apply_holds()

    async def drain(self, wanted: bool) -> None:
        """Take no new work, and end once all is done; or serve again, unless it is too late for that."""
        if self._ending is None:
            self._drain.turn(wanted)

    async def episode_endpoint(self) -> Endpoint | str:
        """Where the worker serves episodes, or why it cannot."""
        if self._listening is None:
            self._listening = asyncio.get_running_loop().create_future()
            self._worker.send(Listen())
        return await asyncio.shield(self._listening)

    async def open_port(self) -> None:
        """Have the worker's port serve other hosts too."""
        if not self._port_open.is_set():
            self._worker.send(OpenPort())
            await self._port_open.wait()

    async def condemn(self, generation: int, reason: str) -> None:
        """A client has found that this generation does not serve."""
        if self._generations.get(generation) is self._deadlines:
            self._end(Death(reason), CLOSE_SECONDS)

    async def submit(self, generation: int, client: str, rows: Rows, cancelled: Collection[int]) -> None:
        self._generations[generation].submit(client, rows, cancelled)

    async def leave(self, generation: int, client: str) -> None:
        """The client has got the news of the death. A kill before that could overtake the news."""
        self._generations[generation].mailboxes.pop(client, None)

    async def collect(
        self,
        generation: int,
        client: str,
        wait_seconds: float,
        hold: Hold | None,
        unwanted: Collection[int],
        rows: Rows,
    ) -> News:
        await self.submit(generation, client, rows, ())
        if self._holds.draining:  # The reader who is behind may be the one who waits for the drain.
            unwanted = ()
        news = await self._generations[generation].collect(client, wait_seconds, hold, unwanted)
        news.results.payloads[:] = out_of_band(news.results.payloads)
        return news

    async def stop(self) -> None:
        """Close the backend and end every process, in a bounded time."""
        if not self._launched:
            return
        self._end(Death("The shards were shut down.", deliberate=True), CLOSE_SECONDS)
        if self._ending is not None:
            await self._ending
        if self._death is not None and self._death.warm:
            await self._stop_worker(CLOSE_SECONDS)
        await self._worker.close_log()

    async def hand_over(self, warm: bool) -> bool:
        """After a death: wait until each client has learnt its rows' fate, and unless `warm`, for all to end.

        The wait is short. Returns whether large results are still being fetched.
        """
        if not warm:
            await self.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COLLECT_SECONDS):
                while self._launched and not all(box.is_empty for box in self._deadlines.mailboxes.values()):
                    await asyncio.sleep(0.01)
        return self._launched and self._deadlines.mailboxes.are_being_fetched()

    def _report(self) -> Report:
        running = (self._worker, self._deadlines) if self._launched else (None, None)
        return self._reports.compose(
            self._death, self._backend_ready, self._waits, self._holds, self._gateway, *running
        )

    def _redact(self, text: str) -> str:
        return redact(text, (*self._assignment.secrets, self._gateway.secret))

    def _clean(self, failure: Failure) -> Failure:
        return redacted(failure, (*self._assignment.secrets, self._gateway.secret))

    def _apply_holds(self) -> None:
        policy = self._gateway.policy
        self._reviews.note_state(self._holds.outage, policy.paused and not policy.overdue)
        if self._ending is None:
            self._deadlines.set_hold(
                self._holds.current(policy), clocks_run=not policy.paused or policy.overdue
            )
        self._reports.touch()

    def _note_drain(self, detail: str) -> None:
        if detail != self._holds.draining:
            self._holds.draining = detail
            self._apply_holds()

    def _receive(self, messages: list[FromWorker]) -> None:
        for message in messages:
            if not isinstance(message, Results):
                self._take_news(message)
            elif self._ending is None:
                self._deadlines.finish(message)

    def _take_news(self, message: FromWorker) -> None:
        match message:
            case Overtook(number):
                self._deadlines.note_overtaking(number)
                return
            case Located():
                self._deadlines.late.take(message)
                return
            case Checked():
                self._checks.answered = True
                return
            case PortOpened():
                self._port_open.set()
                return
            case Review():
                self._reviews.take(message)
                return
            case Listening(endpoint) if self._listening is not None:
                self._listening.set_result(endpoint)
                if isinstance(endpoint, str):  # A port may be free the next time.
                    self._listening = None
                return
            case Progress(detail=detail) if self._backend_ready:
                self._deadlines.hint = detail
                return
            case Progress(phase, detail):
                self._reports.phase = (phase, detail)
            case Announced(catalog):
                self._reports.catalog = catalog
            case Note(line):
                self._reports.warn(line)
            case Models(models, seconds):
                self._gateway.add(models)
                # A restart does not wait: its rows do, and the policy may be paused or on the move.
                if seconds > 0 and not self._is_restart:
                    wait = functools.partial(self._gateway.await_models, seconds, lambda: self._backend_ready)
                    self._waits.add("model endpoints", wait)
            case Refusing(reason):
                self._holds.refusal = self._redact(reason)
                self._apply_holds()
            case Ready(catalog, serial):
                self._deadlines.serial, self._backend_ready = serial, True
                self._reports.catalog, self._reports.phase = catalog, ("serving", "")
                self._tasks.spawn(self._keep_checking())
                self._watch_services()
            case Failed(kind, reason, warm, by_rows):
                self._end(
                    Death(reason, kind, deliberate=by_rows, warm=warm and not self._waits), CLOSE_SECONDS
                )
            case _:
                return
        self._reports.touch()

    def _fail_start(self, phase: str, death: Death) -> None:
        self._reports.phase = (phase, "")
        self._end(death, CLOSE_SECONDS)

    def _watch_services(self) -> None:
        """Once start-up is through."""
        if self._gate is None or self._services is not None or self._waits or not self._backend_ready:
            return
        watch = self._services = self._deadlines.services = self._gate.watch(self._take_complaints)
        self._reviews.begin(watch)
        self._lasting.spawn(watch.run())

    def _take_complaints(self, complaints: str) -> None:
        complaints = self._redact(complaints)
        if complaints:
            deadlines = self._deadlines
            deadlines.fail(deadlines.numbers(), Holds.overlap(complaints))
        if complaints != self._holds.outage:
            self._holds.outage = complaints
            self._apply_holds()

    async def _watch_worker(self) -> None:
        obituary, own_doing = await self._worker.ended()
        busy = self._worker.shared[EXECUTING] or self._worker.shared[CALLS_DUE]
        self._end(Death(obituary, by_row=own_doing and bool(busy)), 0)

    async def _keep_checking(self) -> None:
        self._end(await self._checks.until_failure(), 0)

    def _end(self, death: Death, grace_seconds: float) -> None:
        """Only the first cause counts."""
        if self._ending is None:
            self._death = replace(death, reason=self._redact(death.reason))
            self._deadlines.ending = True
            grace_seconds = grace_seconds if self._backend_ready else 0  # There is nothing to close yet.
            self._ending = asyncio.create_task(self._wind_down(self._death, grace_seconds))
            self._reports.touch()

    async def _wind_down(self, death: Death, grace_seconds: float) -> None:
        self._tasks.cancel()
        try:
            try:
                self._deadlines.late.answer_all()  # Their timeouts must not wait for the worker to stop.
                if grace_seconds and not death.warm:
                    self._deadlines.abort_all()
            finally:
                if not death.warm:
                    await self._stop_worker(grace_seconds)
        finally:
            self._deadlines.close(death)

    async def _stop_worker(self, grace_seconds: float) -> None:
        self._lasting.cancel()
        await self._worker.stop(grace_seconds)
        await self._gateway.close()
