"""NeMo RL's stream of results, over a `ShardSet`. It needs neither Ray nor torch.

What it raises is built in, since the trainer's workers run in venvs that may lack shardgym.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardgym.errors import ShardGymError
from shardgym.integrations.masking import FailureStreak, failure_counts
from shardgym.integrations.nemo_rl import media
from shardgym.integrations.nemo_rl.samples import Sample, Samples
from shardgym.row_values import present

if TYPE_CHECKING:
    from shardgym import Failure, ShardSet

Row = Mapping[str, Any]
#: A row's `_rowidx`, its result, and on the last row the call's metrics.
Item = tuple[int, dict[str, Any], dict[str, float] | None]

_MOST_FAILURES_WITHOUT_A_RESULT = 256


def groups_of(rows: Sequence[Row]) -> list[range]:
    """The trainer does not say its group size, but sends the repeats of a prompt one after another."""

    def prompt(index: int) -> object:
        row = present(rows[index])
        if (task := row.get("_ng_task_index")) is not None:
            return task, row.get("agent_ref")
        return {key: value for key, value in row.items() if key not in ("_rowidx", "_ng_rollout_index")}

    runs = (list(run) for _, run in itertools.groupby(range(len(rows)), prompt))
    return [range(run[0], run[-1] + 1) for run in runs]


class Streams:
    """`options` are for `arun_rollouts`."""

    def __init__(
        self, gym: "ShardSet", samples: Samples, streak: FailureStreak, options: Mapping[str, Any]
    ) -> None:
        self._gym = gym
        self._samples = samples
        self._streak = streak
        self._why_given_up: str | None = None
        self._options = options
        self._running = 0
        self._has_served = False
        self._failures = 0
        self._last_failure: Failure | None = None

    async def check(self) -> None:
        """Raises `RuntimeError` if every further row of some shard would be masked. A restart is no reason."""
        by_shard = defaultdict(list)
        for status in await asyncio.to_thread(self._gym.status):
            by_shard[status.shard].append(status)
        for shard, replicas in by_shard.items():
            if all(replica.state in ("failed", "stopped") for replica in replicas):
                last = replicas[-1]
                raise RuntimeError(
                    f"Shard {shard!r} has no replica left. {last.name} {last.state}: {last.detail}"
                )
        if self._why_given_up:
            raise RuntimeError(self._why_given_up)
        if not self._has_served and not self._running and self._failures >= _MOST_FAILURES_WITHOUT_A_RESULT:
            raise RuntimeError(
                f"All {self._failures} rows so far have failed. The last: {self._last_failure}"
            )

    async def run(self, rows: Sequence[Row], timer_prefix: str) -> AsyncGenerator[Item, None]:
        """One item for each row. Raises `ValueError` for rows that we cannot take, and as `check` does."""
        _check_rows(rows)
        await self.check()
        began, converting_seconds = time.perf_counter(), 0.0
        groups = groups_of(rows)
        group_of = {index: group for group in groups for index in group}
        arrived: dict[range, dict[int, Sample]] = defaultdict(dict)
        failures, left = [], len(rows)
        # Equal prompts may follow each other, and then look like one group of twice the size.
        outcomes = self._gym.arun_rollouts(rows, group_size=math.gcd(*map(len, groups)), **self._options)
        self._running += 1
        try:
            async with contextlib.aclosing(outcomes):
                async for outcome in outcomes:
                    came, index = time.perf_counter(), outcome.index
                    group = group_of[index]
                    sample = arrived[group][index] = self._samples.read(rows[index], outcome)
                    failures.append(self._noted(sample))
                    ready = {index: self._samples.good(sample)} if sample.is_good else {}
                    if len(arrived[group]) == len(group):
                        ready |= self._samples.failed(arrived.pop(group))
                    converting_seconds += time.perf_counter() - came
                    for index, result in ready.items():
                        left -= 1
                        metrics = (
                            None if left else _metrics(timer_prefix, began, converting_seconds, failures)
                        )
                        yield rows[index]["_rowidx"], result, metrics
        finally:
            self._running -= 1

    def _noted(self, sample: Sample) -> "Failure | None":
        self._has_served |= sample.is_good
        if not sample.is_good:
            self._failures += 1
            self._last_failure = sample.score.failure
        try:
            self._streak.note(sample.score.failure)
            self._why_given_up = None
        except ShardGymError as error:
            self._why_given_up = str(error)
        return sample.score.failure


def _check_rows(rows: Sequence[Row]) -> None:
    if not rows:
        raise ValueError("run_rollouts got no rows.")
    for position, row in enumerate(rows):
        if not isinstance(row, Mapping) or "_rowidx" not in row:
            raise ValueError(f"Row {position} has no _rowidx, by which the trainer knows its result.")
        params = row.get("responses_create_params")
        if isinstance(params, Mapping) and (medium := media.medium_in(params.get("input"))):
            raise ValueError(f"Row {position} has a part of the type {medium!r}. {media.REMEDY}")


def _metrics(
    prefix: str, began: float, converting_seconds: float, failures: "Sequence[Failure | None]"
) -> dict[str, float]:
    seconds = time.perf_counter() - began
    return {
        f"{prefix}/await_results": seconds - converting_seconds,
        f"{prefix}/postprocess_results": converting_seconds,
        f"{prefix}/postprocess_results_pct": 100 * converting_seconds / seconds,
        # Shares, as the trainer takes the mean over its calls.
        **{f"shardgym/{name}": count / len(failures) for name, count in failure_counts(failures).items()},
    }
