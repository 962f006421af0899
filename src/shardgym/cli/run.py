"""`shardgym run`."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from shardgym.backends.base import Catalog
from shardgym.backends.routing import NoRouteError, Router
from shardgym.checks.job import Job
from shardgym.cli.launching import Launch
from shardgym.cli.output_file import Fingerprint, OutputFile, record_of
from shardgym.cli.preflight_gate import preflight_gate
from shardgym.cli.tally import COLUMNS, Tally
from shardgym.config.loading import load_config
from shardgym.config.plan import ShardPlan
from shardgym.errors import ShardConfigError, ShardGymError
from shardgym.rows import placed_rows, read_rows
from shardgym.shards.dispatch.rollouts import Options
from shardgym.shards.shard_set import ShardSet

Flag = Annotated[bool, Parameter(negative="")]
_NO_OPTIONS = Launch()


def run(
    config: Path,
    /,
    *overrides: str,
    data: Path,
    output: Path,
    resume: Flag = False,
    overwrite: Flag = False,
    route: str | None = None,
    timeout: float | None = None,
    group_size: int = 1,
    retries: int = 0,
    launch: Launch = _NO_OPTIONS,
) -> int:
    """Stream a file of rows through the shards, and write one JSON line for each.

    Parameters
    ----------
    config
        A recipe or a Gym block.
    overrides
        Hydra overrides for the config.
    data
        The rows: Parquet, or JSON Lines or a JSON array, plain or gzip.
    output
        The file to write.
    resume
        Run only the rows that the output lacks.
    overwrite
        Replace an existing output.
    route
        The route for rows that name none.
    timeout
        Seconds for each row. Default: the config's rollout_timeout.
    group_size
        This many consecutive rows go to one replica together.
    retries
        How often a group whose replica crashed is run again.
    """
    options = Options.checked(timeout=timeout, route=route, group_size=group_size, retries=retries)
    if resume and overwrite:
        raise ShardConfigError("--resume keeps the output and --overwrite replaces it. Pass only one.")
    if (code := preflight_gate(config, overrides=overrides, data=data, route=route)) is not None:
        return code
    plan = launch.plan(load_config(config, overrides))
    if data.exists() and not (data.is_file() or data.is_dir()):  # Reading a folder gives its own advice.
        raise ShardConfigError(
            f"{data} must be a plain file, as it is read more than once. Save the rows first."
        )
    fingerprint = Fingerprint.of(data)
    if not fingerprint.rows:
        raise ShardConfigError(f"{data} holds no row. Check that this is the right data.")
    if output.exists() and (output.samefile(data) or output.samefile(config)):
        raise ShardConfigError(f"The output {output} is an input of this run. Choose another.")
    identity = {"input": dataclasses.asdict(fingerprint), "group_size": group_size, "route": route}
    results = _Results(fingerprint.rows)
    status = Console(stderr=True, highlight=False)
    with OutputFile(output, identity, resume=resume, overwrite=overwrite) as file:
        for record in file.finished():
            results.add(record)
        if results.count < fingerprint.rows:
            _require_policy(_offline_catalogs(plan), data, route)
            with launch.start(plan, status) as gym:
                _require_policy(gym.catalogs, data, route)
                gym.router.require(((f"{data}, {place}", row) for place, row in placed_rows(data)), route)
                file.begin()
                _collect(gym, data, file, results, options, status)
        else:
            file.begin()
    table = Table("Route", *COLUMNS)
    for name, tally in sorted(results.tallies.items()):
        table.add_row(Text(name), *tally.cells())
    Console().print(table)
    return int(any(tally.failures for tally in results.tallies.values()))


def _offline_catalogs(plan: ShardPlan) -> Mapping[str, Catalog]:
    """Empty if this machine cannot tell. A start may take minutes, so what will be refused is found before."""
    job = Job(plan=plan)
    if all("policy_base_url" in shard.config for shard in job.gym_shards):
        return {}
    catalogs, unknown = job.catalogs()
    return {} if unknown else catalogs


def _require_policy(catalogs: Mapping[str, Catalog], data: Path, route: str | None) -> None:
    """Each such row would fail, and `--resume` would then skip it."""
    lacking = {(shard, name) for shard, c in catalogs.items() for name in c.extra.get("without_policy", ())}
    router = Router(catalogs)
    for place, row in placed_rows(data) if lacking else ():
        with contextlib.suppress(NoRouteError):
            if (found := router.find(row, route)) in lacking:
                raise ShardConfigError(
                    f"{data}, {place} goes to {found[1]}, which needs a policy, and shard {found[0]!r} has "
                    "none. Pass --base-url and --model-name, or set policy_base_url and policy_model_name."
                )


class _Results:
    def __init__(self, total: int) -> None:
        self.done = bytearray(total)
        self.count = 0
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def add(self, record: dict[str, Any]) -> None:
        self.done[record["index"]] = 1
        self.count += 1
        tally = self.tallies[record.get("route") or "none"]
        if record["ok"]:
            tally.add_value(record["value"])
        else:
            tally.add_failure(record["failure"]["kind"])


def _collect(
    gym: ShardSet, data: Path, file: OutputFile, results: _Results, options: Options, console: Console
) -> None:
    total, size = len(results.done), options.group_size
    indices: dict[int, int] = {}
    numbers = itertools.count()
    stamp = data.stat()

    def remaining() -> Iterator[dict[str, Any]]:
        for index, (_, row) in enumerate(itertools.islice(read_rows(data), total)):
            if not results.done[index]:
                indices[next(numbers)] = index
                yield row

    # A group is written in one piece, so that a resumed run never has to send part of one.
    groups: defaultdict[int, list[tuple[dict[str, Any], bytes]]] = defaultdict(list)
    failed = 0
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("rollouts", total=total, completed=results.count)
        for outcome in gym.run_rollouts(remaining(), **dataclasses.asdict(options)):
            if outcome.failure is not None and not outcome.attempts and outcome.failure.kind == "crashed":
                raise ShardGymError(
                    f"{outcome.failure.message}\nFix that, then pass --resume for the remaining rows."
                )
            index = indices.pop(outcome.index)
            groups[index // size].append(record_of(index, outcome))
            if len(groups[index // size]) == min(size, total - index // size * size):
                group = groups.pop(index // size)
                file.append(b"".join(line for _, line in group))
                for record, _ in group:
                    results.add(record)
                    failed += not record["ok"]
                progress.update(bar, completed=results.count, description=f"rollouts, {failed} failed")
    now = data.stat()
    if results.count < total or (now.st_size, now.st_mtime_ns) != (stamp.st_size, stamp.st_mtime_ns):
        raise ShardGymError(f"{data} changed during the run, so the output may not match it. Run it again.")
