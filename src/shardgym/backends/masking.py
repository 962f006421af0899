"""Results that say of themselves that they are no reward."""

import inspect
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.backends.models import read_refusal
from shardgym.outcome import Failure, is_reward, reward_mask, text_of


def mask_of(result: Any) -> Failure | None:
    """The `masked` failure for a result with NeMo Gym's flags, which any environment may set, or no real reward."""
    if type(result) is not dict and not isinstance(result, Mapping):
        return None
    older = result.get("instance_config")
    flagged = result.get("mask_sample") or (isinstance(older, dict) and older.get("mask_sample"))
    if not flagged and not result.get("_ng_failure_class") and not result.get("_ng_no_persist"):
        return reward_mask(result)
    kind = result.get("failure_kind") or result.get("_ng_failure_class")
    reason = result.get("failure_reason") or result.get("_ng_failure_message")
    message = text_of(reason or "the environment set mask_sample")
    refusal = read_refusal(message)
    return Failure("masked", message, text_of(kind) if kind else None, None, refusal[1] if refusal else None)


def as_score(result: Any) -> Any:
    """A verifier's result, or an awaitable of it. Raises `RowFailedError` unless it is a number or has one."""
    if inspect.isawaitable(result):
        return _awaited_score(result)
    if isinstance(result, Mapping):
        if is_reward(result.get("reward")) or mask_of(result):
            return result
    elif mask := reward_mask({"reward": (reward := getattr(result, "reward", result))}):
        raise RowFailedError(replace(mask, result=result))
    elif is_reward(reward):
        return result
    message = (
        f"verify returned {result!r:.200}. Return a number, or a dict with one as its `reward`, or raise."
    )
    raise RowFailedError(Failure("error", message, "InvalidReward", result=result))


async def _awaited_score(result: Awaitable[Any]) -> Any:
    return as_score(await result)
