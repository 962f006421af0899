"""`shardgym smoke`."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from shardgym import demo
from shardgym.backends.routing import NoRouteError
from shardgym.cli.launching import Launch
from shardgym.cli.preflight_gate import preflight_gate
from shardgym.cli.tally import COLUMNS, Tally
from shardgym.config.loading import load_config
from shardgym.config.plan import ShardPlan
from shardgym.errors import ShardConfigError
from shardgym.rows import placed_rows, read_rows
from shardgym.shards.dispatch.rollouts import Options
from shardgym.shards.shard_set import ShardSet

logger = logging.getLogger(__name__)

_DEMO_ROWS_PER_REPLICA = 20
_ROWS_PER_REPLICA = 5
_MOST_FAILURES_SHOWN = 5
_NO_OPTIONS = Launch()


def smoke(
    config: Path | None = None,
    /,
    *overrides: str,
    data: Path | None = None,
    route: str | None = None,
    timeout: float = 300.0,
    launch: Launch = _NO_OPTIONS,
) -> int:
    """Start the shards, send a few rows to every replica, report, and tear down.

    Parameters
    ----------
    config
        A recipe or a Gym block. Default: two built-in shards.
    overrides
        Hydra overrides for the config.
    data
        A file of rows, as JSON Lines or Parquet. Default: each shard's own example rows, where it has any.
    route
        The route for rows that name none.
    timeout
        Seconds for each row.
    """
    Options.checked(timeout=timeout, route=route)
    if config is None and overrides:
        raise ShardConfigError("Overrides need a config. Give its path first.")
    if (
        code := preflight_gate(config or demo.CONFIG, overrides=overrides, data=data, route=route)
    ) is not None:
        return code
    plan = launch.plan(demo.CONFIG if config is None else load_config(config, overrides))
    plan = replace(plan, shards=tuple(replace(shard, max_replicas=None) for shard in plan.shards))
    if data is not None and not sum(1 for _ in placed_rows(data, logger.warning)):
        raise ShardConfigError(f"{data} holds no row. Check that this is the right data.")
    console = Console(highlight=False)
    tallies: defaultdict[tuple[str | None, int | None], Tally] = defaultdict(Tally)
    failures = []
    with launch.start(plan, console) as gym:
        if data is not None:
            gym.router.require(((f"{data}, {place}", row) for place, row in placed_rows(data)), route)
            rows: Iterable[Any] = (row for _, row in read_rows(data))
        else:
            rows = _example_rows(plan, gym)
        chosen = _pick(gym, rows, route, _DEMO_ROWS_PER_REPLICA if config is None else _ROWS_PER_REPLICA)
        for outcome in gym.run_rollouts(chosen, route=route, timeout=timeout):
            if outcome.failure is None:
                tallies[outcome.shard, outcome.replica].add_value(outcome.value)
            else:
                tallies[outcome.shard, outcome.replica].add_failure(outcome.failure.kind)
                failures.append(outcome.failure)
        statuses = gym.status()

    table = Table("Replica", "Node", "Start", *COLUMNS)
    for status in statuses:
        cells = tallies[status.shard, status.replica].cells()
        table.add_row(status.name, (status.node_id or "")[:8], f"{status.start_seconds:.1f} s", *cells)
    console.print(table)
    for text in list(dict.fromkeys(map(str, failures)))[:_MOST_FAILURES_SHOWN]:
        console.print(text, markup=False, soft_wrap=True)
    if idle := dict.fromkeys(s.shard for s in statuses if not tallies[s.shard, s.replica].rows):
        console.print(
            f"Started, but got no row: {', '.join(idle)}. Pass rows for them with --data.", soft_wrap=True
        )
    return int(bool(failures) or any(status.state != "ready" for status in statuses))


def _count_replicas(gym: ShardSet) -> Counter[str]:
    return Counter(status.shard for status in gym.status())


def _example_rows(plan: ShardPlan, gym: ShardSet) -> Iterable[Any]:
    for shard in plan.shards:
        if str(shard.entrypoint).startswith(f"{demo.__name__}:"):
            yield from (
                {"task_source": shard.routes[0], "seed": n}
                for n in range(_DEMO_ROWS_PER_REPLICA * _count_replicas(gym)[shard.name])
            )
        for agent, path in gym.catalogs[shard.name].extra.get("example_files", {}).items():
            if Path(path).is_file():
                yield from ({**row, "agent_ref": {"name": agent}} for _, row in read_rows(path))


def _pick(gym: ShardSet, rows: Iterable[Any], route: str | None, per_replica: int) -> list[Any]:
    """The first rows of each route, repeated if that is what it takes to reach every replica."""
    replicas = _count_replicas(gym)
    found: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)
    for row in rows:
        try:
            target = gym.router.find(row, route)
        except NoRouteError:  # An example row of a taskset that this job does not route.
            continue
        if len(found[target]) < per_replica * replicas[target[0]]:
            found[target].append(row)
    return [
        row
        for (shard, _), own in found.items()
        for row in itertools.islice(itertools.cycle(own), max(len(own), replicas[shard]))
    ]
