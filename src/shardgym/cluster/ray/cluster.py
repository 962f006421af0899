"""The `Cluster` protocol on real Ray."""

import asyncio
import concurrent.futures
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import ActorSpec, Delay, DisconnectedError, Measurement, Purpose, Request
from shardgym.cluster.ray import groups as ray_groups
from shardgym.cluster.ray import metrics as ray_metrics
from shardgym.cluster.ray import private
from shardgym.cluster.ray import state as ray_state
from shardgym.cluster.ray.errors import translate
from shardgym.cluster.ray.traffic import Traffic, actor_class
from shardgym.cluster.silence import answer_within
from shardgym.placement.resources import Node

T = TypeVar("T")

_CONTROL_TIMEOUT_SECONDS = 60.0


class _ControlThread:
    """Runs Ray's blocking calls off the loop, in order. A daemon, so that a dead cluster cannot hold up exit."""

    _lock = threading.Lock()
    _shared: ClassVar[dict[object, "_ControlThread"]] = {}

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self.jobs = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="shardgym-ray", daemon=True).start()

    @classmethod
    def shared(cls) -> "_ControlThread":
        with cls._lock:
            if os.getpid() not in cls._shared:
                cls._shared[os.getpid()] = cls()
            return cls._shared[os.getpid()]

    def _serve(self) -> None:
        while True:
            function, future = self.jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(translate(error))
            del function, future


class RayCluster:
    """The Ray that this process is connected to. It pickles as whichever Ray the receiver is on."""

    def __init__(self) -> None:
        self.loop_thread = LoopThread.shared()
        self._control = _ControlThread.shared()
        self._connection = private.connection()
        # Changed on the control thread only, so `close` sees what a cancelled call made.
        self._groups: set[Any] = set()
        self._actors: set[Any] = set()
        self._swept = False
        self._traffic = Traffic()

    def __reduce__(self) -> tuple[Any, ...]:
        return RayCluster, ()

    def session(self) -> "RayCluster":
        return RayCluster()

    def _check_connected(self) -> None:
        # With no Ray connected, most of Ray's calls would start a cluster of their own.
        if self._connection is None or private.connection() != self._connection:
            raise DisconnectedError("this process is no longer connected to the Ray cluster of these shards")

    async def _blocking(self, function: Callable[[], T]) -> T:
        def checked() -> T:
            self._check_connected()
            return function()

        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._control.jobs.put((checked, future))
        return await answer_within(
            _CONTROL_TIMEOUT_SECONDS,
            asyncio.wrap_future(future),
            lambda: DisconnectedError(f"Ray's head has not answered for {_CONTROL_TIMEOUT_SECONDS:g} s"),
        )

    async def nodes(self) -> list[Node]:
        if not self._swept:  # A trainer that was killed and started again needs its old room.
            self._swept = True
            await self._blocking(ray_groups.remove_orphans)
        return await self._blocking(ray_state.live_nodes)

    async def autoscales(self) -> bool:
        return await self._blocking(ray_state.autoscales)

    async def reserve(self, requests: Sequence[Request], strategy: str, purpose: Purpose = "shards") -> Any:
        def create() -> Any:
            group = ray.util.placement_group(
                [request.need.to_ray() for request in requests],
                strategy=strategy,
                name=ray_groups.new_name(purpose),
                bundle_label_selector=[dict(request.selector) for request in requests],
            )
            self._groups.add(group)
            return group

        return await self._blocking(create)

    async def locate(self, reservation: Any) -> list[str | None]:
        # Not `ready()`: that runs a task, which first installs the job's runtime env.
        return await self._blocking(lambda: ray_state.bundle_nodes(reservation))

    async def release(self, reservation: Any) -> None:
        await self._blocking(lambda: self._release(reservation))

    def _release(self, group: Any) -> None:
        ray.util.remove_placement_group(group)
        self._groups.discard(group)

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
            actor = actor_class().options(**options).remote(spec.factory, spec.args)
            self._actors.add(actor)
            return actor

        return await self._blocking(create)

    async def call(self, actor: Any, method: str, *args: Any) -> Any:
        self._check_connected()
        return await self._traffic.call(actor, method, args)

    async def delay(self, actor: Any, seconds: float) -> Delay | None:
        # With no Ray connected, the question would start a cluster.
        return await self._traffic.delay(actor, seconds) if private.connection() == self._connection else None

    async def kill(self, actor: Any) -> None:
        self._traffic.end(actor)
        await self._blocking(lambda: self._kill(actor))

    def _kill(self, actor: Any) -> None:
        ray.kill(actor)
        self._actors.discard(actor)

    async def record(self, measurements: Sequence[Measurement]) -> None:
        await self._blocking(lambda: ray_metrics.record(measurements))

    async def close(self) -> None:
        def undo() -> None:
            for actor in list(self._actors):
                self._kill(actor)
            for group in list(self._groups):
                self._release(group)

        for actor in self._actors.copy():
            self._traffic.end(actor)
        with contextlib.suppress(DisconnectedError):  # Ray ends what a job made when the job leaves.
            await self._blocking(undo)
