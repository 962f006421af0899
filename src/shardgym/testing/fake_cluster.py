"""What a test arranges on a fake cluster, and what it can see there."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardgym.cluster.embedded.local import node_options
from shardgym.cluster.loop_thread import LoopThread
from shardgym.cluster.protocol import ActorLostError
from shardgym.errors import ShardConfigError
from shardgym.placement.resources import Resources
from shardgym.testing.fake_actors import FakeActor
from shardgym.testing.fake_world import FakeSession, World

_DEFAULT_NODES = [{"CPU": 64}] * 8
_DEFAULT_MEMORY_BYTES = 256 * 2**30


class FakeCluster(FakeSession):
    """Pass it as `cluster` to `build_sharded_gym_actors` or `WorkerPool`. `nodes` is as for `local_cluster`.

    The real start-up, supervision and dispatch run on it, and so do Python environments, in this process.
    `asyncio.sleep` takes virtual time, which passes only while the test waits for something.
    Where a method takes a `shard`, the name of a pool's function or class stands for that pool.
    """

    def __init__(
        self, nodes: Sequence[Mapping[str, Any]] | None = None, *, autoscaling: bool = False
    ) -> None:
        super().__init__(World(autoscaling))
        self.loop_thread.call(
            lambda: [self.add_node(node) for node in (_DEFAULT_NODES if nodes is None else nodes)]
        )

    @property
    def portal(self) -> LoopThread:
        """The released name of `loop_thread`."""
        return self.loop_thread

    @property
    def now(self) -> float:
        """Virtual seconds since the cluster was made."""
        return self.loop_thread.loop.time()

    @property
    def node_ids(self) -> list[str]:
        return list(self._world.scheduler.nodes)

    def advance(self, seconds: float) -> None:
        """Let virtual time pass."""
        self.loop_thread.run(asyncio.sleep(seconds))

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Do something later in virtual time, such as a fault in the middle of a batch."""
        self.loop_thread.call(lambda: self.loop_thread.loop.call_later(seconds, action))

    def is_empty(self) -> bool:
        """Whether no actor and no placement group is left."""
        world = self._world
        return self.loop_thread.call(
            lambda: not world.scheduler.groups and not any(a.process.alive for a in world.actors.values())
        )

    def add_node(self, node: Mapping[str, Any]) -> str:
        (options,) = node_options([node])
        total = Resources(
            options["num_cpus"], options["num_gpus"], options["memory"] or _DEFAULT_MEMORY_BYTES
        )
        return self.loop_thread.call(lambda: self._world.scheduler.add_node(total, options["labels"]))

    def occupy(self, node_id: str, *, cpus: float, seconds: float = math.inf) -> None:
        """Have another job hold some of a node's CPUs."""
        scheduler = self._world.scheduler
        self.loop_thread.call(lambda: scheduler.take(node_id, Resources(cpus)))
        if seconds < math.inf:
            self.after(seconds, lambda: scheduler.give_back(node_id, Resources(cpus)))

    def host(
        self,
        shard: str,
        *,
        run: Callable[[Any], Any] | None = None,
        agents: Sequence[str] | None = None,
        servers: Mapping[str, str] | None = None,
    ) -> None:
        """Stand in for a shard's servers. `run(row)`, sync or async, gives each result.

        `agents` defaults to `<name>_simple_agent` for each resources server's config path. `servers` maps
        other entries to their type.
        """
        script = self._world.scripts[shard]
        script.run, script.agents, script.servers = run, agents, servers or {}

    def serve(self, url: str, answer: Callable[[float], tuple[int, Any]]) -> None:
        """Answer the readiness gate at a URL: `answer(now)` gives the status and the JSON. Others refuse."""
        self._world.services[url] = answer

    def delay_start(self, shard: str, seconds: float) -> None:
        self._world.scripts[shard].start_seconds = seconds

    def fail_start(self, shard: str, error: BaseException, *, times: float = math.inf) -> None:
        """Raise inside the shard's next starts, after any delay."""
        script = self._world.scripts[shard]
        script.start_error, script.start_errors_left = error, times

    def delay_runtime_env(self, shard: str, seconds: float) -> None:
        self._world.scripts[shard].runtime_env_seconds = seconds

    def fail_runtime_env(self, shard: str, message: str) -> None:
        self._world.scripts[shard].runtime_env_error = message

    def kill_actor(self, shard: str, replica: int = 0) -> None:
        """SIGKILL a replica's actor. Like the other faults, it does nothing between two of its lives."""
        self._strike(shard, replica, lambda actor: actor.die(ActorLostError("Its worker process has died.")))

    def kill_worker(self, shard: str, replica: int = 0) -> None:
        """SIGKILL the process that runs a replica's environment."""
        self._strike(shard, replica, lambda actor: actor.worker.kill() if actor.worker else None)

    def freeze_actor(self, shard: str, replica: int = 0) -> None:
        """Have a replica's actor answer nothing, as after SIGSTOP."""
        self._strike(shard, replica, lambda actor: setattr(actor, "frozen", True))

    def kill_node(self, node_id: str) -> None:
        """As on Ray, open calls fail after 2 s, and the node is listed as alive for 14 s."""
        self._check_node(node_id)
        self.loop_thread.call(lambda: self._world.kill_node(node_id))

    def cut(self, node_id: str, seconds: float) -> None:
        """Hold all calls to and from the node, in silence. As on Ray, one that is cut for over 60 s dies."""
        self._check_node(node_id)
        self.loop_thread.call(lambda: self._world.cut(node_id, seconds))

    def slow(self, node_id: str, bytes_per_second: float) -> None:
        """Have each call to the node, and each answer, take its time. `math.inf` undoes that."""
        self._check_node(node_id)
        self.loop_thread.call(
            lambda: setattr(self._world.links[node_id], "bytes_per_second", bytes_per_second)
        )

    def _check_node(self, node_id: str) -> None:
        if node_id not in self.node_ids:
            raise ShardConfigError(f"There is no node {node_id!r}. Pick one of node_ids.")

    def _strike(self, shard: str, replica: int, fault: Callable[[FakeActor], object]) -> None:
        def strike() -> None:
            lives = [
                actor for actor in self._world.actors.values() if actor.spec.label == f"{shard}/{replica}"
            ]
            if not lives:
                raise ShardConfigError(f"There has been no replica {shard}/{replica} on this cluster.")
            for actor in lives:
                if actor.node_id is not None and actor.process.alive:
                    fault(actor)

        self.loop_thread.call(strike)
