"""One replica's life, seen from its owner: started, watched, and started again."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardgym.backends.base import Catalog
from shardgym.cluster.head import SilentHeadError
from shardgym.cluster.protocol import (
    ActorLostError,
    Cluster,
    ClusterError,
    DisconnectedError,
    MethodTimeoutError,
    RuntimeEnvError,
)
from shardgym.cluster.silence import BEATS
from shardgym.config.budget import budget_name, extended, how_to_raise
from shardgym.config.plan import ShardPlan
from shardgym.disks import rays_disk_hint
from shardgym.placement.replicas import ReplicaLayout
from shardgym.redaction import redact
from shardgym.runtime.calls import ask, ask_briefly
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.policy import PolicyControl
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.control.restart_policy import Charges, GiveUp, RestartIn, after_death
from shardgym.shards.messages import (
    CLOSE_SECONDS,
    CUT_OFF,
    WAITING_FOR_SERVICES,
    Assignment,
    Death,
    Life,
    Report,
    death_of_actor,
)

logger = logging.getLogger(__name__)

_START_POLL_SECONDS = 60.0
_STOP_SECONDS = CLOSE_SECONDS + 2
# The time that dispatchers get to blame a death on a row, before a replica is given up.
_BLAME_SECONDS = 1.5
# A replica that has lived this long starts again without backoff, even if it served no row.
_SETTLED_SECONDS = 60.0
# A restart waits this long at most for finished rows' results to be fetched.
_MOST_HAND_OVER_SECONDS = 60.0


class Replica:
    def __init__(
        self,
        plan: ShardPlan,
        layout: ReplicaLayout,
        assignment: Assignment,
        cluster: Cluster,
        bundles: Bundles,
        table: ReplicaTable,
        policy: PolicyControl,
        actor_numbers: Iterator[int],
    ) -> None:
        self.layout = layout
        self.phase_began = 0.0
        self._plan = plan
        self._assignment = assignment
        self._cluster = cluster
        self._bundles = bundles
        self._table = table
        self._policy = policy
        self._actor_numbers = actor_numbers
        self._actor_number = 0
        self._loop = cluster.loop_thread.loop
        self._actor: Any = None
        self._report: Report | None = None
        self._notes_seen: set[str] = set()
        self._generation = 0
        self._charges = Charges(layout.shard.restart_window)

    @property
    def record(self) -> ReplicaRecord:
        return self._table.records[self.layout.name]

    @property
    def status(self) -> ReplicaStatus:
        return self.record.status

    def excuse(self, generation: int) -> None:
        """Blame a death on a row, so that it costs no restart."""
        if self.layout.shard.max_restarts:
            self._charges.excuse(generation, self._loop.time())

    def _publish(self, death: Death | None = None, **changes: Any) -> None:
        before, report = self.status, self._report
        status = replace(before, **changes)
        if status.phase != before.phase:
            self.phase_began = self._loop.time()
        if status.state != before.state:
            level = logging.WARNING if status.state in ("restarting", "failed") else logging.INFO
            where = f" on {status.host}" if status.state == "ready" and status.host else ""
            why = f": {status.detail.splitlines()[0]}" if status.detail else ""
            logger.log(level, "%s: %s -> %s%s%s", status.name, before.state, status.state, where, why)
        ready = status.state == "ready" and report is not None
        self._table.update(
            ReplicaRecord(
                status,
                self._generation,
                self._actor if ready else None,
                serial=bool(report and report.serial),
                death=None if ready else death or self.record.death,
                extra=report.catalog.extra if report and report.catalog else {},
                actor_number=self._actor_number,
            )
        )

    def _absorb(self, report: Report) -> None:
        for line in report.notes:
            if line not in self._notes_seen:
                self._notes_seen.add(line)
                logger.warning("%s: %s", self.layout.name, line)
        self._report = report
        self._table.loads[self.layout.name] = report.loads
        if report.state == "ready":
            self._table.models[self.layout.shard.name] = report.model_urls
        if report.traffic:
            self._table.note_traffic(self.record, report.traffic)

    async def steer(self) -> None:
        """Tell an actor that has been started how the policy stands. Raises `ClusterError`."""
        if self._actor is not None and self._report is not None:
            await ask(
                self._cluster, self._actor, self.layout.shard.health_timeout, "steer", self._policy.state
            )

    async def _catch_up(self, report: Report) -> None:
        """Take a report, and make good an order that the actor has missed."""
        self._absorb(report)
        if report.policy_version < self._policy.state.version and report.death is None:
            await self.steer()

    def _adopt(self, actor: Any) -> None:
        self._actor, self._actor_number = actor, next(self._actor_numbers)

    async def start(self, on_catalog: Callable[[Catalog], None]) -> Death | None:
        """The first start, whose deadline is the caller's. Returns why it failed, if it did."""
        began = self._loop.time()
        self._publish(phase="starting the actor", **self._bundles.place_of(self.layout))
        try:
            self._adopt(await self._bundles.spawn(self.layout))
        except ClusterError as error:
            return self._death_from(error)
        return await self._boot(began, on_catalog)

    async def _boot(
        self, began: float | None, on_catalog: Callable[[Catalog], None] | None = None
    ) -> Death | None:
        try:
            life = Life(self._generation, self._actor_number, self._policy.state)
            report: Report = await (
                ask(self._cluster, self._actor, _STOP_SECONDS, "start", self._assignment, life)
                if began is None
                else self._cluster.call(self._actor, "start", self._assignment, life)
            )
            while True:
                await self._catch_up(report)
                if on_catalog is not None and report.catalog is not None:
                    self._plan = extended(self._plan, report.catalog.start_limits)
                    on_catalog(report.catalog)
                facts: dict[str, Any] = {
                    "node_id": report.node_id,
                    "host": report.host,
                    "pid": report.pid,
                    "worker_pid": report.worker_pid,
                    "phase": report.phase,
                    "log_dir": report.log_dir or None,
                }
                if report.state == "ready" and report.catalog is not None and report.catalog.dry_run:
                    facts["phase"] = "dry run done"
                    self._publish(state="stopped", detail=report.catalog.dry_run, **facts)
                    return None
                if report.state == "ready":
                    # A revival says nothing of how long rows may have to wait for the next start.
                    seconds = self.status.start_seconds if began is None else self._loop.time() - began
                    self._publish(state="ready", detail=report.detail, start_seconds=seconds, **facts)
                    return None
                self._publish(detail=report.detail, **facts)
                if report.death is not None:
                    return report.death
                wait = _START_POLL_SECONDS
                report = await ask(self._cluster, self._actor, 2 * wait, "report", report.version, wait)
        except ClusterError as error:
            return self._death_from(error)

    def _death_from(self, error: ClusterError) -> Death:
        if isinstance(error, ActorLostError):
            death = death_of_actor(error, self.status.place)
            if self._generation and death.reachable and self.status.phase == "starting the actor":
                death = replace(death, reason=f"{death.reason} {rays_disk_hint(self.status.host)}")
        elif isinstance(error, RuntimeEnvError):
            death = Death(f"The runtime env could not be set up: {error}", "runtime_env")
        else:
            death = Death(str(error), "timeout" if isinstance(error, MethodTimeoutError) else "error")
        return replace(death, reason=redact(death.reason, self._assignment.secrets))

    async def supervise(self) -> None:
        """Keep the replica alive until it is given up, or this task is cancelled."""
        fruitless = 0
        try:
            while True:
                ready_at = self._loop.time()
                self._charges.note_start()
                death: Death | None = await self._watch()
                served = self._report is not None and self._report.served > 0
                fruitless = 0 if served or self._loop.time() - ready_at > _SETTLED_SECONDS else fruitless
                while death is not None:
                    fruitless += 1
                    verdict = await self._bury(death, fruitless)
                    if isinstance(verdict, GiveUp):
                        self._publish(
                            death, state="failed", detail=f"Given up, as {verdict.why}. {death.reason}"
                        )
                        await self._leave(death)
                        return
                    await asyncio.sleep(verdict.seconds)
                    death = await self._restart(death)
        except Exception as error:
            if not isinstance(error, DisconnectedError):
                logger.exception("%s: supervision failed", self.layout.name)
            death = Death(f"The replica cannot be kept alive: {error}", reachable=False)
            self._publish(death, state="failed", detail=death.reason)
            await self._leave(death)

    async def _leave(self, death: Death) -> None:
        with contextlib.suppress(ClusterError):
            await self._retire(replace(death, warm=False))
            await self._bundles.vacate(self.layout)

    async def _watch(self) -> Death:
        silence = self.layout.shard.health_timeout
        try:
            while self._report is None or self._report.death is None:
                seen = self._report.version if self._report else -1
                question = ("report", seen, silence / BEATS)
                report = await ask(self._cluster, self._actor, silence, *question, on_cut=self._note_cut)
                await self._catch_up(report)
                status = self.status
                if report.death is None and (report.phase, report.detail) != (status.phase, status.detail):
                    if report.phase == WAITING_FOR_SERVICES != status.phase:
                        logger.warning(
                            "%s: %s. Its rows wait until that is well.", status.name, report.detail
                        )
                    self._publish(phase=report.phase, detail=report.detail)
            return self._report.death
        except ClusterError as error:
            return self._death_from(error)

    def _note_cut(self) -> None:
        if self.status.phase != CUT_OFF:
            detail = f"its host {self.status.host} does not answer"
            logger.warning(
                "%s: %s. It gets no new rows, and is replaced if that lasts.", self.layout.name, detail
            )
            self._publish(phase=CUT_OFF, detail=detail)

    async def _bury(self, death: Death, fruitless: int) -> RestartIn | GiveUp:
        limit = self.layout.shard.max_restarts
        self._table.loads.pop(self.layout.name, None)
        self._charges.note_death(self._generation, self._loop.time(), charged=not death.deliberate)
        if death.by_row or death.by_host:
            self.excuse(self._generation)

        def decide() -> RestartIn | GiveUp:
            charged, excused = (
                self._charges.count(self._loop.time()),
                self._charges.is_excused(self._generation),
            )
            return after_death(charged=charged, limit=limit, fruitless=fruitless, excused=excused)

        if not limit and isinstance(verdict := decide(), GiveUp):
            return verdict
        if self.status.state == "restarting":
            logger.warning("%s: the restart failed: %s", self.layout.name, death.reason.partition("\n")[0])
        self._publish(
            death, state="restarting", phase="stopping", detail=death.reason, pid=None, worker_pid=None
        )
        await self._retire(death)
        if isinstance(decide(), GiveUp):
            await asyncio.sleep(_BLAME_SECONDS)
        return decide()

    async def _retire(self, death: Death) -> None:
        if self._actor is not None:
            deadline = self._loop.time() + _MOST_HAND_OVER_SECONDS
            while death.reachable and await self._call_briefly("hand_over", death.warm):
                if death.warm or self._loop.time() > deadline:  # A warm actor keeps its results.
                    break
            if not death.warm:
                await self._cluster.kill(self._actor)
                self._actor = None

    async def _call_briefly(self, method: str, *args: Any) -> Any:
        with contextlib.suppress(ClusterError):
            return await ask_briefly(self._cluster, self._actor, _STOP_SECONDS, method, *args)

    async def _restart(self, last: Death) -> Death | None:
        began = self._loop.time()
        self._generation += 1
        self._report = self._report if last.warm else None
        self._publish(
            phase="reviving" if last.warm else "starting the actor", restarts=self.status.restarts + 1
        )
        try:
            async with asyncio.timeout(self._plan.spinup_timeout + self._plan.placement_timeout) as budget:
                if not last.warm:
                    self._adopt(await self._bundles.respawn(self.layout, node_suspect=not last.reachable))
                    self._publish(**self._bundles.place_of(self.layout))
                budget.reschedule(self._loop.time() + self._plan.spinup_timeout)
                death = await self._boot(None if last.warm else began)
                return death and replace(death, warm=False)  # What could not be revived starts afresh.
        except TimeoutError:
            status = self.status
            ran_out = f"The restart ran out of {budget_name(self._plan)} while {status.phase}."
            return Death(f"{ran_out} {how_to_raise(self._plan)}. {status.detail}", "budget")
        except NoRoomError as error:
            return Death(f"No other node has room for the replica. {error}", "placement", reachable=False)
        except SilentHeadError as error:
            return Death(str(error), "placement", reachable=False)
        except DisconnectedError:
            raise
        except ClusterError as error:
            return self._death_from(error)

    def mark_stopped(self) -> None:
        if self.status.state != "stopped":  # A dry run keeps what it has to say.
            self._publish(state="stopped", phase="stopped", detail="")

    async def stop(self) -> None:
        """Close the backend and end its processes, in a bounded time. The caller kills the actor."""
        if self._actor is not None and self._report is not None:
            await self._call_briefly("stop")

    async def wait_gone(self, seconds: float) -> None:
        """Wait, for a bounded time, until the killed actor has stopped answering."""
        with contextlib.suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(seconds):
                while self._actor is not None:
                    await self._cluster.call(self._actor, "hello")
                    await asyncio.sleep(0.01)
