"""Running the checks."""

import functools
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from shardgym.checks.job import DataLike, DefaultsLike, Job, load_job
from shardgym.checks.nodes import NodesLike
from shardgym.checks.registry import Check, registered
from shardgym.checks.report import CannotCheckError, CheckResult, Finding, Report, fatal, skipped
from shardgym.config.fields import did_you_mean
from shardgym.config.parsing import ConfigLike
from shardgym.errors import ShardConfigError
from shardgym.redaction import redact

_ENTRY_POINTS = "shardgym.checks"


def preflight(
    cfg: ConfigLike,
    *,
    overrides: Sequence[str] = (),
    defaults: DefaultsLike = (),
    data: DataLike | None = None,
    route: str | None = None,
    nodes: NodesLike | None = None,
    ray_ports: Mapping[str, range] | range | None = None,
    skip: Collection[str] = (),
) -> Report:
    """Check a config or a run.env, with no cluster, no network and no side effect.

    `data` is a JSON Lines or Parquet file, or rows, and `route` is for rows that name none. `nodes` is a YAML
    file or a list of node groups. `ray_ports` is the range that the cluster's Ray listens on, or several
    by name. `defaults` are the templates beneath a run.env, or their folder. `skip` names checks to leave out.
    What is wrong is in the report. `ShardConfigError` is raised only for a wrong argument.
    """
    job = load_job(cfg, overrides, defaults)
    job.data, job.route, job.nodes, job.ray_ports = data, route, nodes, ray_ports
    return check_job(job, skip)


def check_job(job: Job, skip: Collection[str] = ()) -> Report:
    broken = _load_plugins()
    checks = registered()
    names = [check.name for check in checks]
    skip = [skip] if isinstance(skip, str) else skip
    for name in skip:
        if name not in names:
            hint = did_you_mean(name, names) or f" The checks: {', '.join(names)}."
            raise ShardConfigError(f"There is no check {name!r} to skip.{hint}")
    if not job.readable:
        rest = CheckResult("all others", (skipped("the file cannot be read."),))
        return Report((*run_checks([check for check in checks if check.is_ours], job).checks, rest))
    return Report((*run_checks(checks, job, skip).checks, *broken))


def run_checks(checks: Iterable[Check], job: Job, skip: Collection[str] = ()) -> Report:
    results = []
    for check in checks:
        findings = _run_in_time(check, job, check.name in skip)
        if findings is not None:
            safe = (replace(found, message=redact(found.message, job.secrets)) for found in findings)
            results.append(CheckResult.of(check.name, safe))
    return Report(tuple(results))


def _run_in_time(check: Check, job: Job, skip: bool) -> list[Finding] | None:
    """The findings; None if the check does not apply. In a thread, as even `stat` hangs on a lost mount."""
    findings: list[Finding] = []
    not_applicable = threading.Event()

    def run() -> None:
        try:
            if check.applies is not None and not check.applies(job):
                not_applicable.set()
                return
            result = skipped("on request.") if skip else check.run(job)
            for found in result if isinstance(result, Iterable) else () if result is None else [result]:
                if not isinstance(found, Finding):
                    raise TypeError("a check yields fatal(...), warn(...), skipped(...) or passed(...)")
                findings.append(found)
        except CannotCheckError as reason:
            findings.append(reason.finding)
        except ShardConfigError as error:
            findings.extend(map(fatal, error.problems))
        except BaseException as error:
            findings.append(fatal(f"the check itself failed with {type(error).__name__}: {error}.", remedy))

    remedy = f"Fix that, or leave the check out with --skip {check.name}."
    thread = threading.Thread(target=run, name=f"shardgym-check-{check.name}", daemon=True)
    thread.start()
    thread.join(check.timeout_seconds)
    if thread.is_alive():
        return [*findings, fatal(f"the check did not finish in {check.timeout_seconds:g} s.", remedy)]
    return None if not_applicable.is_set() else findings


@functools.cache
def _load_plugins() -> tuple[CheckResult, ...]:
    """Import the installed packages that register checks. A broken one must not pass unseen."""
    from importlib.metadata import entry_points

    broken = []
    for entry in entry_points(group=_ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            problem = f"importing {entry.value} failed with {type(error).__name__}: {error}."
            broken.append(CheckResult(entry.name, (fatal(problem, "Fix or uninstall that package."),)))
    return tuple(broken)
