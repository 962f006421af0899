"""Gym's `/run` call: what is sent for a row, and what its answer means."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.backends.models import read_refusal
from shardgym.backends.nemo_gym.inventory import Route
from shardgym.backends.nemo_gym.numbering import ROLLOUT, ROLLOUT_ID, TASK
from shardgym.outcome import Failure

_IDENTITY = (TASK, ROLLOUT, ROLLOUT_ID, "_ng_attempt_index", "agent_ref", "task_source", "skills_ref")
_MOST_CHARACTERS = 4000
_QUOTED = re.compile(r"Hit an exception in (\S+) calling an inner server: (b'.*'|b\".*\")", re.DOTALL)


def is_task(row: Mapping[str, Any]) -> bool:
    """Whether the row is a materialized task, which an environment server takes as an episode."""
    return row.get("task_input") is not None and isinstance(row.get("task_id"), Mapping)


def prepared(row: dict[str, Any], route: Route, create_params: Mapping[str, Any]) -> dict[str, Any]:
    """Change our copy of a row as Gym's collector would, and return what is sent for it."""
    if is_task(row):
        rollout_id = row.get(ROLLOUT_ID) or f"{row.get(TASK)}-{row[ROLLOUT]}"
        return {
            "episode_id": {"rollout_id": rollout_id, "attempt": row.get("_ng_attempt_index", 0)},
            "task": {"task_id": row["task_id"], "task_input": row["task_input"]},
        }
    named = row["agent_ref"].get("name") if isinstance(row.get("agent_ref"), Mapping) else None
    if route.agent is not None and named != route.agent:
        row["agent_ref"] = {"name": route.agent}
    if create_params and isinstance(row.get("responses_create_params"), Mapping):
        row["responses_create_params"] = {**row["responses_create_params"], **create_params}
    return row


def task_data(row: Mapping[str, Any]) -> dict[str, Any]:
    """A task's own fields, which Gym takes inside `task_data` or beside it."""
    fields = dict(row["task_input"])
    fields.pop("responses_create_params", None)
    return {**(fields.pop("task_data", None) or {}), **fields}


def flattened(row: dict[str, Any], route: Route, create_params: Mapping[str, Any]) -> dict[str, Any]:
    """Our copy of a row, as an agent or an environment server would send it to the resources server."""
    if not is_task(row):
        return prepared(row, route, create_params)
    return {**task_data(row), "responses_create_params": row["task_input"].get("responses_create_params")}


def create_params(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Raises `RowFailedError` for a row with no prompt, which every resources server refuses."""
    if not isinstance(params := fields.get("responses_create_params"), Mapping):
        message = 'The row has no prompt. Give it "responses_create_params": {"input": [its messages]}.'
        raise RowFailedError(Failure("error", message, "ValueError"))
    return params


def identity(row: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that Gym's collector copies from a row to its result."""
    return {key: row[key] for key in _IDENTITY if row.get(key) is not None}


def result_of(row: Mapping[str, Any], route: Route, answer: Any) -> Any:
    """The row's result. Raises `RowFailedError` for a failure that Gym reports with status 200."""
    if not isinstance(answer, dict):
        return answer
    if is_task(row) and "episode_id" in answer:
        if failure := answer.get("failure"):
            message = str(failure.get("failure_reason"))
            raise RowFailedError(Failure("error", message, failure.get("failure_kind"), result=answer))
        if not isinstance(answer.get("result"), dict):
            message = "The environment server answered with neither a failure nor a result."
            raise RowFailedError(Failure("error", message, "ValueError", result=answer))
        answer = answer["result"] | {"_ng_task_id": answer.get("task_id")}
    if route.environment is not None:
        answer["_ng_environment_server"], answer["_ng_result_type"] = route.environment
    answer.update(identity(row))
    return answer


def http_failure(route: str, status: int, body: bytes) -> Failure:
    """A model's own status and text, if its refusal is the cause."""
    text = error_text(body)
    if refusal := read_refusal(text):
        model, status, text = refusal
        return Failure(
            "error", f"A request of {model} failed: {text[:_MOST_CHARACTERS]}", "HTTPError", None, status
        )
    return Failure(
        "error", f"{route} answered {status}: {text[:_MOST_CHARACTERS]}", "HTTPError", None, status
    )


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
