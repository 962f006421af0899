"""Calling an actor without trusting Ray to notice that it is gone."""

import asyncio
from collections.abc import Callable
from typing import Any

from shardgym.cluster.protocol import ActorSilentError, ActorUnreachableError, Cluster, ClusterError
from shardgym.cluster.silence import BEATS, answer_within

# One call carries no more than this each way, unless a single row, group or result is larger.
MOST_BATCH_BYTES = 16 * 2**20
# Ray shows no progress of a transfer. While both ends answer, one gets this long.
MOST_TRANSFER_SECONDS = 900.0
# A host that is cut off is waited for this many times as long as a silent actor.
CUT_PATIENCE = 2
# A long poll has returned by then, so most calls are never looked into.
_QUIET_BEATS = BEATS // 2
# However a link comes and goes, a call ends after this many.
_MOST_BEATS = 10 * BEATS


async def ask(
    cluster: Cluster,
    actor: Any,
    silence_seconds: float,
    method: str,
    *args: Any,
    on_cut: Callable[[], object] = bool,
) -> Any:
    """The method's result. Raises `ClusterError`, also if there is no answer for `silence_seconds`.

    A transfer is not silence, and nor is a short cut of the link to the actor's host, which `on_cut` is told of.
    """
    loop = asyncio.get_running_loop()
    inquiry: asyncio.Task[ClusterError] | None = None

    def inquire() -> None:
        nonlocal inquiry
        inquiry = loop.create_task(_until_lost(cluster, actor, silence_seconds, on_cut))
        inquiry.add_done_callback(give_up)

    def give_up(_: object) -> None:
        if not timer.cancelled():  # The call is still open.
            deadline.reschedule(loop.time())

    timer = loop.call_later(silence_seconds * _QUIET_BEATS / BEATS, inquire)
    try:
        async with asyncio.timeout(None) as deadline:
            return await cluster.call(actor, method, *args)
    except TimeoutError:
        if deadline.expired() and inquiry is not None:
            raise inquiry.result() from None
        raise
    finally:
        timer.cancel()
        if inquiry is not None:
            inquiry.cancel()


async def _until_lost(
    cluster: Cluster, actor: Any, silence_seconds: float, on_cut: Callable[[], object]
) -> ClusterError:
    """Time is counted in beats, so that a stall of this process is one beat, however long it lasts."""
    loop, beat = asyncio.get_running_loop(), silence_seconds / BEATS
    left, silent, cut, carried = BEATS - _QUIET_BEATS, _QUIET_BEATS, 0, 0.0
    was_cut = False
    while left and silent < _MOST_BEATS:
        ends_at = loop.time() + beat
        delay = await cluster.delay(actor, beat)
        await asyncio.sleep(ends_at - loop.time())
        left, silent, cut = left - 1, silent + 1, (cut + 1) * (delay == "cut")
        if delay == "transfer":
            if (carried := carried + beat) > MOST_TRANSFER_SECONDS:
                return ActorUnreachableError(f"a transfer has not ended within {MOST_TRANSFER_SECONDS:g} s")
            left, silent = BEATS, 0
        elif cut + _QUIET_BEATS > CUT_PATIENCE * BEATS:  # One more, as the call may be older than the cut.
            return ActorUnreachableError(f"its host has not answered for {silent * beat:g} s")
        elif cut:  # Once the link is back, TCP may wait as long again before it resends.
            left, was_cut = silent + BEATS, True
            on_cut()
    kind = ActorUnreachableError if was_cut else ActorSilentError
    return kind(f"it has not answered for {silent * beat:g} s")


async def ask_briefly(cluster: Cluster, actor: Any, seconds: float, method: str, *args: Any) -> Any:
    """As `ask`, for a teardown: it waits neither for a transfer nor for a cut link."""
    return await answer_within(
        seconds,
        cluster.call(actor, method, *args),
        lambda: ActorUnreachableError(f"it has not answered for {seconds:g} s"),
    )
