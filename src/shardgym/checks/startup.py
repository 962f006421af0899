"""The quick checks at the top of `build_sharded_gym_actors`."""

import logging

from shardgym.checks.job import load_job
from shardgym.checks.registry import registered
from shardgym.checks.running import run_checks
from shardgym.config.plan import ShardPlan

logger = logging.getLogger(__name__)


def check_before_start(plan: ShardPlan) -> None:
    """Log each warning. Raises `ShardConfigError` with all that is FATAL. Leaves Gym to the replicas."""
    report = run_checks(registered(at_start=True), load_job(plan))
    for warning in report.warnings:
        logger.warning("%s", warning)
    report.raise_if_fatal()
