"""The quick checks at the top of `build_sharded_gym_actors`."""

import logging

from shardgym.checks.job import load_job, recipe_of
from shardgym.checks.registry import registered
from shardgym.checks.running import run_checks
from shardgym.config.plan import ShardPlan

logger = logging.getLogger(__name__)


def check_before_start(plan: ShardPlan, cfg: object = None) -> None:
    """Log each warning. Raises `ShardConfigError` with all that is FATAL. Leaves Gym to the replicas.

    `cfg` is what the plan was made from. Only users' checks read it.
    """
    checks, job = registered(at_start=True), load_job(plan)
    if not all(check.is_ours for check in checks):
        job.recipe = recipe_of(cfg)
    report = run_checks(checks, job)
    for warning in report.warnings:
        logger.warning("%s", warning)
    report.raise_if_fatal()
