"""Gym's `/run` call: what is sent for a row, and what its answer means."""

import ast
import contextlib
import json
import re
import uuid
from collections.abc import Mapping
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.outcome import Failure

_QUOTED = re.compile(r"Hit an exception in (\S+) calling an inner server: (b'.*'|b\".*\")", re.DOTALL)


def is_task(row: Mapping[str, Any]) -> bool:
    """Whether the row is a materialized task, which an environment server takes as an episode."""
    return "task_input" in row and isinstance(row.get("task_id"), Mapping)


def request_body(row: Any, agent: str | None) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise TypeError(f"A NeMo Gym row is a mapping, not {type(row).__name__}.")
    if not is_task(row):
        named = isinstance(row.get("agent_ref"), Mapping) and row["agent_ref"].get("name")
        return dict(row) if named or agent is None else {**row, "agent_ref": {"name": agent}}
    indices = (row.get("_ng_task_index"), row.get("_ng_rollout_index"))
    rollout_id = row.get("_ng_rollout_id") or (
        uuid.uuid4().hex if None in indices else "{}-{}".format(*indices)
    )
    return {
        "episode_id": {"rollout_id": rollout_id, "attempt": row.get("_ng_attempt_index", 0)},
        "task": {"task_id": row["task_id"], "task_input": row["task_input"]},
    }


def result_of(row: Mapping[str, Any], answer: Any) -> Any:
    """The row's result. Raises `RowFailedError` for a failure that Gym reports with status 200."""
    if not isinstance(answer, dict):
        return answer
    if is_task(row) and "episode_id" in answer:
        if failure := answer.get("failure"):
            message = str(failure.get("failure_reason"))
            raise RowFailedError(Failure("error", message, failure.get("failure_kind"), result=answer))
        return answer.get("result")
    return answer


def error_text(body: bytes) -> str:
    """An error's body. Each server on the way has quoted it once more; this gives the way, then the text."""
    servers: list[str] = []
    text = body.decode(errors="replace")
    with contextlib.suppress(ValueError, SyntaxError):
        while isinstance(inner := json.loads(text), str):
            text = inner
            if not (found := _QUOTED.fullmatch(inner)):
                break
            text = ast.literal_eval(found[2]).decode(errors="replace")
            servers.append(found[1].rpartition("___")[2])
    if not servers:
        return text
    way = " -> ".join(dict.fromkeys(servers))
    return f"a request of {way} failed: {text or 'no text came; its log has the status'}"
