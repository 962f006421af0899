"""The actor that the trainer calls. It borrows the shards from the driver, which ends them when the actor ends."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardgym import ShardSet
from shardgym.integrations.masking import FailureStreak
from shardgym.integrations.nemo_rl.samples import Samples
from shardgym.integrations.nemo_rl.streaming import Item, Row, Streams

_SHUTDOWN_SECONDS = 120


class NemoGymShards:
    def __init__(self) -> None:
        self._serving: tuple[ShardSet, Streams] | None = None
        self._why_not = "The shards were not started: dry_run only builds the venvs. Remove it to train."
        self._stopping = asyncio.Event()
        self._stopped = asyncio.Event()

    async def load(self) -> None:
        import torch

        self._tensor = torch.tensor

    async def attach(
        self, gym: ShardSet, samples: Samples, streak: FailureStreak, options: Mapping[str, Any]
    ) -> None:
        self._serving = gym, Streams(gym, samples, streak, options)

    def _parts(self) -> tuple[ShardSet, Streams]:
        if self._serving is None:
            raise RuntimeError(self._why_not)
        return self._serving

    async def run_rollouts(
        self, nemo_gym_examples: Sequence[Row], timer_prefix: str, deduplicate_multimodal_data: bool = False
    ) -> AsyncGenerator[Item, None]:
        """Yield each row's `_rowidx`, its result, and with the last the metrics. `ray.cancel` ends the rows."""
        async with contextlib.aclosing(self._parts()[1].run(nemo_gym_examples, timer_prefix)) as items:
            async for index, result, metrics in items:
                messages = [self._with_tensors(message) for message in result["message_log"]]
                yield index, result | {"message_log": messages, "input_message_log": messages[:1]}, metrics

    def _with_tensors(self, message: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._tensor(v) if isinstance(v, np.ndarray) else v for key, v in message.items()}

    async def health_check(self) -> None:
        """Raises `RuntimeError` if the shards cannot serve, and will not again."""
        await self._parts()[1].check()

    async def status(self) -> list[dict[str, Any]]:
        """`ShardSet.status()`, as plain data."""
        return [asdict(replica) for replica in await asyncio.to_thread(self._parts()[0].status)]

    async def metrics(self) -> dict[str, float]:
        """`ShardSet.metrics()`."""
        return await asyncio.to_thread(self._parts()[0].metrics)

    async def shutdown(self) -> None:
        """Return once every process of the shards has ended. Safe to repeat."""
        if self._serving is not None:
            gym, self._serving, self._why_not = self._serving[0], None, "The shards have been shut down."
            gym.shutdown()
            self._stopping.set()
        if self._stopping.is_set():
            try:
                await asyncio.wait_for(self._stopped.wait(), _SHUTDOWN_SECONDS)
            except TimeoutError:
                raise TimeoutError(f"The driver has not ended the shards in {_SHUTDOWN_SECONDS} s.") from None

    async def until_stopping(self) -> None:
        await self._stopping.wait()

    async def note_stopped(self) -> None:
        self._stopped.set()


def new_actor() -> Any:
    """Beside the driver, so that it is lost only with the job. The single controller has a call for each group."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here)(NemoGymShards).remote()


def end_with(actor: Any, gym: ShardSet) -> None:
    """Shut the shards down once the actor is shut down or dead. Had it owned them, Ray would keep their room."""

    def end(stopping: Future[None]) -> None:
        gym.shutdown()
        # With no Ray connected, a call would start a cluster.
        if stopping.exception() is None and ray.is_initialized():
            actor.note_stopped.remote()

    # Not on Ray's own thread, which the shutdown needs.
    actor.until_stopping.remote().future().add_done_callback(
        lambda stopping: threading.Thread(
            target=end, args=[stopping], name="shardgym-nemo-rl", daemon=True
        ).start()
    )
