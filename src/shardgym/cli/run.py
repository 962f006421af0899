"""`shardgym run`."""

import contextlib
import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from shardgym.backends.base import Catalog
from shardgym.backends.nemo_gym.numbering import ROLLOUT, ROLLOUT_ID
from shardgym.backends.routing import NoRouteError, Router
from shardgym.checks.job import Job
from shardgym.checks.row_tally import PlacedRows
from shardgym.cli.aggregating import METRICS_SECONDS, aggregate, routes_to_aggregate
from shardgym.cli.launching import Launch
from shardgym.cli.output_file import OutputFile
from shardgym.cli.output_meta import meta_path, metrics_path
from shardgym.cli.preflight_gate import preflight_gate
from shardgym.cli.records import IndexSet, Record, record_of
from shardgym.cli.run_data import RunData, given_files, routed_rows
from shardgym.cli.summary import Summary
from shardgym.config.fields import Section
from shardgym.config.loading import load_config
from shardgym.config.plan import ShardPlan
from shardgym.errors import ConfigProblem, ShardConfigError, ShardGymError
from shardgym.shards.dispatch.rollouts import Options
from shardgym.shards.shard_set import ShardSet

Flag = Annotated[bool, Parameter(negative="")]
# A path may begin with "[", which is then no JSON.
_REPEATABLE = Parameter(negative="", json_list=False, show_default=False)
_NO_OPTIONS = Launch()


def run(
    config: Path,
    /,
    *overrides: str,
    data: Annotated[Sequence[Path], _REPEATABLE],
    output: Path,
    resume: Flag = False,
    overwrite: Flag = False,
    route: Annotated[Sequence[str] | None, _REPEATABLE] = None,
    repeats: int = 1,
    limit: int | None = None,
    timeout: float | None = None,
    group_size: int = 1,
    retries: int = 0,
    metrics_timeout: float = METRICS_SECONDS,
    launch: Launch = _NO_OPTIONS,
) -> int:
    """Stream files of rows through the shards, and write one JSON line for each rollout.

    Parameters
    ----------
    config
        A recipe or a Gym block.
    overrides
        Hydra overrides for the config.
    data
        The rows: Parquet, or JSON Lines or a JSON array, plain or gzip. May be repeated.
    output
        The file to write.
    resume
        Run only the rows that the output lacks.
    overwrite
        Replace an existing output.
    route
        The route for rows that name none. Give one for each --data, in the same order.
    repeats
        Run each row this many times, for pass@k.
    limit
        Run only the first rows of each file. With --resume, a larger limit extends the run.
    timeout
        Seconds for each row. Default: the config's rollout_timeout.
    group_size
        This many consecutive rows go to one replica together.
    retries
        How often a group whose replica crashed is run again.
    metrics_timeout
        Seconds for NeMo Gym's aggregate metrics, after the last rollout.
    """
    given = given_files([Path(path) for path in _listed(data)], _listed(route))
    options = Options.checked(timeout=timeout, group_size=group_size, retries=retries)
    _check_arguments(overrides, repeats, limit, group_size, metrics_timeout)
    if resume and overwrite:
        raise ShardConfigError("--resume keeps the output and --overwrite replaces it. Pass only one.")
    if (code := _gate(config, overrides, given, limit)) is not None:
        return code
    plan = launch.plan(load_config(config, overrides))
    rows = RunData(given, repeats, limit, group_size)
    for written in (output, meta_path(output), metrics_path(output)):
        if os.path.exists(written) and any(map(written.samefile, [config, *(path for path, _ in given)])):
            raise ShardConfigError(f"The output {written} is an input of this run. Choose another.")
    status = Console(stderr=True, highlight=False)
    with OutputFile(output, rows, resume=resume, overwrite=overwrite) as file:
        job = _Run(plan, rows, file, output, metrics_timeout, status)
        if job.summary.rollouts < rows.selection.rollouts:
            _require_policy(_offline_catalogs(plan), rows)
            with launch.start(plan, status) as gym:
                _require_policy(gym.catalogs, rows)
                gym.router.require(rows.placed_rows())
                job.collect(gym, dataclasses.replace(options, group_size=rows.selection.group_size))
                job.aggregate(gym)
        elif job.lacks_metrics():
            job.aggregate_alone(launch)
        else:
            file.begin(adds_rollouts=False)
    job.summary.print(output, file.aggregated)
    return int(bool(job.summary.failed))


def _listed(given: Any) -> list[Any]:
    """A program may call `run` with one path or route."""
    return [] if given is None else [given] if isinstance(given, str | os.PathLike) else list(given)


def _check_arguments(
    overrides: Sequence[str], repeats: int, limit: int | None, group_size: int, metrics_timeout: float
) -> None:
    problems: list[ConfigProblem] = []
    read = Section(
        {"--repeats": repeats, "--limit": limit, "--metrics-timeout": metrics_timeout}, "", problems
    )
    read.integer("--limit", None)
    read.number("--metrics-timeout", None)
    if read.integer("--repeats", 1) > 1 and group_size > 1:
        read.note("--repeats", "makes a group of each row's repeats. Leave out --group-size.")
    # As a shell makes of `--data *.jsonl`.
    problems += [
        ConfigProblem(word, "is a file, and no override. Put --data before each file of rows.")
        for word in overrides
        if os.path.isfile(word)
    ]
    if problems:
        raise ShardConfigError(problems)


def _gate(
    config: Path, overrides: Sequence[str], given: Sequence[tuple[Path, str | None]], limit: int | None
) -> int | None:
    if len(given) == 1 and limit is None:
        return preflight_gate(config, overrides=overrides, data=given[0][0], route=given[0][1])
    rows = PlacedRows(each for path, route in given for each in routed_rows(path, route, limit))
    return preflight_gate(config, overrides=overrides, data=rows)


def _offline_catalogs(plan: ShardPlan) -> Mapping[str, Catalog]:
    """Empty if this machine cannot tell. A start may take minutes, so what will be refused is found before."""
    job = Job(plan=plan)
    if all("policy_base_url" in shard.config for shard in job.gym_shards):
        return {}
    catalogs, unknown = job.catalogs()
    return {} if unknown else catalogs


def _require_policy(catalogs: Mapping[str, Catalog], rows: RunData) -> None:
    """Each such row would fail, and `--resume` would then skip it."""
    lacking = {(shard, name) for shard, c in catalogs.items() for name in c.extra.get("without_policy", ())}
    router = Router(catalogs)
    for place, row in rows.placed_rows() if lacking else ():
        with contextlib.suppress(NoRouteError):
            if (found := router.find(row)) in lacking:
                raise ShardConfigError(
                    f"{place} goes to {found[1]}, which needs a policy, and shard {found[0]!r} has "
                    "none. Pass --base-url and --model-name, or set policy_base_url and policy_model_name."
                )


class _Run:
    """Goes on from what the file holds."""

    def __init__(
        self,
        plan: ShardPlan,
        rows: RunData,
        file: OutputFile,
        output: Path,
        metrics_seconds: float,
        status: Console,
    ) -> None:
        self._plan, self._rows, self._file, self._output = plan, rows, file, output
        self._metrics_seconds, self._status = metrics_seconds, status
        self._done = IndexSet()
        self.summary = Summary(rows.selection)
        for record in file.finished():
            self._done.add(record["index"])
            self.summary.add(record)

    def _remaining(self, indices: dict[int, int]) -> Iterator[dict[str, Any]]:
        """Notes in `indices` which rollout each is."""
        repeats, sent = self._rows.selection.repeats, itertools.count()
        for number, row in self._rows.numbered_rows():
            if repeats > 1:  # With these, Gym would take the repeats for one rollout.
                row.pop(ROLLOUT, None)
                row.pop(ROLLOUT_ID, None)
            for index in range(number * repeats, (number + 1) * repeats):
                if index not in self._done:
                    indices[next(sent)] = index
                    yield row

    def collect(self, gym: ShardSet, options: Options) -> None:
        selection, summary = self._rows.selection, self.summary
        self._file.begin(adds_rollouts=True)
        indices: dict[int, int] = {}
        # A group is written in one piece, so that a resumed run never has to send part of one.
        groups: defaultdict[int, list[tuple[Record, bytes]]] = defaultdict(list)
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=self._status
        ) as progress:
            bar = progress.add_task("rollouts", total=selection.rollouts, completed=summary.rollouts)
            for outcome in gym.run_rollouts(self._remaining(indices), **dataclasses.asdict(options)):
                if outcome.failure is not None and not outcome.attempts and outcome.failure.kind == "crashed":
                    raise ShardGymError(
                        f"{outcome.failure.message}\nFix that, then pass --resume for the remaining rows."
                    )
                index = indices.pop(outcome.index)
                group = groups[key := index // options.group_size]
                group.append(record_of(index, outcome, selection.repeats, selection.file_of(index) or 0))
                if len(group) == selection.group_length(index):
                    self._file.append(b"".join(line for _, line in groups.pop(key)))
                    for record, _ in group:
                        summary.add(record)
                    progress.update(
                        bar, completed=summary.rollouts, description=f"rollouts, {summary.failed} failed"
                    )
        if (changed := self._rows.changed()) or summary.rollouts < selection.rollouts:
            what = changed[0] if changed else "The data"
            raise ShardGymError(
                f"{what} changed during the run, so the output may not match it. Run it again."
            )

    def _gym_routes(self) -> dict[str, str]:
        return routes_to_aggregate(self._plan, self.summary.shards)

    def _known_metrics(self) -> dict[str, Any]:
        stored = self.summary.current(self._file.aggregated) or {}
        return {route: found for route, found in stored.items() if "failure" not in found}

    def lacks_metrics(self) -> bool:
        return bool(self._gym_routes().keys() - self._known_metrics().keys())

    def aggregate(self, gym: ShardSet) -> None:
        if routes := self._gym_routes():
            self._status.print("All rollouts are written. Asking NeMo Gym for its metrics.")
            self._note(aggregate(gym, self._output, routes, self._metrics_seconds, self._known_metrics()))

    def aggregate_alone(self, launch: Launch) -> None:
        """For a finished output. Its summary is worth printing even if the shards no longer start."""
        try:
            with launch.start(self._plan, self._status) as gym:
                self._file.begin(adds_rollouts=False)
                self.aggregate(gym)
        except ShardGymError as error:
            failed = {route: {"failure": str(error)} for route in self._gym_routes()}
            self._note(failed | self._known_metrics())

    def _note(self, routes: Mapping[str, Any]) -> None:
        self._file.note_aggregated({"of": self.summary.stamp, "routes": routes})
