"""Shards and pools for TRL's `GRPOTrainer`."""

from shardgym.integrations.trl.agents import rollouts
from shardgym.integrations.trl.episodes import environment_factory
from shardgym.integrations.trl.processes import shared
from shardgym.integrations.trl.rewards import reward_funcs
from shardgym.integrations.trl.samples import dataset

__all__ = ["dataset", "environment_factory", "reward_funcs", "rollouts", "shared"]
