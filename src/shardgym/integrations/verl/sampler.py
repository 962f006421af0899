"""verl's replay buffer, which also counts failures by kind and leaves out a group's lone survivor."""

from collections import Counter, defaultdict
from typing import Any

import transfer_queue  # type: ignore[import-not-found]
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import replay_buffer

from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.integrations.masking import FailureStreak, failure_counts
from shardgym.integrations.verl import notes
from shardgym.integrations.verl.modes import callers_config
from shardgym.outcome import Failure


def ReplayBuffer(trainer_mode: str, **kwargs: Any) -> Any:
    """For `trainer.v1.sampler.custom_sampler`, which calls it as a class. Raises `ShardConfigError` elsewhere."""
    if (config := callers_config()) is None:
        raise ShardConfigError(
            "Only verl's trainer builds this. Name it in trainer.v1.sampler.custom_sampler."
        )
    kind = _Sync if trainer_mode == "sync" else _Async
    return kind(trainer_mode=trainer_mode, **kwargs, **_withheld_settings(config))


def _withheld_settings(config: DictConfig) -> dict[str, Any]:
    """verl gives these only to its own buffer. Without them, DAPO's filter and refills would be off."""
    groups = OmegaConf.select(config, "algorithm.filter_groups") or {}
    if groups.get("enable") and not groups.get("metric"):
        raise ShardConfigError("algorithm.filter_groups is enabled and has no metric. Set one, such as acc.")
    return {
        "filter_groups_metric": groups["metric"] if groups.get("enable") else None,
        "max_inflight_gen_batches": groups.get("max_inflight_gen_batches", 1),
        "sync_refill_failed_groups": bool(config.trainer.v1.sampler.get("sync_refill_failed_groups")),
        "train_batch_size": config.data.train_batch_size,
        "gen_batch_size": 1,  # Read only for a refill, and verl then loads prompts one at a time.
    }


class _Sync(replay_buffer.ReplayBuffer):  # type: ignore[misc]
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._validation_failures: list[Any] = []

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
        batch, metrics = super().sample(global_steps, partition_id, batch_size)
        if noted := notes.failures_in(self.partitions[notes.PARTITION]):
            transfer_queue.kv_clear(keys=list(noted), partition_id=notes.PARTITION)
        failures = list(noted.values())
        if partition_id == "val":  # verl discards this call's metrics, so they go with the next step's.
            self._validation_failures += failures
        else:
            counts = {"training": failures, "validation": self._validation_failures}
            self._validation_failures = []
            for stage, theirs in counts.items():
                metrics |= {f"{stage}/{key}": count for key, count in failure_counts(theirs).items()}
            lone = self._lone_survivors(batch)
            metrics["training/lone_survivors"] = float(len(lone))
            if lone:
                transfer_queue.kv_clear(keys=sorted(lone), partition_id=partition_id)
                kept = [pair for pair in zip(batch.keys, batch.tags, strict=True) if pair[0] not in lone]
                keys, tags = [key for key, _ in kept], [tag for _, tag in kept]
                batch = transfer_queue.KVBatchMeta(partition_id=partition_id, keys=keys, tags=tags)
        if not batch.keys:
            raise ShardGymError(
                f"No sample of this {partition_id} batch is left, after these failures: "
                f"{dict(Counter(failure.kind for failure in failures))}. The log has their causes."
            )
        return batch, metrics

    def _lone_survivors(self, batch: Any) -> set[str]:
        """With no peer, GRPO takes the mean for 0, and so the whole reward for the advantage."""
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for key in batch.keys:
            prompt, session, _ = key.rsplit("_", 2)
            groups[prompt][key] = session
        failed = self.failure_keys[batch.partition_id] & groups.keys()
        return {key for prompt in failed if len(set(groups[prompt].values())) == 1 for key in groups[prompt]}


class _Async(_Sync, replay_buffer.ReplayBufferAsync):  # type: ignore[misc]
    """`super().sample` is then the asynchronous buffer's, which replaces each group that has a masked sample."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._streak = FailureStreak((self.sampler_kwargs or {}).get("give_up_after"), "groups")
        self._whole: set[str] = set()

    def _evict_terminal_groups(self, global_steps: int, partition_id: str, eviction_reasons: Any) -> Any:
        """The actors cannot tell that no group is whole, as their other samples pass."""
        whole, (_, _, failed, _) = self.finished_keys[partition_id], eviction_reasons
        if not whole <= self._whole:
            self._streak.note(None)
        self._whole = set(whole)
        if failed:
            noted = notes.failures_in(self.partitions[notes.PARTITION]).values()
            last = next(reversed(noted), Failure("error", "verl's log has the cause."))
            for _ in failed:
                self._streak.note(last)
        return super()._evict_terminal_groups(global_steps, partition_id, eviction_reasons)
