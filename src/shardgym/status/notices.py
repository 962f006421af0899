"""The two notices of a job: the roster that its owner posts, and the report that each holder does.

Here a job is one `ShardSet` or pool, as in the names of log folders.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from shardgym.cluster.protocol import Notice
from shardgym.status.fingerprints import Fingerprint
from shardgym.status.tally import Tally

# A release that changes what a notice holds takes the next number, and so neither misreads the other's.
PREFIX = "status-1/"
# The name under which rows with no route are counted.
NO_SHARD = ""
_ROSTER = "roster"

# A node's id, its host, and a folder there.
LogPlace = tuple[str, str, str]


class Member(TypedDict):
    """A replica, or a pool's worker. One that is `serial` runs one row at a time, and the others wait in it."""

    number: int
    state: str
    host: str | None
    restarts: int
    detail: str
    serial: bool


class Part(TypedDict):
    """A shard or a pool. `logs` has each place where a member has logged, the latest last, by its number."""

    name: str
    kind: Literal["shard", "pool"]
    members: list[Member]
    restarts: int  # With those of members that have left.
    models: dict[str, list[str]]
    logs: dict[str, list[LogPlace]]


class Roster(TypedDict):
    """`past` is the sum of the holders that have ended. The reports of those in `folded` may still be up."""

    host: str
    pid: int
    program: str
    began: float
    at: float
    secrets: list[Fingerprint]
    parts: list[Part]
    past: dict[str, Tally]
    folded: list[str]


class Load(TypedDict, total=False):
    """What a holder has under way. `sent` has its rows in each replica, by number."""

    sent: dict[str, int]
    running: int
    queued: int
    longest_wait: float
    episodes_open: int
    episodes_waiting: int


class Report(TypedDict):
    """Both are by the name of the shard or pool."""

    has_ended: bool
    loads: dict[str, Load]
    tallies: dict[str, Tally]


@dataclass
class Posted:
    """A job's notices. It has no `roster` once its owner is dead, and a holder that is dead `has_ended`."""

    roster: Roster | None = None
    owner: str = ""
    reports: dict[str, Report] = field(default_factory=dict)


def job_prefix(job_id: str) -> str:
    return f"{PREFIX}{job_id}/"


def roster_key(job_id: str) -> str:
    return job_prefix(job_id) + _ROSTER


def encode(notice: Roster | Report) -> str:
    return json.dumps(notice, default=vars, separators=(",", ":"))


def decode(notices: Mapping[str, Notice]) -> dict[str, Posted]:
    """By job."""
    jobs: dict[str, Posted] = {}
    for key, notice in notices.items():
        job_id, _, name = key.removeprefix(PREFIX).partition("/")
        job = jobs.setdefault(job_id, Posted())
        if name != _ROSTER:
            report = job.reports[key] = _with_tallies(notice, "tallies")
            report["has_ended"] |= not notice.writer_lives
        elif notice.writer_lives:
            job.roster, job.owner = _with_tallies(notice, "past"), notice.writer
    return jobs


def _with_tallies(notice: Notice, key: str) -> Any:
    fields = json.loads(notice.text)
    return fields | {key: {name: Tally(**tally) for name, tally in fields[key].items()}}
