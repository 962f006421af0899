"""The groups that wait for a replica: the highest priority first, and else in the order of their coming."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

from shardgym.shards.dispatch.records import Group

# An ordered set, so that a group that is cancelled leaves in one step.
Level = OrderedDict[Group, None]


class WaitingGroups(dict[float, Level]):
    """By priority. A level is made as it is asked for. It is `ranked` once any priority but 0 has been seen."""

    def __init__(self) -> None:
        self.ranked = False
        self._priorities: list[float] = []

    def __missing__(self, priority: float) -> Level:
        bisect.insort(self._priorities, priority)
        self.ranked |= priority != 0
        return self.setdefault(priority, OrderedDict())

    def groups(self) -> Iterator[Group]:
        return itertools.chain.from_iterable(self.values())

    def top(self) -> Level | None:
        """The groups of the highest priority, if any wait. The caller takes them out as it sends them."""
        while self._priorities:
            if level := self[self._priorities[-1]]:
                return level
            del self[self._priorities.pop()]
        return None

    def discard(self, group: Group) -> None:
        if group.priority in self:
            self[group.priority].pop(group, None)
