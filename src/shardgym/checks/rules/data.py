"""Whether every row has a shard that hosts it, and the prompt that NeMo Gym needs."""

from collections import Counter
from collections.abc import Iterator

from shardgym.backends.routing import Router
from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, skipped, warn
from shardgym.checks.row_tally import tally_rows
from shardgym.checks.rules.config import counted, has_plan

_DATA_SECONDS = 1800.0
# Any other environment server has a request of its own, which may hold no prompt.
_PROMPTED_ENVIRONMENTS = ("legacy_agent", "single_agent_turn", "single_agent_turn_legacy")


@register_check(
    "data",
    applies=lambda job: has_plan(job) or (job.readable and job.data is not None),
    timeout_seconds=_DATA_SECONDS,
)
def rows_have_routes(job: Job) -> Iterator[Finding]:
    if job.data is None:
        raise CannotCheckError("no --data was given.")
    catalogs, unknown = job.catalogs()
    tally = tally_rows(job.data, Router(catalogs), job.route, set(_prompted_routes(job)))
    yield from map(warn, tally.doubts)
    if unknown and (tally.unroutable or tally.routed):
        # A row that no known shard hosts may belong to one of the others.
        yield from map(fatal, tally.broken)
        yield skipped(f"the routes are not all known: {unknown}")
        return
    yield from map(fatal, tally.problems())
    by_shard: Counter[str] = Counter(dict.fromkeys(catalogs, 0))
    for (shard, _), count in tally.routed.items():
        by_shard[shard] += count
    shares = [f"{shard} {count:,}" for shard, count in by_shard.most_common(12)]
    yield passed(f"{counted(by_shard.total(), 'row')}, each with a home ({', '.join(shares)})")


def _prompted_routes(job: Job) -> Iterator[tuple[str, str]]:
    for shard, resolved in job.resolved.items():
        for name, route in resolved.inventory.collector.routes.items() if resolved.inventory else ():
            if route.environment is None or route.environment[1] in _PROMPTED_ENVIRONMENTS:
                yield shard, name
