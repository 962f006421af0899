"""The owner's side of all replicas: one start under one budget, supervision, and one teardown."""

import asyncio
import contextlib
import functools
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from shardgym.backends.base import Catalog
from shardgym.backends.routing import find_clashes
from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.config.budget import extended
from shardgym.config.plan import ShardPlan
from shardgym.errors import ClosedError, SetupFailure, ShardSetupError
from shardgym.placement.packing import total_need
from shardgym.placement.replicas import ReplicaLayout, demands_of
from shardgym.placement.resources import Resources
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control import setup_errors
from shardgym.shards.control.autoscaler import Autoscaler
from shardgym.shards.control.bundles import Bundles
from shardgym.shards.control.orders import Excuse, Notice, Order, Restart, Scale
from shardgym.shards.control.policy import PolicyControl
from shardgym.shards.control.replica import Replica
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus, ReplicaTable
from shardgym.shards.control.roster import Roster
from shardgym.shards.messages import Assignment, Death

logger = logging.getLogger(__name__)

# Replicas that fail for one cause fail at about the same time. This long, we wait to report them together.
_COMPANY_SECONDS = 0.1
_GONE_SECONDS = 2.0


class ShardSupervisor:
    """Used on the cluster's loop only."""

    def __init__(
        self,
        plan: ShardPlan,
        layouts: Sequence[ReplicaLayout],
        assignments: Sequence[Assignment],
        cluster: Cluster,
        make_room: Callable[[Resources], Awaitable[None]],
    ) -> None:
        self.catalogs: dict[str, Catalog] = {}
        self.table = ReplicaTable(
            ReplicaRecord(ReplicaStatus(layout.shard.name, layout.replica)) for layout in layouts
        )
        self._plan = plan
        self._layouts = layouts
        self._cluster = cluster
        self._bundles = Bundles(cluster, layouts, plan.placement_strategy, plan.placement_timeout, make_room)
        self.policy = PolicyControl(cluster, self._steer_all)
        # Rows' task indices begin with these. The offset keeps jobs apart that share a folder of token captures.
        self._actor_numbers = itertools.count(1 + secrets.randbelow(2**20))
        self._assignments = {assignment.shard: assignment for assignment in assignments}
        self._replicas: dict[str, Replica] = {}
        self._rosters = {
            shard: Roster(plan, list(map(self._make, theirs)), self.table, self._bundles, self._make)
            for shard, theirs in itertools.groupby(layouts, lambda layout: layout.shard.name)
        }
        for roster in self._rosters.values():
            roster.peers = self._rosters.values()
        self._autoscaler = Autoscaler(list(self._rosters.values()), self._bundles, self.policy)
        self._orders: set[asyncio.Task[None]] = set()
        self._dead: list[tuple[ReplicaStatus, Death]] = []
        self._started = 0
        self._news = asyncio.Event()
        self._catalogs_changed = False
        self._stopping: asyncio.Task[None] | None = None

    def _make(self, layout: ReplicaLayout) -> Replica:
        log_dir = layout.shard.log_dir(layout.replica)
        assignment = replace(
            self._assignments[layout.shard.name], replica=layout.replica, ports=layout.ports, log_dir=log_dir
        )
        self._replicas[layout.name] = Replica(
            self._plan,
            layout,
            assignment,
            self._cluster,
            self._bundles,
            self.table,
            self.policy,
            self._actor_numbers,
        )
        return self._replicas[layout.name]

    def take(self, notice: Notice) -> None:
        if isinstance(notice, Excuse):
            self._replicas[notice.name].excuse(notice.generation)
        else:
            self._autoscaler.note(notice)

    async def obey(self, order: Order) -> None:
        """Scaling and restarting go on if the caller is cancelled. They raise as `Roster` does, or `ClosedError`."""
        if not isinstance(order, Scale | Restart):
            await self.policy.obey(order)
            return None
        if self._stopping is None:
            roster = self._rosters[order.shard]
            task = asyncio.create_task(
                roster.scale(order.replicas, order.drain_seconds)
                if isinstance(order, Scale)
                else roster.restart(order.replica, order.drain_seconds)
            )
            self._orders.add(task)
            task.add_done_callback(self._orders.discard)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise ClosedError("These shards have been shut down. Build new ones.")

    async def _steer_all(self) -> None:
        async def steer(replica: Replica) -> None:
            with contextlib.suppress(ClusterError):  # It is told with its next report, or started again.
                await replica.steer()

        await asyncio.gather(*map(steer, self._replicas.values()))

    async def place(self) -> None:
        """Raises `ShardSetupError`. The caller calls `stop` after any failure."""
        shards, *pools = demands_of(self._plan, self._layouts)
        try:
            await self._bundles.place_all(shards, pools)
        except (NoRoomError, ClusterError) as error:
            raise setup_errors.not_placed(self._plan, self._layouts, error) from None

    async def start(self) -> None:
        """Start every replica. Raises `ShardSetupError` at the first failure, or when the budget ends."""
        loop = asyncio.get_running_loop()
        began, total = loop.time(), len(self.table.records)
        try:
            async with asyncio.timeout(self._plan.spinup_timeout) as budget:
                for replica in self._replicas.values():
                    self._rosters[replica.layout.shard.name].begin(replica, self._live(replica))
                while self._started < total and not self._dead:
                    await self._news.wait()
                    self._news.clear()
                    budget.reschedule(began + self._plan.spinup_timeout)
                    await self._check_catalogs()
        except TimeoutError:
            waiting = [
                (r.status, loop.time() - r.phase_began)
                for r in self._replicas.values()
                if r.status.state not in ("ready", "stopped")
            ]
            if waiting and not self._dead:
                raise setup_errors.out_of_budget(self._plan, waiting, total) from None
        if self._dead:
            await asyncio.sleep(_COMPANY_SECONDS)
            raise setup_errors.replicas_failed(self._dead, total)
        self._bundles.room.leaves_a_cpu = any(catalog.ray_users for catalog in self.catalogs.values())
        self._autoscaler.start()

    async def _live(self, replica: Replica) -> None:
        try:
            death = await replica.start(functools.partial(self._take_catalog, replica.layout.shard.name))
        except Exception as error:
            death = Death(f"{type(error).__name__}: {error}", "error")
        self._news.set()
        if death is not None:
            self._dead.append((replica.status, death))
            return
        self._started += 1
        if replica.status.state == "stopped":  # A dry run.
            return
        # At once: others may take half an hour more to start, and this one may die meanwhile.
        await replica.supervise()
        if self._started < len(self._layouts) and replica.record.death is not None:
            self._dead.append((replica.status, replica.record.death))
            self._news.set()

    def _take_catalog(self, shard: str, catalog: Catalog) -> None:
        known = self.catalogs.get(shard)
        self.catalogs[shard] = catalog
        if known is None or (known.agents, known.servers) != (catalog.agents, catalog.servers):
            # Only Gym knows the limits that its config files set.
            self._plan = extended(self._plan, catalog.start_limits)
            self._catalogs_changed = True
            self._news.set()

    async def _check_catalogs(self) -> None:
        while self._catalogs_changed:
            self._catalogs_changed = False
            ordered = {s.name: self.catalogs[s.name] for s in self._plan.shards if s.name in self.catalogs}
            if clashes := find_clashes(ordered, self._plan.allowed_duplicate_entries):
                raise setup_errors.routes_clash(clashes, [r.status for r in self._replicas.values()])
            if users := {shard: catalog.ray_users for shard, catalog in ordered.items() if catalog.ray_users}:
                with contextlib.suppress(ClusterError):
                    await self._check_spare_cpu(users)

    async def _check_spare_cpu(self, users: dict[str, tuple[str, ...]]) -> None:
        """Such servers submit tasks outside our group. With every CPU reserved they hang, looking healthy."""
        nodes = await self._cluster.nodes()
        if any(node.free.cpus >= 1 for node in nodes) or await self._cluster.autoscales():
            return
        names = ", ".join(name for servers in users.values() for name in servers)
        message = f"{names}: submits Ray tasks, but no CPU is left for them. Lower actor_cpus, or add CPUs."
        if (
            sum(node.total.cpus for node in nodes) - total_need([each.bundle for each in self._layouts]).cpus
            >= 1
        ):
            logger.warning("%s Its rows wait until one is free.", message)
            return
        failures = [
            SetupFailure(shard, 0, None, "discovering routes", "placement", message) for shard in users
        ]
        raise ShardSetupError(message, failures)

    async def stop(self) -> None:
        """Tear everything down in parallel, in a bounded time. It goes on even if the caller is cancelled."""
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._tear_down())
        await asyncio.shield(self._stopping)

    async def _tear_down(self) -> None:
        self.policy.close()
        self._bundles.close()
        self._autoscaler.close()
        tasks = [*self._orders, *(task for roster in self._rosters.values() for task in roster.tasks())]
        for task in tasks:
            task.cancel()
        try:
            for replica in self._replicas.values():
                replica.mark_stopped()
            await asyncio.gather(*(replica.stop() for replica in self._replicas.values()))
            if tasks:
                await asyncio.wait(tasks, timeout=_GONE_SECONDS)
        finally:
            await self._cluster.close()
        # Ray kills in the background. When this returns, the actors are to be gone.
        await asyncio.gather(
            *(replica.handle.wait_gone(_GONE_SECONDS) for replica in self._replicas.values())
        )
