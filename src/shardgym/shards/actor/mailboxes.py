"""What waits in a replica's actor for each client, and the call that fetches it."""

import asyncio
import math
from collections.abc import Collection, Container
from dataclasses import dataclass, field, replace

from shardgym.outcome import Failure
from shardgym.runtime.calls import MOST_BATCH_BYTES, MOST_TRANSFER_SECONDS
from shardgym.shards.messages import Death, Results, Rows
from shardgym.shipping import total_bytes

# A client counts as a user of the replica for this long after its last row there.
_RIVAL_SECONDS = 2.0
_SLOWEST_BYTES_PER_SECOND = MOST_BATCH_BYTES / MOST_TRANSFER_SECONDS


@dataclass
class Mailbox:
    """One client's rows, as their numbers here by their ids there, and the results that wait for it.

    `returned` are the ids of rows that it gets back unbegun. `turned_away` says that some came too late.
    `waits` has the seconds for which each result's row waited here. `urgent` results wait for no company.
    Its last batch may be on its way up to `receiving_until`.
    """

    numbers: dict[int, int] = field(default_factory=dict)
    returned: list[int] = field(default_factory=list)
    turned_away: bool = False
    urgent: bool = False
    seen_at: float = 0.0
    receiving_until: float = 0.0
    results: Results = field(default_factory=Results.empty)
    waits: list[float] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def put(
        self, row_id: int, failure: Failure | None, payload: bytes | None, seconds: float, wait: float
    ) -> None:
        ids, failures, payloads, durations = self.results
        ids.append(row_id)
        failures.append(failure)
        payloads.append(payload)
        durations.append(seconds)
        self.waits.append(wait)

    def take_batch(self, unwanted: Collection[int]) -> tuple[Results, list[float]]:
        """The first results that are wanted, with their waits, up to the most that one call carries."""
        results, waits = self.results, self.waits
        self.results, self.waits = Results.empty(), []
        size = total_bytes(results.payloads)
        seconds = min(size / _SLOWEST_BYTES_PER_SECOND, MOST_TRANSFER_SECONDS)
        self.receiving_until = asyncio.get_running_loop().time() + seconds
        if not unwanted and size <= MOST_BATCH_BYTES:
            return results, waits
        taken, size = Mailbox(), 0
        for row_id, failure, payload, seconds, wait in zip(*results, waits, strict=True):
            wanted = row_id not in unwanted
            size += len(payload) if wanted and payload else 0
            goes = wanted and (size <= MOST_BATCH_BYTES or not taken.waits)
            (taken if goes else self).put(row_id, failure, payload, seconds, wait)
        return taken.results, taken.waits

    def share_of(self, death: Death, begun: Container[int], executing: int) -> Death:
        """The death as this client is told of it: with the ids of its rows that had begun, by their numbers."""
        started = frozenset(row_id for row_id, number in self.numbers.items() if number in begun)
        culprit = next((row_id for row_id, number in self.numbers.items() if number == executing), None)
        return replace(death, started=started, culprit=culprit)

    async def await_news(self, seconds: float) -> None:
        self.news.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self.news.set)
        await self.news.wait()
        timer.cancel()

    @property
    def is_empty(self) -> bool:
        return not (self.numbers or self.returned or self.turned_away or self.results.ids)


@dataclass
class _User:
    """The lowest priority of a client's rows, when it was last seen with any, and the rival that it was told of."""

    priority: float
    busy_at: float
    told: float | None = None


class Mailboxes(dict[str, Mailbox]):
    """By client."""

    def __init__(self) -> None:
        self._users: dict[str, _User] = {}

    def note_rows(self, client: str, rows: Rows) -> None:
        """Before they are put in. Other clients have to learn of a new rival, to send their rows ahead."""
        priority, mailbox = min(rows.priorities, default=0), self[client]
        user = self._users.setdefault(client, _User(math.inf, 0))
        user.busy_at = mailbox.seen_at
        if priority < user.priority or (priority > user.priority and not mailbox.numbers):
            user.priority = priority
            for other, theirs in self.items():
                if self.has_new_rival(other):
                    theirs.news.set()

    def has_new_rival(self, client: str) -> bool:
        return client in self._users and self._users[client].told != self._rival(client)

    def tell_rival(self, client: str) -> float | None:
        """The lowest priority of the other clients that use the replica, if any do."""
        rival = self._rival(client)
        if client in self._users:
            self._users[client].told = rival
        return rival

    def _rival(self, client: str) -> float | None:
        if len(self._users) < 2:
            return None
        now = asyncio.get_running_loop().time()
        for other, user in list(self._users.items()):
            if other == client or (other in self and self[other].numbers):
                user.busy_at = now
            elif now - user.busy_at > _RIVAL_SECONDS:
                del self._users[other]
        return min((user.priority for other, user in self._users.items() if other != client), default=None)

    def open(self, client: str) -> Mailbox:
        if client not in self:
            self[client] = Mailbox()
        self[client].seen_at = asyncio.get_running_loop().time()
        return self[client]

    def ring_all(self) -> None:
        for mailbox in self.values():
            mailbox.news.set()

    def are_being_fetched(self) -> bool:
        """Whether a client may still be receiving its last batch."""
        now = asyncio.get_running_loop().time()
        return any(now < box.receiving_until for box in self.values())

    def of_the_absent(self, seconds: float) -> list[int]:
        """The numbers of the rows whose clients have been silent for this long."""
        now = asyncio.get_running_loop().time()
        absent = (box for box in self.values() if now - max(box.seen_at, box.receiving_until) > seconds)
        return [number for box in absent for number in box.numbers.values()]

    def loads(self) -> dict[str, int]:
        return {client: len(box.numbers) for client, box in self.items() if box.numbers}
