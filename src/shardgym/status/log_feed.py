"""Which logs a name stands for, and their lines from whichever hosts have them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.visiting import Visit
from shardgym.config.fields import did_you_mean
from shardgym.errors import ShardConfigError
from shardgym.process.log_reading import Cursor, read_logs
from shardgym.redaction import find_secrets, redact
from shardgym.status.finding import Found
from shardgym.status.notices import Part, Roster, decode, roster_key
from shardgym.status.overview import by_owner, masker

# A node has to start a worker for it.
_READ_SECONDS = 30.0


class Piece(NamedTuple):
    """Some lines of one file, without the job's secrets. `source` is such as `math/0 worker`."""

    source: str
    text: str


@dataclass(frozen=True)
class Target:
    """One replica of a shard or pool, or else all."""

    visit: Visit
    job_id: str
    roster: Roster
    part: Part
    replica: int | None


def choose(found: Found, wanted: str, job: str | None) -> Target:
    """`wanted` is NAME or NAME/NUMBER, and `job` an id or its end. Raises `ShardConfigError`."""
    name, slash, number = wanted.partition("/")
    if not name or (slash and not re.fullmatch(r"[0-9]{1,9}", number)):
        raise ShardConfigError(f"{wanted!r} is neither SHARD nor SHARD/REPLICA, such as math or math/0.")
    replica = int(number) if slash else None
    everything = [
        (owned[0][0], Target(visit, job_id, roster, part, replica))
        for visit, notices in found.notices.items()
        for owned in by_owner(notices)
        for job_id, roster, _ in owned
        for part in roster["parts"]
    ]
    targets = [
        each for first, each in everything if first.endswith(job or "") or each.job_id.endswith(job or "")
    ]
    if not targets:
        raise ShardConfigError(
            f"No live job has the id {job!r}. These do: {', '.join(each.id for each in found.jobs)}."
        )
    if not (named := [each for each in targets if each.part["name"] == name]):
        names = sorted({each.part["name"] for each in targets})
        raise ShardConfigError(
            f"No live job has a shard or pool {name!r}.{did_you_mean(name, names)} They have: {', '.join(names)}."
        )
    target, *others = [each for each in named if each.job_id.endswith(job or "")] or named
    if others:
        choices = "".join(
            f"\n  --job {each.job_id}   {each.roster['program']}, pid {each.roster['pid']} on {each.roster['host']}"
            for each in (target, *others)
        )
        raise ShardConfigError(f"{1 + len(others)} jobs have a shard or pool {name!r}. Choose one:{choices}")
    numbers = {member["number"] for member in target.part["members"]} | set(map(int, target.part["logs"]))
    if replica is not None and replica not in numbers:
        known = f" Its numbers go from {min(numbers)} to {max(numbers)}." if numbers else ""
        raise ShardConfigError(f"There is no {name}/{replica}.{known}")
    return target


class LogFeed:
    """Each line is given once. `problems` gathers why some are missing, each cause once."""

    def __init__(self, target: Target, tail: int | None) -> None:
        self.problems: dict[str, None] = {}
        self._target = target
        self._part = target.part
        self._tail = tail
        self._cursors: dict[str, dict[str, Cursor]] = {}  # By host and path.
        self._hide = masker(target.job_id, target.roster)
        self._own_secrets = find_secrets(dict(os.environ))

    def refresh(self) -> bool:
        """Learn of replicas that have come or moved, and say whether the job lives. Raises `ClusterError`."""
        job = decode(self._target.visit.notices(roster_key(self._target.job_id))).get(self._target.job_id)
        if job is None or job.roster is None:
            return False
        self._part = next(part for part in job.roster["parts"] if part["name"] == self._part["name"])
        return True

    def folders(self) -> dict[tuple[str, str], dict[str, str]]:
        """For each (node id, host), the replica that each folder is of. A host's nodes share its files."""
        nodes: dict[str, str] = {}
        folders: dict[tuple[str, str], dict[str, str]] = {}
        for number, places in sorted(self._part["logs"].items(), key=lambda item: int(item[0])):
            if self._target.replica in (None, int(number)):
                for node_id, host, folder in places:
                    place = nodes.setdefault(host, node_id), host
                    folders.setdefault(place, {})[folder] = f"{self._part['name']}/{number}"
        return folders

    def read(self, to_the_end: bool) -> Iterator[Piece]:
        """All that is new. A line that is still being written is given only `to_the_end`."""
        places, tail = self.folders(), self._tail
        self._tail = None  # A file that comes later is all new.
        while places:
            calls = {
                place: (list(folders), self._cursors.setdefault(place[1], {}), tail, to_the_end)
                for place, folders in places.items()
            }
            answers = self._target.visit.run_on(read_logs, calls, _READ_SECONDS)
            for place, folders in list(places.items()):
                host, has_more = place[1], False
                if isinstance(answer := answers[place], ClusterError):
                    names = ", ".join(folders.values())
                    where = os.path.commonpath(folders)
                    self.problems[f"The logs of {names} in {where} on {host} cannot be read: {answer}."] = (
                        None
                    )
                else:
                    pieces, problems, has_more = answer
                    for path, why in problems.items():
                        self.problems[f"{path} on {host} cannot be read: {why}."] = None
                    yield from self._take(host, folders, pieces)
                if not has_more:
                    del places[place]

    def _take(
        self, host: str, folders: dict[str, str], pieces: list[tuple[str, bytes, Cursor]]
    ) -> Iterator[Piece]:
        for path, data, cursor in pieces:
            self._cursors[host][path] = cursor
            if data:
                folder, name = os.path.split(path)
                text = redact(self._hide(data.decode(errors="backslashreplace")), self._own_secrets)
                yield Piece(f"{folders[folder]} {name.removesuffix('.log')}", text)
