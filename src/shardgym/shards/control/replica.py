"""One replica's life, seen from its owner: started, watched, and started again."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

from shardgym.backends.base import Catalog
from shardgym.cluster.head import SilentHeadError
from shardgym.cluster.protocol import (
    Cluster,
    ClusterError,
    DisconnectedError,
)
from shardgym.cluster.silence import BEATS
from shardgym.config.budget import budget_name, extended, how_to_raise
from shardgym.config.plan import ShardPlan
from shardgym.placement.replicas import ReplicaLayout
from shardgym.runtime.calls import ask
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control.actor_handle import STOP_SECONDS, ActorHandle
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.policy import PolicyControl
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.control.restart_policy import Charges, GiveUp, RestartIn, after_death
from shardgym.shards.messages import (
    CUT_OFF,
    WAITING_FOR_SERVICES,
    Assignment,
    Death,
    Life,
    Occupancy,
    Report,
)

logger = logging.getLogger(__name__)

_START_POLL_SECONDS = 60.0
# The time that dispatchers get to blame a death on a row, before a replica is given up.
_BLAME_SECONDS = 1.5
# A replica that has lived this long starts again without backoff, even if it served no row.
_SETTLED_SECONDS = 60.0
# How often a shard with `max_replicas` is looked at.
SAMPLE_SECONDS = 0.5

# What is to become of a replica once it has drained.
Wish = Literal["", "restart", "remove"]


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
        self.handle = ActorHandle(cluster, assignment, actor_numbers)
        self.phase_began = 0.0
        self.wish: Wish = ""
        self.failed_starts = 0
        self.occupancy = Occupancy()
        absent = ReplicaRecord(ReplicaStatus(layout.shard.name, layout.replica, "stopped"), removed=True)
        self.record = table.records.get(layout.name, absent)
        self.status_at_death = self.record.status
        self._plan = plan
        self._assignment = assignment
        self._cluster = cluster
        self._bundles = bundles
        self._table = table
        self._policy = policy
        self._loop = cluster.loop_thread.loop
        self._report: Report | None = None
        self._notes_seen: set[str] = set()
        self._generation = 0
        self._drained_generation = -1
        self._charges = Charges(layout.shard.restart_window)

    @property
    def served(self) -> int:
        return self._report.served if self._report else 0

    @property
    def status(self) -> ReplicaStatus:
        return self.record.status

    def excuse(self, generation: int) -> None:
        """Blame a death on a row, so that it costs no restart."""
        if self.layout.shard.max_restarts:
            self._charges.excuse(generation, self._loop.time())

    def _publish(self, death: Death | None = None, removed: bool = False, **changes: Any) -> None:
        before, report = self.status, self._report
        status = replace(before, **changes)
        if status.phase != before.phase:
            self.phase_began = self._loop.time()
        if status.state != before.state:
            is_trouble = status.state == "failed" or (status.state == "restarting" and not self.wish)
            level = logging.WARNING if is_trouble else logging.INFO
            where = f" on {status.host}" if status.state == "ready" and status.host else ""
            why = f": {status.detail.splitlines()[0]}" if status.detail else ""
            logger.log(level, "%s: %s -> %s%s%s", status.name, before.state, status.state, where, why)
        ready = status.state == "ready" and report is not None
        self.record = ReplicaRecord(
            status,
            self._generation,
            self.handle.actor if ready else None,
            serial=bool(report and report.serial),
            death=None if ready else death or self.record.death,
            extra=report.catalog.extra if report and report.catalog else {},
            actor_number=self.handle.number,
            drained_generation=self._drained_generation,
            removed=removed,
        )
        self._table.update(self.record)

    def _absorb(self, report: Report) -> None:
        for line in report.notes:
            if line not in self._notes_seen:
                self._notes_seen.add(line)
                logger.warning("%s: %s", self.layout.name, line)
        self._report, self.occupancy = report, report.occupancy
        self._table.loads[self.layout.name] = report.loads
        if report.state == "ready":
            self._table.models[self.layout.shard.name] = report.model_urls
        if report.traffic:
            self._table.note_traffic(self.record, report.traffic)

    async def steer(self) -> None:
        """Tell an actor that has been started how the policy stands. Raises `ClusterError`."""
        if self._report is not None:
            await self.handle.tell("steer", self._policy.state)

    async def _catch_up(self, report: Report) -> None:
        """Take a report, and make good an order that the actor has missed."""
        self._absorb(report)
        if report.policy_version < self._policy.state.version and report.death is None:
            await self.steer()
        if report.state == "ready" and report.draining != bool(self.wish):
            await self.handle.tell("drain", bool(self.wish))

    async def refresh_occupancy(self) -> None:
        """That of its last report may be seconds old."""
        if self.status.state == "ready" and (report := await self.handle.call_briefly("report", -1, 0)):
            self.occupancy = report.occupancy

    async def set_wish(self, wish: Wish) -> None:
        """For one that is ready: have it drain, or with no wish, serve again."""
        self.wish = wish
        with contextlib.suppress(ClusterError):  # It is told with its next report, or has died.
            await self.handle.tell("drain", bool(self.wish))

    async def start(self, on_catalog: Callable[[Catalog], None]) -> Death | None:
        """The first start, whose deadline is the caller's. Returns why it failed, if it did."""
        began = self._loop.time()
        self._publish(phase="starting the actor", **self._bundles.place_of(self.layout))
        try:
            self.handle.adopt(await self._bundles.spawn(self.layout))
        except ClusterError as error:
            return self.handle.death_from(error, self.record)
        return await self._boot(began, on_catalog)

    def enlist(self) -> None:
        """Before `join`."""
        self.wish, self._report, self._charges = "", None, Charges(self.layout.shard.restart_window)
        if self.record.removed:
            self.record = ReplicaRecord(ReplicaStatus(self.layout.shard.name, self.layout.replica, "stopped"))
        self._publish(state="starting", phase="placing", detail="")

    async def join(self, place: Callable[[], Awaitable[None]]) -> Death | None:
        """Start in a running job, as after a death: the policy may be paused, or have moved."""
        try:
            await place()
        except (NoRoomError, ClusterError) as error:
            self.status_at_death = self.status
            return Death(f"No room within placement_timeout. {error}", "placement", reachable=False)
        return await self._restart(Death(""), counts=self.record.death is not None)

    async def _boot(
        self, began: float | None, on_catalog: Callable[[Catalog], None] | None = None
    ) -> Death | None:
        try:
            life = Life(self._generation, self.handle.number, self._policy.state)
            report: Report = await (
                ask(self._cluster, self.handle.actor, STOP_SECONDS, "start", self._assignment, life)
                if began is None
                else self._cluster.call(self.handle.actor, "start", self._assignment, life)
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
                report = await ask(self._cluster, self.handle.actor, 2 * wait, "report", report.version, wait)
        except ClusterError as error:
            return self.handle.death_from(error, self.record)

    async def supervise(self) -> None:
        """Keep the replica alive until it is given up, or this task is cancelled."""
        fruitless = 0
        try:
            while True:
                ready_at = self._loop.time()
                self._charges.note_start()
                death = await self._watch()
                if death.drained:
                    self._drained_generation = self._generation
                if self.wish == "remove":
                    await self.leave(death, remove=True)
                    return
                if self.wish:
                    death = replace(death, warm=False)
                if self.served or self.wish or self._loop.time() - ready_at > _SETTLED_SECONDS:
                    fruitless = 0
                while True:
                    fruitless += 1
                    verdict = await self._bury(death, fruitless)
                    if isinstance(verdict, GiveUp):
                        await self.leave(death, lead=f"Given up, as {verdict.why}. ")
                        return
                    await asyncio.sleep(verdict.seconds)
                    if (again := await self._restart(death)) is None:
                        break
                    death = again
        except Exception as error:
            if not isinstance(error, DisconnectedError):
                logger.exception("%s: supervision failed", self.layout.name)
            death = Death(f"The replica cannot be kept alive: {error}", reachable=False)
            await self.leave(death)

    async def leave(self, death: Death, *, remove: bool = False, lead: str = "") -> None:
        """End its processes and give its bundle back. Unless it is removed, it stays listed, as failed."""
        self._publish(death, remove, state="stopped" if remove else "failed", detail=lead + death.reason)
        with contextlib.suppress(ClusterError):
            await self.handle.retire(replace(death, warm=False))
        with contextlib.suppress(ClusterError):
            await self._bundles.vacate(self.layout)

    async def _watch(self) -> Death:
        silence = self.layout.shard.health_timeout
        wait = min(silence / BEATS, SAMPLE_SECONDS) if self.layout.shard.is_elastic else silence / BEATS
        try:
            while self._report is None or self._report.death is None:
                seen = self._report.version if self._report else -1
                question = ("report", seen, wait)
                report = await ask(
                    self._cluster, self.handle.actor, silence, *question, on_cut=self._note_cut
                )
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
            return self.handle.death_from(error, self.record)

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
        self.wish = ""
        await self.handle.retire(death)
        if isinstance(decide(), GiveUp):
            await asyncio.sleep(_BLAME_SECONDS)
        return decide()

    async def _restart(self, last: Death, counts: bool = True) -> Death | None:
        if (death := await self._start_again(last, counts)) is not None:
            self.failed_starts += 1
            self.status_at_death = self.status
        return death

    async def _start_again(self, last: Death, counts: bool) -> Death | None:
        began = self._loop.time()
        self._generation += 1
        self._report = self._report if last.warm else None
        self._publish(
            phase="reviving" if last.warm else "starting the actor", restarts=self.status.restarts + counts
        )
        try:
            async with asyncio.timeout(self._plan.spinup_timeout + self._plan.placement_timeout) as budget:
                if not last.warm:
                    self.handle.adopt(
                        await self._bundles.respawn(self.layout, node_suspect=not last.reachable)
                    )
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
            return self.handle.death_from(error, self.record)

    def mark_stopped(self) -> None:
        if self.status.state != "stopped":  # A dry run keeps what it has to say.
            self._publish(state="stopped", phase="stopped", detail="")

    async def stop(self) -> None:
        """Close the backend and end its processes, in a bounded time. The caller kills the actor."""
        if self.handle.actor is not None and self._report is not None:
            await self.handle.call_briefly("stop")
