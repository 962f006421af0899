"""A few words of memory shared by a replica's actor and its worker.

They tell the actor what the worker is doing even when the worker is stuck, or dead. Rows are numbered
from 1, and start in that order, but for those that the worker announces with `Overtook`.
"""

import mmap

EXECUTING = 0  # The row whose code runs at this instant, or 0.
STARTED = 1  # The last row that has begun in order.
INTERRUPT = 2  # The row that the interrupt signal is meant for.
HELD_UNTIL = 3  # When work outside any row must end, in ms of the loop's clock, or 0.
SIZE_BYTES = 32


def open_shared_state(fd: int = -1) -> memoryview:
    return memoryview(mmap.mmap(fd, SIZE_BYTES)).cast("q")
