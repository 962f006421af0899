"""The owner's record of where the policy is and who has paused it, which every replica is held to."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from shardgym.cluster.protocol import ActorUnreachableError, Cluster, ClusterError, Site
from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import PolicyState

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 60.0
# Ray calls an actor unavailable long before it says that its node has died.
_MOST_MISSES = 15


class Pause(NamedTuple):
    """`beacon` is an actor that dies with a borrower who asks. Its heartbeat would stop under a held GIL."""

    name: str
    timeout: float
    beacon: Any = None


class Resume(NamedTuple):
    name: str


class Move(NamedTuple):
    urls: tuple[str, ...]


PolicyOrder = Pause | Resume | Move


class Beacon:
    def __init__(self, site: Site) -> None:
        pass

    async def wait(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class PolicyControl:
    """Used on the loop only. `spread()` tells the replicas of `state`, in a bounded time."""

    def __init__(self, cluster: Cluster, spread: Callable[[], Awaitable[object]]) -> None:
        self.state = PolicyState()
        self._cluster = cluster
        self._spread = spread
        self._pauses: dict[str, asyncio.Task[None]] = {}
        self._overdue: set[str] = set()
        self._tasks = Tasks(lambda failure: None)  # They carry no rows.

    async def obey(self, order: PolicyOrder) -> None:
        """Return once each replica that answers has taken it. An order may come twice."""
        match order:
            case Move(urls):
                self.state = self.state._replace(urls=urls, moves=self.state.moves + 1)
            case Pause() if order.name not in self._pauses:
                self._pauses[order.name] = self._tasks.spawn(self._watch(order))
            case Resume(name) if name in self._pauses:
                self._pauses.pop(name).cancel()
                self._overdue.discard(name)
        await self._publish()

    async def _publish(self) -> None:
        paused = bool(self._pauses)
        overdue = paused and self._overdue.issuperset(self._pauses)
        self.state = self.state._replace(version=self.state.version + 1, paused=paused, overdue=overdue)
        await self._spread()

    async def _watch(self, pause: Pause) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause.timeout):
                await self._outlive(pause)
                return
        self._overdue.add(pause.name)
        self._tasks.spawn(self._publish())
        await self._outlive(pause)

    async def _outlive(self, pause: Pause) -> None:
        """End the pause once its asker is gone."""
        if pause.beacon is None:
            await asyncio.Event().wait()
        misses = 0
        while misses < _MOST_MISSES:
            try:
                await self._cluster.call(pause.beacon, "wait", _WATCH_SECONDS)
                misses = 0
            except ActorUnreachableError:
                misses += 1
                await asyncio.sleep(1)
            except ClusterError:
                break
        logger.warning("A pause of the policy has ended, as its holder has gone.")
        self._tasks.spawn(self.obey(Resume(pause.name)))

    def close(self) -> None:
        self._tasks.cancel()
