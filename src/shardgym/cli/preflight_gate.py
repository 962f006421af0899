"""`PREFLIGHT_ONLY` and `DRY_RUN`, for the commands that launch something."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from shardgym.errors import ShardConfigError

if TYPE_CHECKING:
    from shardgym.checks.job import DataLike, DefaultsLike
    from shardgym.checks.nodes import NodesLike
    from shardgym.config.parsing import ConfigLike


def preflight_gate(
    cfg: "ConfigLike",
    *,
    overrides: Sequence[str] = (),
    defaults: "DefaultsLike" = (),
    data: "DataLike | None" = None,
    route: str | None = None,
    nodes: "NodesLike | None" = None,
    ray_ports: Mapping[str, range] | range | None = None,
    skip: Collection[str] = (),
    describe: Callable[[], str] | str | None = None,
) -> int | None:
    """If either variable is on, print the checks and return the exit code. Else None: go on and launch.

    `DRY_RUN` also prints the plan, and then what `describe` gives.
    """
    dry_run = is_on("DRY_RUN")
    if not (is_on("PREFLIGHT_ONLY") or dry_run):
        return None
    from shardgym.checks.job import load_job
    from shardgym.checks.running import check_job
    from shardgym.cli.check import exit_code, print_report, print_text
    from shardgym.cli.plan import describe_plan
    from shardgym.redaction import redact

    job = load_job(cfg, overrides, defaults)
    job.data, job.route, job.nodes, job.ray_ports = data, route, nodes, ray_ports
    report = check_job(job, skip)
    print_report(report)
    if dry_run and job.plan and not (job.plan_problems or job.source_problems):
        print_text("\nDRY_RUN: nothing is launched. This would be:\n")
        try:
            print_text(describe_plan(job.plan, job.secrets))
        except ShardConfigError:  # Too few ports, which the report has said.
            return exit_code(job, report)
        if describe is not None:
            print_text(redact(describe() if callable(describe) else describe, job.secrets))
    return exit_code(job, report)


def is_on(variable: str) -> bool:
    """Raises `ShardConfigError` for a value that is neither on nor off, so that a slip launches nothing."""
    from shardgym.checks.trainer.run_env import as_switch

    value = os.environ.get(variable, "")
    if (switch := as_switch(value)) is None:
        raise ShardConfigError(f"{variable}={value!r} is neither on nor off. Set it to 1, or unset it.")
    return switch
