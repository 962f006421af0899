"""Asking each NeMo Gym environment for its own metrics over a whole output."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardgym.backends.base import Aggregation
from shardgym.backends.nemo_gym import spec as gym_spec
from shardgym.backends.nemo_gym.aggregation import stripped
from shardgym.cli.output_meta import metrics_path, replacing
from shardgym.cli.output_reader import StoredOutput
from shardgym.cli.records import gym_numbers, plain, route_of
from shardgym.config.plan import ShardPlan
from shardgym.errors import ShardGymError
from shardgym.outcome import Failure
from shardgym.shards.shard_set import ShardSet
from shardgym.shipping import MOST_VALUE_BYTES

METRICS_SECONDS = 600.0
_MOST_BYTES = MOST_VALUE_BYTES - 2**20
_TOO_LARGE = (
    f"Even without transcripts its results are over {_MOST_BYTES // 2**20} MiB. Use `shardgym show --export gym` "
    "and Gym's own tools, and set disable_aggregation: true."
)


def routes_to_aggregate(plan: ShardPlan, shards: Mapping[str, str | None]) -> dict[str, str]:
    """Those of these routes, each given with its shard, that are NeMo Gym's."""
    asked = {
        shard.name
        for shard in plan.shards
        if shard.backend == gym_spec.NAME and not shard.config.get("disable_aggregation")
    }
    return {route: shard for route, shard in shards.items() if shard is not None and shard in asked}


def aggregate(
    gym: ShardSet, output: Path, routes: Mapping[str, str], seconds: float, known: Mapping[str, Any]
) -> dict[str, Any]:
    """Writes Gym's answers beside the output. Returns for each route its `key_metrics`, or its `failure`.

    A route whose metrics are `known`, and still stored, is not asked again.
    """
    entries = {route: entry for route, entry in _stored_entries(output).items() if route in known}
    found: dict[str, Any] = {route: known[route] for route in entries}
    routes = {route: shard for route, shard in routes.items() if route not in found}
    results, failed = _read_results(output, routes)
    found |= {route: {"failure": _TOO_LARGE} for route in routes if route not in results}
    counts = {route: len(own) for route, own in results.items()}
    # In the order of row and repeat, as some metrics read a row's repeats by position.
    asked = [
        Aggregation(routes[route], route, b"[%b]" % b",".join(text for _, text in sorted(results.pop(route))))
        for route in counts
    ]
    for outcome in gym.run_rollouts(asked, timeout=seconds, deadline=seconds):
        route = asked[outcome.index].route
        if outcome.failure is not None:
            found[route] = {"failure": _explained(outcome.failure, seconds)}
            continue
        entries[route] = plain(outcome.value)
        key_metrics = entries[route]["key_metrics"]
        found[route] = {"rollouts": counts[route], "failed": failed[route], "key_metrics": key_metrics}
    try:
        with replacing(metrics_path(output)) as file:
            file.write(json.dumps([entries[route] for route in sorted(entries)], indent=2).encode() + b"\n")
    except ShardGymError as error:
        found |= {route: {"failure": str(error)} for route in entries if route in routes}
    return found


def _stored_entries(output: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return {each["agent_ref"]["name"]: each for each in json.loads(metrics_path(output).read_bytes())}
    return {}


def _read_results(
    output: Path, routes: Mapping[str, str]
) -> tuple[dict[str, list[tuple[int, bytes]]], Counter[str]]:
    """Each value's index and JSON, for the routes that are not too large; and the count of failures.

    No failure is sent, not even a masked one: an environment's own aggregation may not know the mask.
    """
    results: defaultdict[str, list[tuple[int, bytes]]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    for _, record in StoredOutput(output).records():
        if (route := route_of(record)) not in routes or sizes[route] > _MOST_BYTES:
            continue
        if not record["ok"] or not isinstance(record["value"], dict):
            failed[route] += 1
            continue
        text = json.dumps(stripped(record["value"]) | gym_numbers(record)).encode()
        results[route].append((record["index"], text))
        sizes[route] += len(text) + 1
    return {route: results[route] for route in routes if sizes[route] <= _MOST_BYTES}, failed


def _explained(failure: Failure, seconds: float) -> str:
    if failure.kind == "timeout":
        return f"No answer to /aggregate_metrics within {seconds:g} s. Raise --metrics-timeout."
    return str(failure)
