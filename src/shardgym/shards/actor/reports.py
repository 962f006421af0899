"""What a replica's owner is told, and the wait for that to change."""

import asyncio
import contextlib
from collections.abc import Callable

from shardgym.backends.base import Catalog
from shardgym.cluster.protocol import Site
from shardgym.shards.actor.draining import occupancy
from shardgym.shards.actor.holds import Holds
from shardgym.shards.actor.row_deadlines import RowDeadlines
from shardgym.shards.actor.startup_waits import StartupWaits
from shardgym.shards.actor.worker_handle import Worker
from shardgym.shards.gateway.gateway import Gateway
from shardgym.shards.messages import Death, Occupancy, Report
from shardgym.shards.worker.shared_state import CALLS_SERVED


class Reports:
    """`phase` and `catalog` are the backend's own words. Whoever changes what a report says calls `touch`."""

    def __init__(self, site: Site, redact: Callable[[str], str]) -> None:
        self.phase = ("starting the worker", "")
        self.catalog: Catalog | None = None
        self._site = site
        self._redact = redact
        self._version = 0
        self._changed = asyncio.Event()
        self._notes: list[str] = []

    def touch(self) -> None:
        self._version += 1
        self._changed.set()

    def warn(self, line: str) -> None:
        if (line := self._redact(line)) not in self._notes:
            self._notes.append(line)
            self.touch()

    async def await_change(self, seen_version: int, seconds: float) -> None:
        if self._version == seen_version:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()

    def compose(
        self,
        death: Death | None,
        is_backend_ready: bool,
        waits: StartupWaits,
        holds: Holds,
        gateway: Gateway,
        worker: Worker | None,
        rows: RowDeadlines | None,
    ) -> Report:
        """`worker` and `rows` are None if no worker could be launched."""
        phase, detail = waits.describe(*self.phase, is_backend_ready)
        ready = is_backend_ready and not waits
        if ready and (hold := holds.current(gateway.policy)):
            phase, detail = hold.phase, hold.reason
        if ready and not detail:
            detail = gateway.doubts
        return Report(
            version=self._version,
            state="dead" if death else "ready" if ready else "starting",
            phase=phase,
            detail=self._redact(detail),
            node_id=self._site.node_id,
            host=self._site.host,
            pid=self._site.pid,
            worker_pid=worker.pid if worker else None,
            log_dir=worker.log_dir if worker else "",
            catalog=self.catalog,
            serial=rows.serial if rows else False,
            notes=tuple(self._notes),
            served=rows.served + worker.shared[CALLS_SERVED] if worker and rows else 0,
            loads=rows.mailboxes.loads() if rows else {},
            traffic=gateway.traffic(),
            policy_version=gateway.policy.version,
            death=death,
            occupancy=occupancy(rows, worker.shared) if worker and rows else Occupancy(),
            draining=bool(holds.draining),
            model_urls={
                name: tuple(self._redact(url.address) for url in upstream.urls)
                for name, upstream in gateway.upstreams.items()
                if upstream.urls
            },
        )
