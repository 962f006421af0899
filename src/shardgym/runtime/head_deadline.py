"""Holding the questions of a placement to its deadline, although the head does not answer."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from shardgym.cluster.head import LEAST_SILENCE_SECONDS, SilentHeadError, patience
from shardgym.cluster.protocol import Cluster, Purpose, Request
from shardgym.cluster.silence import answer_within
from shardgym.placement.resources import Node

T = TypeVar("T")


class HeadDeadline:
    """The placing half of a `Cluster`. A call raises `SilentHeadError` rather than outlast `deadline`.

    A reservation that the head grants too late is released with the cluster's session.
    """

    def __init__(self, cluster: Cluster, deadline: float) -> None:
        self._cluster = cluster
        self._deadline = deadline

    async def _in_time(self, question: Awaitable[T]) -> T:
        seconds = patience(max(self._deadline - asyncio.get_running_loop().time(), LEAST_SILENCE_SECONDS))
        return await answer_within(seconds, question, lambda: SilentHeadError.after(seconds))

    async def nodes(self) -> list[Node]:
        return await self._in_time(self._cluster.nodes())

    async def autoscales(self) -> bool:
        return await self._in_time(self._cluster.autoscales())

    async def reserve(self, requests: Sequence[Request], strategy: str, purpose: Purpose) -> Any:
        return await self._in_time(self._cluster.reserve(requests, strategy, purpose))

    async def locate(self, reservation: Any) -> list[str | None]:
        return await self._in_time(self._cluster.locate(reservation))

    async def release(self, reservation: Any) -> None:
        await self._cluster.release(reservation)
