"""Gym's `dry_run`, under which a job builds its servers' venvs and serves nothing."""

from dataclasses import replace
from typing import Any

from shardgym.config.backend_specs import DEFAULT_BACKEND
from shardgym.config.plan import ShardPlan

_SMALL: dict[str, Any] = {"replicas": 1, "actor_cpus": 0.01, "actor_gpus": 0, "actor_memory": 0}


def _is_on(value: Any) -> bool:
    """As Gym reads it. What Gym has yet to interpolate, a replica reports."""
    return bool(value) and "${" not in str(value)


def for_dry_run(plan: ShardPlan) -> ShardPlan | None:
    """What a dry run starts; None if the plan is none.

    Venvs are built where an image is: on one small machine, with no GPU and no service.
    """
    shards = tuple(
        replace(shard, **_SMALL, nodes="any", readiness=None)
        for shard in plan.shards
        if shard.backend == DEFAULT_BACKEND and _is_on(shard.config.get("dry_run"))
    )
    return replace(plan, shards=shards, placement_strategy="PACK", cpu_pools={}) if shards else None
