"""Notes from verl's actors to its trainer, as tags in a partition of their own in its TransferQueue.

verl logs what a sample raises and goes on, so an exception never reaches the trainer. The tags do, as its replay
buffer reads those of every partition at each poll.
"""

import asyncio
import logging
import threading
import uuid
from collections.abc import Mapping
from typing import Any

from shardgym.outcome import Failure

logger = logging.getLogger(__name__)

PARTITION = "shardgym"
_CALL_SECONDS = 30.0
_SHOWN_SECONDS = 6.0  # Three of verl's polls.
_MESSAGE_CHARACTERS = 300
_showing = threading.Lock()


async def end_the_run(error: Exception) -> None:
    """The replay buffer raises for a prompt whose status it does not know, and quotes that status.

    The note is taken back, as asynchronous trainers save the queue in their checkpoints. A trainer that was busy
    meanwhile sees that of a later sample.
    """
    if not _showing.acquire(blocking=False):
        return
    try:
        key, status = uuid.uuid4().hex, f"shardgym has ended the run. {type(error).__name__}: {error}"
        if await _call("async_kv_put", key=key, tag={"is_prompt": True, "global_steps": 0, "status": status}):
            await asyncio.sleep(_SHOWN_SECONDS)
            await _call("async_kv_clear", keys=[key])
    finally:
        _showing.release()


async def count(failure: Failure) -> None:
    """Only for our sampler, as nobody else would clear the note."""
    tag = {"kind": failure.kind, "message": failure.message[:_MESSAGE_CHARACTERS]}
    await _call("async_kv_put", key=uuid.uuid4().hex, tag=tag)


def failures_in(tags: Mapping[str, Mapping[str, Any]]) -> dict[str, Failure]:
    """By key. A note that is still being written has no kind yet."""
    return {key: Failure(tag["kind"], tag["message"]) for key, tag in tags.items() if "kind" in tag}


async def _call(function: str, **arguments: Any) -> bool:
    try:
        import transfer_queue  # type: ignore[import-not-found]

        async with asyncio.timeout(_CALL_SECONDS):
            await getattr(transfer_queue, function)(partition_id=PARTITION, **arguments)
    except Exception as error:  # The sample's own error matters more.
        logger.warning("verl's TransferQueue did not take a note for the trainer: %r", error)
        return False
    return True
