"""Counting outcomes, for `metrics()`, for Ray's own metrics, and for `shardgym status`."""

import itertools
import operator
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardgym.cluster.protocol import Measurement
from shardgym.outcome import FAILURE_KINDS, FailureKind, Outcome
from shardgym.runtime.ledger import Row
from shardgym.runtime.quantiles import spread
from shardgym.shards.control.replica_table import ReplicaStatus, ReplicaTable
from shardgym.status.notices import NO_SHARD
from shardgym.status.posting import Reporter

# Quantiles are over this many of the latest rows.
_LATENCY_WINDOW = 4096
# Ray takes a histogram's samples one call at a time, so it gets at most this many for each report.
_MOST_SAMPLES = 256


@dataclass
class _Tally:
    rows: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_LATENCY_WINDOW))
    queued_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_LATENCY_WINDOW))


class _Uncounted(NamedTuple):
    shard: str | None
    seconds: list[float]
    queued_seconds: list[float]
    failure_kinds: list[FailureKind]


class Metrics:
    """`count` is for callers' threads, and takes no lock that Ctrl-C could leave locked. The rest is the loop's.

    A row that has no shard is counted under None.
    """

    def __init__(self, shards: Iterable[str], table: ReplicaTable, reporter: Reporter) -> None:
        self._table = table
        self._reported_traffic: dict[tuple[str, str, str], float] = {}
        self._uncounted: deque[_Uncounted] = deque()
        self._tallies: dict[str | None, _Tally] = {shard: _Tally() for shard in (*shards, None)}
        self._meters = {shard: reporter.meter(shard or NO_SHARD) for shard in self._tallies}
        self._reported: Counter[tuple[str | None, str]] = Counter()

    def count(self, outcomes: Sequence[Outcome] | Sequence[Row]) -> None:
        for shard, run in itertools.groupby(outcomes, operator.attrgetter("shard")):
            theirs: list[Any] = list(run)
            failures = [outcome.failure for outcome in theirs if outcome.failure is not None]
            seconds, queued = [each.seconds for each in theirs], [each.queued_seconds for each in theirs]
            self._uncounted.append(_Uncounted(shard, seconds, queued, [each.kind for each in failures]))
            self._meters[shard].count(theirs, failures)

    def catch_up(self) -> None:
        while self._uncounted:
            shard, seconds, queued_seconds, kinds = self._uncounted.popleft()
            tally = self._tallies[shard]
            tally.rows += len(seconds)
            tally.seconds.extend(filter(None, seconds))
            tally.queued_seconds.extend(queued_seconds)
            if kinds:
                tally.failures.update(kinds)

    def flat(self, statuses: Sequence[ReplicaStatus], depths: Mapping[str, int]) -> dict[str, float]:
        flat: dict[str, float] = {}
        gauges = _gauges(statuses)
        self.catch_up()
        for shard, tally in self._tallies.items():
            if shard is None:
                flat["unroutable_rows"] = tally.rows
                continue
            values: dict[str, float] = {
                "rows": tally.rows,
                "failures": tally.failures.total(),
                "queue_depth": depths[shard],
                **gauges[shard],
            }
            values |= {
                f"failures/{kind}": tally.failures[kind] for kind in FAILURE_KINDS if kind != "unroutable"
            }
            values |= spread("latency", tally.seconds) | spread("queued", tally.queued_seconds)
            flat |= {f"{shard}/{name}": value for name, value in values.items()}
        for (shard, model), totals in _traffic(self._table).items():
            if ended := totals.pop("ended"):
                totals["latency_mean_seconds"] = totals["seconds"] / ended
            flat |= {f"{shard}/models/{model}/{name}": value for name, value in totals.items()}
        return flat

    def since_last_report(
        self, statuses: Sequence[ReplicaStatus], depths: Mapping[str, int]
    ) -> list[Measurement]:
        """What Ray has not been told yet. The replicas' gauges are given for the shards among `statuses`."""
        measurements = [
            Measurement(f"shardgym_{name}", "gauge", {"shard": shard}, [value])
            for shard, values in _gauges(statuses).items()
            for name, value in values.items()
        ]
        measurements += [
            Measurement("shardgym_queue_depth", "gauge", {"shard": shard}, [depth])
            for shard, depth in depths.items()
        ]
        self.catch_up()
        for shard, tally in self._tallies.items():
            tags = {"shard": shard or "none"}
            for kind, total in {"": tally.rows, **tally.failures}.items():
                new, self._reported[shard, kind] = total - self._reported[shard, kind], total
                if new and kind:
                    measurements.append(
                        Measurement("shardgym_failures", "counter", {**tags, "kind": kind}, [new])
                    )
                elif new:
                    measurements.append(Measurement("shardgym_rows", "counter", tags, [new]))
                    for name, seconds in (("latency", tally.seconds), ("queued", tally.queued_seconds)):
                        latest = list(seconds)[-new:]
                        samples = latest[:: len(latest) // _MOST_SAMPLES + 1]
                        measurements.append(
                            Measurement(f"shardgym_{name}_seconds", "histogram", tags, samples)
                        )
        for (shard, model), totals in _traffic(self._table).items() if statuses else ():
            tags = {"shard": shard, "model": model}
            measurements.append(Measurement("shardgym_model_urls_down", "gauge", tags, [totals["urls_down"]]))
            for name in ("requests", "repeats", "failures", "seconds"):
                if (more := totals[name] - self._reported_traffic.get((shard, model, name), 0)) > 0:
                    self._reported_traffic[shard, model, name] = totals[name]
                    measurements.append(Measurement(f"shardgym_model_{name}", "counter", tags, [more]))
        return measurements


def _traffic(table: ReplicaTable) -> dict[tuple[str, str], dict[str, float]]:
    """By shard and model. `urls_down` is the most that any replica finds down now."""
    sums: dict[tuple[str, str], dict[str, float]] = {}
    for (name, actor_number), models in table.traffic.items():
        record = table.records.get(name)  # One that was scaled away is gone, and its requests still count.
        for model, traffic in models.items():
            totals = sums.setdefault((name.rpartition("/")[0], model), dict.fromkeys(traffic._fields, 0))
            for key, value in traffic._asdict().items():
                if key != "urls_down":
                    totals[key] += value
                elif record is not None and actor_number == record.actor_number:
                    totals[key] = max(totals[key], value)
    return sums


def _gauges(statuses: Sequence[ReplicaStatus]) -> dict[str, Counter[str]]:
    gauges: dict[str, Counter[str]] = {}
    for status in statuses:
        gauges.setdefault(status.shard, Counter()).update(
            in_flight=status.in_flight, restarts=status.restarts, ready_replicas=int(status.state == "ready")
        )
    return gauges
