"""A few words of memory shared by a replica's actor and its worker.

They tell the actor what the worker is doing even when the worker is stuck, or dead. Rows are numbered
from 1, and start in that order, but for those that the worker announces with `Overtook`.
"""

import mmap
import signal

INTERRUPT_SIGNAL = signal.SIGRTMIN + 3

EXECUTING = 0  # The row whose code runs at this instant, or 0.
STARTED = 1  # The last row that has begun in order.
INTERRUPT = 2  # The row that the interrupt signal is meant for.
HELD_UNTIL = 3  # When work outside any row must end, in ms of the loop's clock, or 0.
CALLS_DUE = 4  # While calls of episodes run: when the worker is frozen, unless it moves this on. As above.
CALLS_SERVED = 5  # The calls of episodes that have passed, other than those that only prepare one.
REVIEWED = 6  # From the actor: whether models or services are in play, so that it must see each call's end.
OUTAGE = 7  # From the actor: whether a gated service is down.
PAUSED = 8  # From the actor: whether deadlines stand still for a pause.
TICKS = 9  # Counts up while calls of episodes run, unless one of them holds the GIL.
DRAINING = 10  # From the actor: whether new episodes are turned away.
EPISODES = 11  # How many are open.
MOST_EPISODES = 12
VECTOR_ENVS = 13  # How many have envs here.
LOCATE = 14  # The row whose stack the interrupt signal asks for.
CALL_KEYS = 15  # From here on, in no order: the key of each call of an episode that lacks its answer, or 0.
MOST_CALL_KEYS = 4096
SIZE_BYTES = 8 * (CALL_KEYS + MOST_CALL_KEYS)
# The calls of episodes are numbered from here, and take a row's place in `EXECUTING` and `INTERRUPT`.
FIRST_CALL = 2**62


def open_shared_state(fd: int = -1) -> memoryview:
    return memoryview(mmap.mmap(fd, SIZE_BYTES)).cast("q")
