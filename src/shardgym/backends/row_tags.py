"""What the code that works for a row, or for a call of an episode, knows of it."""

import contextvars
from typing import Protocol

from shardgym.outcome import id_of


class Wait(Protocol):
    """Something outside the worker that a row waits for. Each method gives a sentence for its timeout."""

    def describe(self) -> str: ...

    async def inquire(self) -> str:
        """A closer account, which may take asking others. The caller bounds the time."""


class RowTag:
    """`key` is 0 once the row has ended, as a task that it has started may live on, and work for others."""

    __slots__ = ("key", "waits")

    def __init__(self, key: int = 0) -> None:
        self.key = key
        self.waits: tuple[Wait, ...] = ()

    @property
    def id(self) -> str:
        return id_of(key) if (key := self.key) else ""


# Set in a row's task, and so inherited by the tasks that the row starts.
TAG: contextvars.ContextVar[RowTag | None] = contextvars.ContextVar("row_tag", default=None)
