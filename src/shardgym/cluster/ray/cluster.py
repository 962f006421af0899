"""The `Cluster` protocol on real Ray."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardgym.cluster import head
from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import (
    ActorSpec,
    Delay,
    DisconnectedError,
    Measurement,
    Notice,
    Purpose,
    Request,
)
from shardgym.cluster.ray import departure, devices, private
from shardgym.cluster.ray import groups as ray_groups
from shardgym.cluster.ray import metrics as ray_metrics
from shardgym.cluster.ray import notices as ray_notices
from shardgym.cluster.ray import state as ray_state
from shardgym.cluster.ray.actor import actor_class
from shardgym.cluster.ray.control import Control
from shardgym.cluster.ray.traffic import Traffic
from shardgym.placement.resources import Node


class RayCluster:
    """The Ray that this process is connected to. It pickles as whichever Ray the receiver is on."""

    is_watched = True

    def __init__(self) -> None:
        private.refuse_client()
        private.bound_farewell(head.tell)
        self.loop_thread = LoopThread.shared()
        self._control = Control.current()
        # Changed on the control thread only, so `close` sees what a cancelled call made.
        self._groups: dict[Any, Purpose] = {}
        self._actors: set[Any] = set()
        self._swept = False
        self._traffic = Traffic(self._control.check_connected)

    def __reduce__(self) -> tuple[Any, ...]:
        return RayCluster, ()

    def session(self) -> "RayCluster":
        return RayCluster()

    async def nodes(self) -> list[Node]:
        if not self._swept:  # A trainer that was killed and started again needs its old room.
            self._swept = True
            await self._control.ask(ray_groups.remove_orphans)
        return await self._control.ask(ray_state.live_nodes)

    async def autoscales(self) -> bool:
        return await self._control.ask(ray_state.autoscales)

    async def reserve(self, requests: Sequence[Request], strategy: str, purpose: Purpose = "shards") -> Any:
        def create() -> Any:
            group = ray.util.placement_group(
                [request.need.to_ray() for request in requests],
                strategy=strategy,
                name=ray_groups.new_name(purpose),
                bundle_label_selector=[dict(request.selector) for request in requests],
            )
            self._groups[group] = purpose
            departure.watch(self)
            return group

        return await self._control.ask(create)

    async def locate(self, reservation: Any) -> list[str | None]:
        # Not `ready()`: that runs a task, which first installs the job's runtime env.
        return await self._control.ask(lambda: ray_state.bundle_nodes(reservation))

    async def release(self, reservation: Any) -> None:
        await self._control.tell(lambda: self._release(reservation))

    def _release(self, group: Any) -> None:
        ray.util.remove_placement_group(group)
        self._groups.pop(group, None)
        self._note_less()

    def _note_less(self) -> None:
        if not self._groups and not self._actors:
            departure.unwatch(self)

    async def spawn(self, spec: ActorSpec) -> Any:
        def create() -> Any:
            if spec.reservation is None:
                # Under a soft affinity, Ray puts an actor that needs no CPU on any node.
                node_id = spec.node_id or ray.get_runtime_context().get_node_id()
                where: Any = NodeAffinitySchedulingStrategy(node_id, soft=False)
            else:
                where = PlacementGroupSchedulingStrategy(spec.reservation, spec.bundle, False)
            options = {"num_cpus": spec.need.cpus, "num_gpus": spec.need.gpus, "scheduling_strategy": where}
            if spec.need.memory:
                options["memory"] = spec.need.memory
            if spec.runtime_env:
                options["runtime_env"] = ray_state.checked_runtime_env(spec.runtime_env)
            if spec.revived:
                options["max_restarts"] = -1
            # A job's runtime env often holds the trainer's own variables. Only a pool has no other to go by.
            own = None if self._groups.get(spec.reservation) == "pool" else spec.runtime_env or {}
            factory = functools.partial(devices.build, spec.factory, own)
            actor = actor_class().options(**options).remote(factory, spec.args)
            self._actors.add(actor)
            departure.watch(self)
            return actor

        return await self._control.ask(create)

    async def call(self, actor: Any, method: str, *args: Any) -> Any:
        self._control.check_connected()
        return await self._traffic.call(actor, method, args)

    async def delay(self, actor: Any, seconds: float) -> Delay | None:
        # With no Ray connected, the question would start a cluster.
        if not self._control.is_connected():
            return None
        return await self._traffic.delay(actor, seconds, is_borrowed=actor not in self._actors)

    async def kill(self, actor: Any) -> None:
        self._traffic.end(actor)
        await self._control.tell(lambda: self._kill(actor))

    def _kill(self, actor: Any) -> None:
        ray.kill(actor)
        self._actors.discard(actor)
        self._note_less()

    async def record(self, measurements: Sequence[Measurement]) -> None:
        await self._control.tell(lambda: ray_metrics.record(measurements))

    async def post(self, key: str, text: str) -> None:
        await self._control.ask(lambda: ray_notices.post(key, text))

    async def notices(self, prefix: str) -> dict[str, Notice]:
        return await self._control.ask(lambda: ray_notices.read(prefix))

    async def take_down(self, keys: Sequence[str]) -> None:
        await self._control.tell(lambda: ray_notices.take_down(keys))

    async def close(self) -> None:
        def undo() -> None:
            for actor in list(self._actors):
                self._kill(actor)
            for group in list(self._groups):
                self._release(group)

        for actor in self._actors.copy():
            self._traffic.end(actor)
        with contextlib.suppress(DisconnectedError):  # Ray ends what a job made when the job leaves.
            await self._control.tell(undo)
