"""All the state of a fake cluster, and the protocol's operations on it. Used on its loop only."""

import asyncio
import itertools
import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import (
    ActorLostError,
    ActorSpec,
    ActorUnreachableError,
    Delay,
    Measurement,
    Notice,
    Purpose,
    Request,
    RuntimeEnvError,
    Site,
)
from shardgym.config.plan import Service
from shardgym.placement.resources import Node
from shardgym.pools.processes import Recipe
from shardgym.runtime.tasks import Tasks
from shardgym.shards.messages import Assignment
from shardgym.testing.fake_actors import FakeActor
from shardgym.testing.fake_link import Link
from shardgym.testing.fake_pool_worker import FakeParent
from shardgym.testing.fake_scheduler import Scheduler
from shardgym.testing.fake_worker import FakeWorker, Script
from shardgym.testing.virtual_time import CURRENT, Process, VirtualLoopThread

# As on Ray with its default settings.
_UNREACHABLE_SECONDS = 2.0
_DECLARED_DEAD_SECONDS = 14.0
_LONGEST_CUT_SECONDS = 60.0
_SPAWN_SECONDS = 0.5
_KILLED = "The actor is dead because it was killed."


class World:
    _all: ClassVar[weakref.WeakValueDictionary[int, "World"]] = weakref.WeakValueDictionary()

    def __init__(self, autoscaling: bool) -> None:
        self.loop_thread = VirtualLoopThread()
        self.autoscaling = autoscaling
        self.scheduler = Scheduler()
        self.actors: dict[int, FakeActor] = {}
        self.scripts: defaultdict[str, Script] = defaultdict(Script)
        self.services: dict[str, Callable[[float], tuple[int, Any]]] = {}
        self.measurements: list[Measurement] = []
        self.notices: dict[str, tuple[str, Process | None]] = {}
        self.links: defaultdict[str, Link] = defaultdict(Link)
        self._dark_nodes: set[str] = set()
        self._pids = itertools.count(1000)
        self._all[id(self)] = self
        weakref.finalize(self, self.loop_thread.post, self.loop_thread.loop.stop).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_world, (id(self),)

    def spawn(self, spec: ActorSpec) -> int:
        pid = next(self._pids)
        self.actors[pid] = FakeActor(spec)
        delay = self.scripts[spec.label.partition("/")[0]].runtime_env_seconds
        self.loop_thread.loop.call_later(_SPAWN_SECONDS + delay, self._begin, pid)
        return pid

    def _begin(self, pid: int) -> None:
        actor = self.actors[pid]
        spec = actor.spec
        if actor.error is not None:
            return
        if spec.reservation is None:
            node_id: str | None = spec.node_id or next(iter(self.scheduler.nodes))
        elif not (node_ids := self.scheduler.locate(spec.reservation)):
            actor.die(ActorLostError("The actor's placement group has been removed."))
            return
        else:
            node_id = node_ids[spec.bundle]
        is_remote = spec.reservation is not None or spec.node_id is not None
        if node_id is None or node_id not in self.scheduler.nodes:
            actor.die(ActorUnreachableError("The actor is dead because its node has died."))
        elif node_id in self._dark_nodes or (is_remote and self.links[node_id].is_cut):
            self.loop_thread.loop.call_later(1, self._begin, pid)
        elif error := self.scripts[spec.label.partition("/")[0]].runtime_env_error:
            actor.die(RuntimeEnvError(error))
        else:
            site = Site(node_id, "127.0.0.1", "fake", pid, self, host=node_id)
            actor.begin(site, self.links[node_id] if is_remote else None)

    def release(self, groups: set[int]) -> None:
        for actor in self.actors.values():
            if actor.spec.reservation in groups:
                actor.kill(ActorLostError("The actor is dead because its placement group was removed."))
        for group in groups:
            self.scheduler.release(group)

    def cut(self, node_id: str, seconds: float) -> None:
        def heal() -> None:
            link.heal()
            for actor in self.actors.values():
                if actor.link is link and actor.error is not None and actor.process.alive and not link.is_cut:
                    actor.halt()

        (link := self.links[node_id]).cut()
        if seconds > _LONGEST_CUT_SECONDS:
            self.loop_thread.loop.call_later(_LONGEST_CUT_SECONDS, self.kill_node, node_id)
        else:
            self.loop_thread.loop.call_later(seconds, heal)

    def kill_node(self, node_id: str) -> None:
        victims = [a for a in self.actors.values() if a.node_id == node_id and a.process.alive]

        def fail_calls() -> None:
            for actor in victims:
                actor.fail_calls(ActorUnreachableError("The actor is temporarily unavailable."))

        def declare_dead() -> None:
            self.scheduler.remove_node(node_id)
            for actor in victims:
                actor.die(ActorUnreachableError("The actor is dead because its node has died."))

        if node_id not in self._dark_nodes:
            self._dark_nodes.add(node_id)
            for actor in victims:
                actor.halt()
            self.loop_thread.loop.call_later(_UNREACHABLE_SECONDS, fail_calls)
            self.loop_thread.loop.call_later(_DECLARED_DEAD_SECONDS, declare_dead)

    def launch(
        self, site: Site, assignment: Assignment, tasks: Tasks, on_messages: Callable[[list[Any]], None]
    ) -> FakeWorker:
        worker = FakeWorker(
            next(self._pids),
            assignment.log_dir or "",
            self.scripts[assignment.shard],
            tasks.guarded(on_messages),
            self.loop_thread,
        )
        self.actors[site.pid].worker = worker
        return worker

    def warm_parent(self, site: Site, recipe: Recipe) -> FakeParent:
        actor = self.actors[site.pid]
        parent = actor.worker = FakeParent(
            recipe, self.scripts[actor.spec.label.partition("/")[0]], self._pids
        )
        return parent

    async def fetch(self, service: Service) -> tuple[int, bytes]:
        if service.url not in self.services:
            raise ConnectionRefusedError("connection refused")
        status, body = self.services[service.url](asyncio.get_running_loop().time())
        return status, body if isinstance(body, bytes) else json.dumps(body).encode()


def _find_world(key: int) -> World:
    return World._all[key]


class FakeSession:
    """The `Cluster` protocol. Reservations and actors are numbers."""

    is_watched = False  # Or a month of virtual time would be a million notices.

    def __init__(self, world: World) -> None:
        self.loop_thread: LoopThread = world.loop_thread
        self._world = world
        self._groups: set[int] = set()
        self._actors: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return FakeSession, (self._world,)

    def session(self) -> "FakeSession":
        return FakeSession(self._world)

    async def nodes(self) -> list[Node]:
        return list(self._world.scheduler.nodes.values())

    async def autoscales(self) -> bool:
        return self._world.autoscaling

    async def reserve(self, requests: Sequence[Request], strategy: str, purpose: Purpose = "shards") -> int:
        self._groups.add(group := self._world.scheduler.reserve(requests, strategy))
        return group

    async def locate(self, reservation: int) -> list[str | None]:
        return self._world.scheduler.locate(reservation) or [None]

    async def release(self, reservation: int) -> None:
        self._groups.discard(reservation)
        self._world.release({reservation})

    async def spawn(self, spec: ActorSpec) -> int:
        self._actors.add(pid := self._world.spawn(spec))
        return pid

    async def call(self, actor: int, method: str, *args: Any) -> Any:
        return await self._world.actors[actor].call(method, args)

    async def delay(self, actor: int, seconds: float) -> Delay | None:
        return self._world.actors[actor].delay()

    async def kill(self, actor: int) -> None:
        self._actors.discard(actor)
        self._world.actors[actor].kill(ActorLostError(_KILLED))

    async def record(self, measurements: Sequence[Measurement]) -> None:
        self._world.measurements.extend(measurements)

    async def post(self, key: str, text: str) -> None:
        self._world.notices[key] = text, CURRENT.get()

    async def notices(self, prefix: str) -> dict[str, Notice]:
        return {
            key: Notice(text, str(id(writer)), writer is None or writer.alive)
            for key, (text, writer) in self._world.notices.items()
            if key.startswith(prefix)
        }

    async def take_down(self, keys: Sequence[str]) -> None:
        prefixes = tuple(key for key in keys if key.endswith("/"))
        for key in [key for key in self._world.notices if key in keys or key.startswith(prefixes)]:
            del self._world.notices[key]

    async def close(self) -> None:
        for actor in list(self._actors):
            await self.kill(actor)
        groups, self._groups = self._groups, set()
        self._world.release(groups)
