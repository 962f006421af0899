"""Keeping a job's notices up to date, from the loop. None of this carries rows, or holds one up."""

import asyncio
import contextlib
import math
import os
import socket
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.redaction import find_secrets
from shardgym.runtime.tasks import Tasks
from shardgym.status import notices
from shardgym.status.fingerprints import Fingerprint, fingerprints
from shardgym.status.meter import Meter, brief
from shardgym.status.notices import Load, LogPlace, Part, Report, Roster
from shardgym.status.tally import Tally

TICK_SECONDS = 2.0
# A roster is posted this often even if nothing has changed, which shows that its owner is not stuck.
BEAT_SECONDS = 10.0
# Notices that do not wait for the tick come no more often than this, after the first few.
_HURRY_SECONDS = 0.5
_HURRY_BURST = 4
_FOLD_SECONDS = 60.0
_UNWATCHED_SECONDS = 3600.0
# Rows wait for the loop while it folds this many, and spawns and kills wait while as many are taken down.
_SLICE_NOTICES = 50
_MOST_LOG_PLACES = 4


class _Poster:
    """Posts what `compose` gives whenever that has changed."""

    def __init__(self, cluster: Cluster, key: str, compose: Callable[[], Roster | Report | None]) -> None:
        self.is_hurried = False
        self.tasks = Tasks(lambda failure: None)
        self._cluster, self._key, self._compose = cluster, key, compose
        self._wanted = asyncio.Event()
        self._posted = ""

    def hurry(self) -> None:
        """Do not wait for the tick. Safe from any thread."""
        if not self.is_hurried:
            self.is_hurried = True
            self._cluster.loop_thread.post(self._wanted.set)

    async def serve(self) -> None:
        loop, allowed_at = asyncio.get_running_loop(), -math.inf
        while True:
            self._wanted.clear()
            self.is_hurried = False
            await self.post()
            tick = loop.call_later(
                TICK_SECONDS if self._cluster.is_watched else _UNWATCHED_SECONDS, self._wanted.set
            )
            await self._wanted.wait()
            tick.cancel()
            allowed_at = max(allowed_at, loop.time() - _HURRY_BURST * _HURRY_SECONDS) + _HURRY_SECONDS
            if allowed_at > loop.time():
                await asyncio.sleep(allowed_at - loop.time())

    async def post(self) -> None:
        if (notice := self._compose()) is not None and (text := notices.encode(notice)) != self._posted:
            with contextlib.suppress(ClusterError):  # It is tried again at the next tick.
                await self._cluster.post(self._key, text)
                self._posted = text


class Reporter:
    """One holder's side. `meter` and `counted` are for any thread."""

    def __init__(
        self, cluster: Cluster, job_id: str, is_idle: Callable[[], bool], prints: Sequence[Fingerprint] = ()
    ) -> None:
        #: Each gives some of what the holder has under way.
        self.load_sources: list[Callable[[], dict[str, Load]]] = []
        self._job_id, self._is_idle, self._prints = job_id, is_idle, prints
        self._meters: dict[tuple[str, bool], Meter] = {}
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._clock = cluster.loop_thread.wall_time
        self._taken_at = self._clock()
        self._has_worked = self._has_ended = False
        self._poster = _Poster(cluster, notices.job_prefix(job_id) + os.urandom(8).hex(), self._compose)

    def meter(self, name: str, scored: bool = True) -> Meter:
        return self._meters.get((name, scored)) or self._meters.setdefault(
            (name, scored), Meter(scored, self._prints, self._job_id)
        )

    def counted(self) -> None:
        """After a meter has counted. A holder with nothing left to do may be killed at once, so it reports now."""
        if not self._poster.is_hurried and self._is_idle():
            self._poster.hurry()

    def start(self) -> None:
        if not self._has_ended:
            self._poster.tasks.keep_running(self._poster.serve)

    def close(self, with_last_report: bool) -> None:
        """Safe to repeat. A holder that ends before its job leaves its figures."""
        if not self._has_ended:
            self._has_ended = True
            self._poster.tasks.cancel()
            if with_last_report:
                self._poster.tasks.spawn(self._poster.post())
            self.load_sources.clear()  # They refer to the holder, and it to this.

    def _compose(self) -> Report | None:
        began, self._taken_at = self._taken_at, self._clock()
        for (name, _), meter in self._meters.copy().items():
            if (new := meter.take(began, self._taken_at)).at:
                self._tallies[name].add(new)
        loads: dict[str, Load] = {}
        for source in self.load_sources:
            for name, load in source().items():
                if any(load.values()):
                    loads.setdefault(name, {}).update(load)
        self._has_worked = self._has_worked or bool(loads or self._tallies)
        return (
            Report(has_ended=self._has_ended, loads=loads, tallies=self._tallies)
            if self._has_worked
            else None
        )


class Announcer:
    """The owner's side: it posts the roster, and takes down what is of no more use. Used on the loop only."""

    def __init__(
        self, cluster: Cluster, job_id: str, secrets: Iterable[str], describe: Callable[[], list[Part]]
    ) -> None:
        self._cluster, self._job_id, self._describe = cluster, job_id, describe
        self._clock = cluster.loop_thread.wall_time
        self.prints = fingerprints([*secrets, *find_secrets(dict(os.environ))], job_id)
        self._roster = Roster(
            host=socket.gethostname(),
            pid=os.getpid(),
            program=_program(),
            began=self._clock(),
            at=-math.inf,
            secrets=self.prints,
            parts=[],
            past={},
            folded=[],
        )
        self._poster = _Poster(cluster, notices.roster_key(job_id), self._compose)
        self.hurry = self._poster.hurry

    def start(self) -> None:
        self._poster.tasks.keep_running(self._poster.serve)
        self._poster.tasks.keep_running(self._tidy)

    def brief(self, text: str) -> str:
        """What may be posted of it."""
        return text and brief(text, self.prints, self._job_id)

    async def close(self) -> None:
        self._poster.tasks.cancel()
        with contextlib.suppress(ClusterError):
            await self._cluster.take_down([notices.job_prefix(self._job_id)])

    def _compose(self) -> Roster:
        self._roster["parts"] = self._describe()
        if self._clock() - self._roster["at"] >= BEAT_SECONDS:
            self._roster["at"] = self._clock()
        return self._roster

    async def _tidy(self) -> None:
        with contextlib.suppress(ClusterError):
            jobs = notices.decode(await self._cluster.notices(notices.PREFIX))
            if dead := [each for each, job in jobs.items() if job.roster is None and each != self._job_id]:
                await self._cluster.take_down(list(map(notices.job_prefix, dead)))
        while True:
            await asyncio.sleep(_FOLD_SECONDS if self._cluster.is_watched else _UNWATCHED_SECONDS)
            with contextlib.suppress(ClusterError):
                await self._fold()

    async def _fold(self) -> None:
        """Move the figures of ended holders into the roster, as a job may pass a copy to millions of tasks."""
        roster = self._roster
        found = await self._cluster.notices(notices.job_prefix(self._job_id))
        ended: list[str] = []
        before, past = set(roster["folded"]), defaultdict[str, Tally](Tally)
        for keys in _slices(list(found)):
            for key, report in notices.decode({key: found[key] for key in keys})[
                self._job_id
            ].reports.items():
                if report["has_ended"]:
                    ended.append(key)
                    if key not in before:
                        for name, tally in report["tallies"].items():
                            past[name].add(tally)
            await asyncio.sleep(0)
        # Both change in one step, as the roster may be posted at any wait.
        for name, tally in past.items():
            roster["past"].setdefault(name, Tally()).add(tally)
        roster["folded"] = ended
        if ended:
            await self._cluster.post(notices.roster_key(self._job_id), notices.encode(self._compose()))
            for keys in _slices(ended):
                await self._cluster.take_down(keys)
            roster["folded"] = []


def _slices(keys: list[str]) -> Iterator[list[str]]:
    return (keys[at : at + _SLICE_NOTICES] for at in range(0, len(keys), _SLICE_NOTICES))


def note_log_place(
    logs: dict[str, list[LogPlace]], number: int, node_id: str | None, host: str | None, folder: str | None
) -> None:
    """Add to a part's `logs`. A member that has moved leaves the log of its death on the host before."""
    if node_id and host and folder:
        earlier = [place for place in logs.get(str(number), ()) if place[1:] != (host, folder)]
        logs[str(number)] = [*earlier, (node_id, host, folder)][-_MOST_LOG_PLACES:]


def _program() -> str:
    """Without its arguments, which may hold a key."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    name = spec.name.removesuffix(".__main__") if spec else os.path.basename(sys.argv[0] if sys.argv else "")
    return {"default_worker.py": "a Ray actor or task", "-c": "python", "": "python"}.get(name, name)
