"""From a cluster's notices to what `shardgym status` shows. `--json` prints these records as they are."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardgym.cluster.protocol import Notice
from shardgym.status.fingerprints import mask
from shardgym.status.notices import NO_SHARD, Load, Part, Posted, Roster, decode
from shardgym.status.posting import BEAT_SECONDS, TICK_SECONDS
from shardgym.status.tally import Tally

# A shorter wait for a replica is that of any batch on its way.
_LEAST_WAIT_SECONDS = 0.1


@dataclass(frozen=True)
class ReplicaView:
    replica: int
    state: str
    host: str | None
    restarts: int
    detail: str


@dataclass(frozen=True)
class FailuresView:
    """All but `count` is of the latest."""

    count: int
    message: str
    id: str | None
    replica: int | None
    age_seconds: float


@dataclass(frozen=True)
class PartView:
    """A shard or a pool, over all holders. `job` is the id of its `ShardSet` or pool."""

    name: str
    kind: str
    job: str
    running: int
    queued: int
    wait_seconds: float
    rows: int
    failed: int
    rows_per_second: float
    latency_p50_seconds: float | None
    latency_p99_seconds: float | None
    mean_reward: float | None
    recent_mean_reward: float | None
    reward_is_sampled: bool
    episodes_open: int
    episodes_waiting: int
    restarts: int
    failures: dict[str, FailuresView]
    models: dict[str, list[str]]
    replicas: list[ReplicaView]


@dataclass(frozen=True)
class JobView:
    """All that one process owns. It goes by the id of the first. `silent_seconds` is 0 unless it seems stuck."""

    id: str
    address: str
    program: str
    host: str
    pid: int
    up_seconds: float
    silent_seconds: float
    bottleneck: str | None
    unroutable: FailuresView | None
    parts: list[PartView]


def overview(notices: Mapping[str, Notice], address: str, now: float) -> list[JobView]:
    """The live jobs, the oldest first."""
    return [_job(owned, address, now) for owned in by_owner(notices)]


def by_owner(notices: Mapping[str, Notice]) -> list[list[tuple[str, Roster, Posted]]]:
    """For each live process, what it owns, with the id of each. Both are in the order of their starts."""
    live = [(job_id, job.roster, job) for job_id, job in decode(notices).items() if job.roster is not None]
    owners: dict[str, list[tuple[str, Roster, Posted]]] = {}
    for entry in sorted(live, key=lambda entry: entry[1]["began"]):
        owners.setdefault(entry[2].owner, []).append(entry)
    return list(owners.values())


def masker(job_id: str, roster: Roster) -> Callable[[str], str]:
    """Takes the job's secrets out of a text."""
    return lambda text: mask(text, roster["secrets"], job_id)


def waiting(parts: Sequence[PartView]) -> list[PartView]:
    return [part for part in parts if part.wait_seconds >= _LEAST_WAIT_SECONDS or part.episodes_waiting]


def bottleneck(parts: Sequence[PartView]) -> PartView | None:
    """The one whose rows wait longest to begin. A slow one that has room for all its rows is none.

    Nor is one with no replica that takes rows, as more would not help it.
    """
    short = [part for part in waiting(parts) if any(each.state == "ready" for each in part.replicas)]
    return max(short, key=lambda part: (part.wait_seconds, part.queued), default=None)


def _job(owned: Sequence[tuple[str, Roster, Posted]], address: str, now: float) -> JobView:
    parts: list[PartView] = []
    unrouted = Tally()
    for job_id, roster, job in owned:
        hide = masker(job_id, roster)
        for part in roster["parts"]:
            loads = list(_loads(job, part["name"]))
            parts.append(_part(job_id, part, loads, _total(job, roster, part["name"]), hide, now))
        theirs = _total(job, roster, NO_SHARD)
        for failures in theirs.failures.values():
            failures["message"] = hide(failures["message"])
        unrouted.add(theirs)
    job_id, first, _ = owned[0]
    slowest = bottleneck(parts)
    silence = now - max(roster["at"] for _, roster, _ in owned)
    return JobView(
        id=job_id,
        address=address,
        program=first["program"],
        host=first["host"],
        pid=first["pid"],
        up_seconds=max(now - first["began"], 0),
        silent_seconds=silence if silence > 3 * BEAT_SECONDS else 0,
        bottleneck=None if slowest is None else slowest.name,
        unroutable=_failures(unrouted, str, now).get("unroutable"),
        parts=parts,
    )


def _total(job: Posted, roster: Roster, name: str) -> Tally:
    total, folded = Tally(), set(roster["folded"])
    for tallies in (
        roster["past"],
        *(each["tallies"] for key, each in job.reports.items() if key not in folded),
    ):
        total.add(tallies.get(name, Tally()))
    return total


def _loads(job: Posted, name: str) -> Iterator[Load]:
    return (
        each["loads"][name]
        for each in job.reports.values()
        if not each["has_ended"] and name in each["loads"]
    )


def _part(
    job_id: str, part: Part, loads: Sequence[Load], tally: Tally, hide: Callable[[str], str], now: float
) -> PartView:
    sent: Counter[str] = Counter()
    for load in loads:
        sent.update(load.get("sent", {}))
    serial = {str(member["number"]) for member in part["members"] if member["serial"]}
    begun = sum(1 if number in serial else rows for number, rows in sent.items())
    episodes_open = sum(load.get("episodes_open", 0) for load in loads)
    episodes_waiting = sum(load.get("episodes_waiting", 0) for load in loads)
    rate = tally.rate(now - TICK_SECONDS)
    # The rows that have just ended tell of a queue that is empty between two of a trainer's steps.
    waited = _mean(tally.recent_queued_sum, tally.recent_rows) if rate else 0
    return PartView(
        name=part["name"],
        kind=part["kind"],
        job=job_id,
        running=begun + episodes_open + sum(load.get("running", 0) for load in loads),
        queued=sent.total() - begun + episodes_waiting + sum(load.get("queued", 0) for load in loads),
        wait_seconds=max([waited or 0.0, *(load.get("longest_wait", 0.0) for load in loads)]),
        rows=tally.rows,
        failed=sum(failures["count"] for failures in tally.failures.values()),
        rows_per_second=rate,
        latency_p50_seconds=tally.latency(0.5),
        latency_p99_seconds=tally.latency(0.99),
        mean_reward=_mean(tally.reward_sum, tally.rewards),
        recent_mean_reward=_mean(tally.recent_reward_sum, tally.recent_rewards),
        reward_is_sampled=tally.is_sampled,
        episodes_open=episodes_open,
        episodes_waiting=episodes_waiting,
        restarts=part["restarts"],
        failures=_failures(tally, hide, now),
        models={model: list(map(hide, urls)) for model, urls in part["models"].items()},
        replicas=[
            ReplicaView(each["number"], each["state"], each["host"], each["restarts"], hide(each["detail"]))
            for each in sorted(part["members"], key=lambda member: member["number"])
        ],
    )


def _failures(tally: Tally, hide: Callable[[str], str], now: float) -> dict[str, FailuresView]:
    return {
        kind: FailuresView(
            each["count"], hide(each["message"]), each["id"], each["replica"], max(now - each["at"], 0)
        )
        for kind, each in sorted(tally.failures.items(), key=lambda item: -item[1]["count"])
    }


def _mean(total: float, count: float) -> float | None:
    return total / count if count and math.isfinite(total / count) else None
