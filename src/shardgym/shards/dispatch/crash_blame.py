"""What a replica's death means for each group that it held, as pure functions over frozen records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardgym.outcome import Failure
from shardgym.shards.messages import Death

# Suspects are retried in this many parts, to find the one that kills.
_PARTS = 8
# So many deaths in a row, with one suspect, show that it kills: few if replicas die of nothing else.
_ALONE, _ALONE_AMID_STRAYS = 2, 6


class Generation(NamedTuple):
    """One life of the replica of that name."""

    replica: str
    number: int


@dataclass(frozen=True)
class Blame:
    """`strikes` are the deaths in which a group was a suspect.

    The last had `cohort` suspects in all, and `proven` says that the group's own code caused it. It was the only
    suspect in the last `alone` of them. `amid_strays` says that replicas were dying of other causes too.
    """

    strikes: tuple[Generation, ...] = ()
    cohort: int = 0
    proven: bool = False
    alone: int = 0
    amid_strays: bool = False

    @property
    def is_poison(self) -> bool:
        """Whether the group has shown that it kills replicas.

        One death alone shows nothing: suspects end up being tried alone, so any fault of that replica finds one.
        """
        if self.proven:
            return len(self.strikes) >= 2 and self.cohort == 1
        return len(self.strikes) >= 3 and self.alone >= (_ALONE_AMID_STRAYS if self.amid_strays else _ALONE)

    @property
    def company_allowed(self) -> int | None:
        """How many suspects may share a replica, with no other rows, at the group's next try. None: no limit.

        One death is most likely none of the rows' doing, and should not slow them down.
        """
        if not self.strikes or (len(self.strikes) == 1 and not self.proven):
            return None
        return max(1, self.cohort // _PARTS)

    def failure(self, death: Death) -> Failure:
        """For the group's rows that had no result."""
        verdict = ""
        if self.is_poison:
            verdict = f"This row, or its group, has killed {len(self.strikes)} replicas, and is not retried. "
        elif self.alone >= _ALONE:
            verdict = f"This row, or its group, was the only suspect in {self.alone} deaths in a row. "
        return Failure("crashed", verdict + death.reason)


@dataclass(frozen=True)
class Caught:
    """A group on a replica that has died. `ids` are those of its `size` rows that have no result."""

    ids: frozenset[int]
    size: int
    blame: Blame
    may_retry: bool


@dataclass(frozen=True)
class Verdict:
    """If the group has not `begun`, sending it elsewhere is no retry. `excused` deaths cost no restart."""

    begun: bool
    blame: Blame
    excused: tuple[Generation, ...] = ()


def judge(
    death: Death, generation: Generation, groups: Sequence[Caught], amid_strays: bool = False
) -> list[Verdict]:
    """A verdict for each group. `amid_strays` is as in `Blame`."""
    begun = [len(group.ids) < group.size or not group.ids.isdisjoint(death.started or ()) for group in groups]
    anyone = death.culprit is None and not death.by_row
    suspected = [
        began and not (death.deliberate or death.by_host) and (anyone or death.culprit in group.ids)
        for group, began in zip(groups, begun, strict=True)
    ]
    cohort = sum(suspected)
    return [
        _accuse(group, generation, cohort, death.by_row, amid_strays)
        if suspect
        else Verdict(began, group.blame)
        for group, began, suspect in zip(groups, begun, suspected, strict=True)
    ]


def _accuse(group: Caught, generation: Generation, cohort: int, proven: bool, amid_strays: bool) -> Verdict:
    """A group's first death counts against the replica, unless it is never tried again after a second."""
    alone = group.blame.alone + 1 if cohort == 1 else 0
    blame = Blame((*group.blame.strikes, generation), cohort, proven, alone, amid_strays)
    if len(blame.strikes) == 1:
        return Verdict(True, blame)
    return Verdict(True, blame, blame.strikes if blame.is_poison or not group.may_retry else (generation,))
