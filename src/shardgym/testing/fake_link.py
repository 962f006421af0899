"""The link between the caller and one of the fake's nodes."""

import asyncio
import math


class Link:
    def __init__(self) -> None:
        self.bytes_per_second = math.inf
        self._cuts = 0
        self._whole = asyncio.Event()

    @property
    def is_cut(self) -> bool:
        return self._cuts > 0

    @property
    def is_perfect(self) -> bool:
        return not self._cuts and self.bytes_per_second == math.inf

    def cut(self) -> None:
        self._cuts += 1
        self._whole.clear()

    def heal(self) -> None:
        """Undo one cut."""
        self._cuts -= 1
        if not self._cuts:
            self._whole.set()

    async def carry(self, size_bytes: int) -> None:
        await asyncio.sleep(size_bytes / self.bytes_per_second)
        while self._cuts:
            await self._whole.wait()
