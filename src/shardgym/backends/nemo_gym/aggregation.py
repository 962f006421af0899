"""Gym's `/aggregate_metrics` call: what its collector sends of each result, and keeps of the answer."""

from collections.abc import Mapping
from typing import Any

from shardgym.backends.base import RowFailedError
from shardgym.backends.nemo_gym.inventory import Route
from shardgym.outcome import Failure

PATH = "/aggregate_metrics"
SERVER_STAMP = "_ng_environment_server"

_HEAVY = (
    "response",
    "responses_create_params",
    "ng_agent_observations",
    "ng_model_call_capture",
    "ng_trajectory",
)
_KEPT_OF_RESPONSE = ("usage", "incomplete_details")


def stripped(result: Mapping[str, Any]) -> dict[str, Any]:
    """A result without its prompt, its transcript and its captures."""
    light = {key: value for key, value in result.items() if key not in _HEAVY}
    if isinstance(response := result.get("response"), Mapping) and (
        kept := {key: response[key] for key in _KEPT_OF_RESPONSE if response.get(key) is not None}
    ):
        light["response"] = kept
    return light


def entry_of(name: str, route: Route, answer: Any) -> dict[str, Any]:
    """One entry of the file of aggregate metrics that Gym's collector writes. Raises `RowFailedError`."""
    if not isinstance(answer, dict) or not isinstance(answer.get("key_metrics"), dict):
        message = f"{name} answered {answer!r:.200}, with no key_metrics. Correct its aggregate_metrics."
        raise RowFailedError(Failure("error", message, "ValueError"))
    stamp = {} if route.environment is None else {SERVER_STAMP: route.environment[0]}
    return {"agent_ref": {"name": name}, **stamp, **{k: v for k, v in answer.items() if v is not None}}
