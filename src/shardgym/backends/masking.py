"""Results that say of themselves that they are no reward."""

from collections.abc import Mapping
from typing import Any

from shardgym.outcome import Failure, text_of


def mask_of(result: Any) -> Failure | None:
    """The `masked` failure for a result with NeMo Gym's flags, which any environment may set."""
    if type(result) is not dict and not isinstance(result, Mapping):
        return None
    older = result.get("instance_config")
    flagged = result.get("mask_sample") or (isinstance(older, dict) and older.get("mask_sample"))
    if not flagged and not result.get("_ng_failure_class"):
        return None
    kind = result.get("failure_kind") or result.get("_ng_failure_class")
    reason = result.get("failure_reason") or "the environment set mask_sample"
    return Failure("masked", text_of(reason), text_of(kind) if kind else None)
