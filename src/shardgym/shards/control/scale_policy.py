"""How many replicas a shard with `max_replicas` should have. It grows on queue time, and shrinks on use."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

# A queue counts only while the replicas are this busy: otherwise more of them would not shorten it.
_SATURATED = 0.75
# Shrinking leaves the replicas at most this busy at their peak.
_AIMED_USE = 0.8
# Rows must have queued for as long as a start takes, within these limits.
_LEAST_QUEUE_SECONDS, _MOST_QUEUE_SECONDS = 2.0, 30.0
# A second without a queue cancels this much of a second with one.
_RELIEF = 0.25
# A replica is spare after this long unneeded, or this many of its starts, or twice the longest gap between bursts.
_IDLE_SECONDS, _IDLE_STARTS = 60.0, 10
_LONGEST_GAP_SECONDS = 3600.0
# While another shard finds no room, the same, but counting only the time in which other shards' rows queued.
_LULL_SECONDS, _LULL_STARTS = 3.0, 2
# A lull of this many times that wait is a move of the load, and not a gap between bursts.
_LONGEST_LULL_WAITS = 20
_HALF_LIFE_SECONDS = 7200.0


@dataclass(frozen=True)
class Sample:
    """A shard, `seconds` after the last sample. Episodes count as rows.

    Of its `replicas`, some are `serving`, and `busy` is the sum of the shares of their slots that are in use.
    `waiting` rows would fill `unmet` more replicas. `ended` rows have finished since the last sample. Those that are
    `starting` have been added, and have not served yet.
    """

    seconds: float
    replicas: int
    serving: int
    busy: float
    waiting: int = 0
    unmet: float = 0.0
    longest_wait_seconds: float = 0.0
    ended: int = 0
    start_seconds: float = 0.0
    others_queue: bool = False
    others_lack_room: bool = False
    starting: int = 0

    @property
    def queues(self) -> bool:
        return self.waiting > 0 and self.serving > 0 and self.busy >= _SATURATED * self.serving


class _Times(NamedTuple):
    """By two clocks: the usual one, and one that runs only while other shards' rows queue."""

    plain: float
    contested: float


_ZERO = _Times(0.0, 0.0)


@dataclass(frozen=True)
class Memory:
    """`peaks` says when so many replicas were last needed: the most, and oldest, first."""

    now: _Times = _ZERO
    peaks: tuple[tuple[int, _Times], ...] = ()
    longest_gap: _Times = _ZERO
    pressure_seconds: float = 0.0
    queued_seconds: float = 0.0
    ended_meanwhile: int = 0


def decide(memory: Memory, sample: Sample, least: int, most: int) -> tuple[int, Memory]:
    """The replicas that the shard should have, and the memory to pass with the next sample."""
    memory = _with_queue(memory, sample)
    wanted = max(min(_grown(memory, sample), most), sample.replicas)
    if wanted > sample.replicas:
        memory = replace(memory, pressure_seconds=0.0, queued_seconds=0.0, ended_meanwhile=0)
    needed = max(wanted, sample.replicas + 1) if sample.queues else math.ceil(sample.busy / _AIMED_USE)
    memory = _with_need(memory, sample, min(needed, most), least)
    if sample.waiting:
        return wanted, memory
    return min(max(_still_needed(memory, sample), least), sample.replicas), memory


def _with_queue(memory: Memory, sample: Sample) -> Memory:
    if sample.queues:
        return replace(
            memory,
            pressure_seconds=min(memory.pressure_seconds + sample.seconds, _MOST_QUEUE_SECONDS),
            queued_seconds=memory.queued_seconds + sample.seconds,
            ended_meanwhile=memory.ended_meanwhile + sample.ended,
        )
    if (left := memory.pressure_seconds - _RELIEF * sample.seconds) > 0:
        return replace(memory, pressure_seconds=left)
    return replace(memory, pressure_seconds=0.0, queued_seconds=0.0, ended_meanwhile=0)


def _grown(memory: Memory, sample: Sample) -> int:
    """Enough to clear the queue in the time that we let rows wait, but no more than it could fill."""
    limit = min(max(sample.start_seconds, _LEAST_QUEUE_SECONDS), _MOST_QUEUE_SECONDS)
    is_due = max(memory.pressure_seconds, sample.longest_wait_seconds) >= limit
    if not (sample.queues and is_due) or sample.starting:
        return sample.replicas
    more = sample.unmet
    if memory.ended_meanwhile:
        backlog_seconds = sample.waiting * memory.queued_seconds / memory.ended_meanwhile
        more = min(more, sample.replicas * (backlog_seconds / limit - 1))
    return sample.replicas + max(math.ceil(more), 1)


def _lull_seconds(sample: Sample) -> float:
    return max(_LULL_SECONDS, _LULL_STARTS * sample.start_seconds)


def _with_need(memory: Memory, sample: Sample, needed: int, least: int) -> Memory:
    now = _Times(
        memory.now.plain + sample.seconds, memory.now.contested + sample.seconds * sample.others_queue
    )
    gap, lull = (seconds * 0.5 ** (sample.seconds / _HALF_LIFE_SECONDS) for seconds in memory.longest_gap)
    last = next((at for count, at in reversed(memory.peaks) if count >= needed), None)
    if last is not None and needed > least:
        if (new := now.plain - last.plain) <= _LONGEST_GAP_SECONDS:
            gap = max(gap, new)
        if (new := memory.now.contested - last.contested) <= _LONGEST_LULL_WAITS * _lull_seconds(sample):
            lull = max(lull, new)
    peaks = (*(peak for peak in memory.peaks if peak[0] > needed), (needed, now))
    return replace(memory, now=now, peaks=peaks, longest_gap=_Times(gap, lull))


def _still_needed(memory: Memory, sample: Sample) -> int:
    idle = max(_IDLE_SECONDS, _IDLE_STARTS * sample.start_seconds, 2 * memory.longest_gap.plain)
    lull = max(_lull_seconds(sample), 2 * memory.longest_gap.contested)
    return next(
        count
        for count, at in memory.peaks
        if memory.now.plain - at.plain < idle
        and not (sample.others_lack_room and memory.now.contested - at.contested >= lull)
    )
