"""What a replica's actor keeps of the rows that it holds."""

from collections.abc import Sequence
from typing import NamedTuple

from shardgym.outcome import Failure
from shardgym.shards.actor.mailboxes import Mailbox


class Arrival(NamedTuple):
    """One batch of a client's rows, without their payloads. They are numbered from `first` on.

    `waits` has the seconds from `came_at` to each one's start, once that is known.
    """

    mailbox: Mailbox
    first: int
    ids: Sequence[int]
    keys: Sequence[int]
    timeouts: Sequence[float]
    routes: Sequence[str]
    fingerprints: Sequence[int]
    came_at: float
    waits: list[float]

    def key(self, number: int) -> int:
        return self.keys[number - self.first]

    def timeout(self, number: int) -> float:
        return self.timeouts[number - self.first]

    def route(self, number: int) -> str:
        return self.routes[number - self.first]

    def answer(self, number: int, failure: Failure, payload: bytes | None, seconds: float) -> None:
        self.mailbox.put(self.ids[at := number - self.first], failure, payload, seconds, self.waits[at])
        self.release(number)

    def release(self, number: int) -> None:
        """The client expects nothing more of this row."""
        del self.mailbox.numbers[self.ids[number - self.first]]
        self.mailbox.news.set()
