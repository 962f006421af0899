"""Checks against the limits of this machine, and against Ray's ports."""

import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import Finding, fatal, passed, skipped, warn
from shardgym.checks.rules.config import has_plan
from shardgym.placement.replicas import lay_out

EPHEMERAL_RANGE_FILE = Path("/proc/sys/net/ipv4/ip_local_port_range")
# Ray warns below this too.
_FEWEST_OPEN_FILES = 8192
# A server in the middle of a row holds a connection from its caller and one to each server that it calls.
_FILES_PER_ROW = 4
_ROOMY_OPEN_FILES = 65535
_LAUNCHER_PORTS = {"Ray under `shardgym slurm` and NeMo RL's launcher": range(1200, 3000)}
_DEFAULT_RAY_PORTS = {
    "Ray's default GCS": range(6379, 6380),
    "Ray's default dashboard": range(8265, 8266),
    "Ray's default client server and workers": range(10001, 20000),
}


@register_check("open_files", applies=has_plan)
def open_file_limit(job: Job) -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max([_FEWEST_OPEN_FILES, *(_FILES_PER_ROW * shard.max_in_flight for shard in job.gym_shards)])
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return passed(f"the open-file limit is {soft}")
    best = max(wanted, _ROOMY_OPEN_FILES)
    if hard == resource.RLIM_INFINITY or hard >= wanted:
        remedy = f"Run `ulimit -n {best if hard < 0 else min(best, hard)}` before Ray starts, on each node."
    else:
        remedy = f"The hard limit is {hard}: have it raised, then run `ulimit -n {best}` before Ray starts."
    return warn(f"the open-file limit is {soft}, and a busy job needs {wanted} or more.", remedy)


@register_check("ports", applies=has_plan)
def ports_are_clear(job: Job) -> Iterator[Finding]:
    claims: dict[range, list[str]] = {}
    for shard in job.need_plan().shards:
        claims.setdefault(range(shard.port_range_low, shard.port_range_high + 1), []).append(shard.name)
    move = "Move port_range_low and port_range_high"
    given = {"Ray": job.ray_ports} if isinstance(job.ray_ports, range) else job.ray_ports
    for problem in _overlaps(claims, _LAUNCHER_PORTS if given is None else given):
        yield fatal(problem, f"{move} clear of them, for example to 5000-5999.")
    for problem in _overlaps(claims, _DEFAULT_RAY_PORTS if given is None else {}):
        yield warn(problem, f"{move}, unless your Ray is told to use other ports.")
    try:
        low, high = map(int, EPHEMERAL_RANGE_FILE.read_text().split())
    except (OSError, ValueError):
        yield skipped(f"the ephemeral range is not known, as {EPHEMERAL_RANGE_FILE} cannot be read.")
    else:
        for problem in _overlaps(claims, {"this machine's ephemeral range": range(low, high + 1)}):
            yield warn(problem, f"An outgoing connection can take a server's port. {move} below {low}.")
    lay_out(job.need_plan())
    yield passed(f"no overlap with Ray's or the ephemeral range ({', '.join(map(_shown, claims))})")


def _overlaps(claims: Mapping[range, list[str]], others: Mapping[str, range]) -> Iterator[str]:
    for ports, shards in claims.items():
        for owner, taken in others.items():
            if ports.start < taken.stop and taken.start < ports.stop:
                names = ", ".join(map(repr, shards[:5])) + ", ..." * (len(shards) > 5)
                yield f"ports {_shown(ports)} of shard {names} overlap those of {owner} ({_shown(taken)})."


def _shown(ports: range) -> str:
    return f"{ports.start}-{ports.stop - 1}" if len(ports) > 1 else str(ports.start)
