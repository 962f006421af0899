"""Finding the live jobs, from a process that has no part in them."""

import time
from dataclasses import dataclass, field

from shardgym.cluster.protocol import ClusterError, Notice
from shardgym.cluster.visiting import Visit, visits
from shardgym.status.notices import PREFIX
from shardgym.status.overview import JobView, overview


@dataclass
class Found:
    """`problems` says why a cluster is missing from `notices`."""

    notices: dict[Visit, dict[str, Notice]] = field(default_factory=dict)
    jobs: list[JobView] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def remarks(self) -> list[str]:
        """The problems, or else why there is no job."""
        if self.jobs or self.problems:
            return self.problems
        if remote := [visit.address for visit in self.notices if not visit.is_embedded]:
            return [f"No shardgym job runs on the Ray cluster at {remote[0]}."]
        return [
            "No shardgym job of yours runs embedded on this machine. For one on a Ray cluster, give "
            "--address HOST:PORT, or --address auto on one of its nodes."
        ]


def find(address: str | None) -> Found:
    """Raises `ClusterError` only for what is no address."""
    found = Found()
    for visit in visits(address):
        try:
            notices = found.notices[visit] = visit.notices(PREFIX)
        except ClusterError as error:
            found.problems.append(str(error))
        else:
            found.jobs += overview(notices, visit.address, time.time())
    found.jobs.sort(key=lambda job: -job.up_seconds)
    return found
