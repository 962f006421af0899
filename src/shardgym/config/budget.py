"""The start-up budget: our `spinup_timeout`, and the limits that a config gives NeMo Gym for the same wait."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardgym.config.plan import ShardPlan

DEFAULT_SPINUP_SECONDS = 1800.0
#: What stands for Gym's wait without a limit, as ours all have one.
UNLIMITED_SECONDS = 86_400.0
SERVERS_KEY = "server_spinup_timeout_seconds"
MODELS_KEY = "model_endpoint_readiness_timeout_seconds"
AS_SECONDS = "Give it as a number of seconds, such as 7200."


def _seconds(value: Any) -> float | None:
    """Gym takes a text too, as `${oc.env:...}` gives one."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not math.isnan(seconds := float(value)):
            return seconds
    return None


def is_no_number(value: Any) -> bool:
    """Of a limit that is set. What is left for Gym to interpolate is judged once it has."""
    return value is not None and _seconds(value) is None and "${" not in str(value)


def gym_limits(config: Mapping[str, Any]) -> dict[str, float]:
    """Those that are set. At 0 or below, Gym waits for its servers for ever, and for models not at all."""
    limits = {}
    for key in (SERVERS_KEY, MODELS_KEY):
        if (seconds := _seconds(config.get(key))) is not None:
            endless = seconds == math.inf or (key == SERVERS_KEY and seconds <= 0)
            limits[key] = UNLIMITED_SECONDS if endless else max(seconds, 0.0)
    return limits


def gate_seconds(plan: ShardPlan) -> float:
    """What an unsharded block's readiness gate adds to its budget."""
    readiness = None if plan.sharded else plan.shards[0].readiness
    return readiness.timeout_seconds if readiness else 0.0


def extended(plan: ShardPlan, limits: Mapping[str, float]) -> ShardPlan:
    """The plan with time for these limits of Gym's, unless the user has set its `spinup_timeout`."""
    if plan.spinup_is_set:
        return plan
    needs = [
        seconds + (gate_seconds(plan) if key == SERVERS_KEY else 0)
        for key, seconds in limits.items()
        if seconds > DEFAULT_SPINUP_SECONDS
    ]
    return replace(plan, spinup_timeout=max([plan.spinup_timeout, *needs]))


def undercut(plan: ShardPlan, limits: Mapping[str, float]) -> list[str]:
    """A warning, with its remedy, for each of these limits that the budget would end early."""
    return [
        f"{plan.key('spinup_timeout')} ({plan.spinup_timeout:g} s) ends the start before Gym's {key} "
        f"({seconds:g} s) would. Raise it, or remove it so that Gym's limit holds."
        for key, seconds in limits.items()
        if plan.spinup_is_set and seconds > plan.spinup_timeout
    ]


def budget_name(plan: ShardPlan) -> str:
    """The budget in an error's words. An unsharded block has no `spinup_timeout` to speak of."""
    return f"{'spinup_timeout' if plan.sharded else 'the start-up budget'} ({plan.spinup_timeout:g} s)"


def how_to_raise(plan: ShardPlan) -> str:
    if plan.sharded:
        return f"Raise {plan.key('spinup_timeout')}"
    return f"Set {plan.key(SERVERS_KEY)} above {plan.spinup_timeout - gate_seconds(plan):g}"
