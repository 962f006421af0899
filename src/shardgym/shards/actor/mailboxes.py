"""What waits in a replica's actor for each client, and the call that fetches it."""

import asyncio
from dataclasses import dataclass, field

from shardgym.shards.messages import Results


@dataclass
class Mailbox:
    """One client's rows, as their numbers here by their ids there, and the results that wait for it.

    `returned` are the ids of rows that it gets back unbegun. `turned_away` says that some came too late.
    """

    numbers: dict[int, int] = field(default_factory=dict)
    returned: list[int] = field(default_factory=list)
    turned_away: bool = False
    seen_at: float = 0.0
    results: Results = field(default_factory=Results.empty)
    news: asyncio.Event = field(default_factory=asyncio.Event)

    async def await_news(self, seconds: float) -> None:
        self.news.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self.news.set)
        await self.news.wait()
        timer.cancel()

    @property
    def is_empty(self) -> bool:
        return not (self.numbers or self.returned or self.turned_away or self.results.ids)


class Mailboxes(dict[str, Mailbox]):
    """By client."""

    def open(self, client: str) -> Mailbox:
        if client not in self:
            self[client] = Mailbox()
        self[client].seen_at = asyncio.get_running_loop().time()
        return self[client]

    def ring_all(self) -> None:
        for mailbox in self.values():
            mailbox.news.set()

    def loads(self) -> dict[str, int]:
        return {client: len(box.numbers) for client, box in self.items() if box.numbers}
