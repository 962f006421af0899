"""The groups that wait for a replica: the highest priority first, and else in the order of their coming."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from shardgym.shards.dispatch.records import Group


class WaitingGroups:
    """`groups` counts them, and `rows` their rows. It is `ranked` once any priority but 0 has been seen."""

    def __init__(self) -> None:
        self.groups = self.rows = 0
        self.ranked = False
        # Ordered sets, so that a group that is cancelled leaves in one step.
        self._levels: dict[float, OrderedDict[Group, None]] = {}
        self._priorities: list[float] = []

    def __bool__(self) -> bool:
        return bool(self._levels)

    def __iter__(self) -> Iterator[Group]:
        return itertools.chain.from_iterable(self._levels.values())

    def add(self, group: Group, in_front: bool = False) -> None:
        if (level := self._levels.get(group.priority)) is None:
            level = self._levels[group.priority] = OrderedDict()
            bisect.insort(self._priorities, group.priority)
            self.ranked |= group.priority != 0
        level[group] = None
        self.groups += 1
        self.rows += len(group.rows)
        if in_front:
            level.move_to_end(group, last=False)

    def first(self) -> Group:
        return next(iter(self._levels[self._priorities[-1]]))

    def discard(self, group: Group) -> None:
        if (level := self._levels.get(group.priority)) is not None and group in level:
            del level[group]
            self.groups -= 1
            self.rows -= len(group.rows)
            if not level:
                del self._levels[group.priority]
                del self._priorities[bisect.bisect_left(self._priorities, group.priority)]
