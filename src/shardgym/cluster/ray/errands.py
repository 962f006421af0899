"""Running one small function on given nodes of the connected Ray. Every call blocks."""

import functools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardgym.cluster import head
from shardgym.cluster.protocol import ClusterError
from shardgym.cluster.ray.errors import translate


@functools.cache
def _task(function: Callable[..., Any]) -> Any:
    # The node may have shardgym only in the runtime env of the job that is looked at.
    ray.cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return ray.remote(num_cpus=0, max_retries=0, enable_task_events=False)(function)


def run(
    function: Callable[..., Any], calls: Mapping[tuple[str, str], tuple[Any, ...]], seconds: float
) -> dict[tuple[str, str], Any]:
    """For each (node id, host), the result or a `ClusterError`. A dead node's host may have a new node."""
    hosts = {
        node["NodeID"]: node["NodeManagerHostname"] for node in head.ask(ray.nodes, seconds) if node["Alive"]
    }
    by_host = {host: node_id for node_id, host in hosts.items()}
    answers: dict[tuple[str, str], Any] = {}
    pending = {}
    for place, arguments in calls.items():
        if node_id := place[0] if place[0] in hosts else by_host.get(place[1]):
            where = NodeAffinitySchedulingStrategy(node_id, soft=False)
            pending[place] = _task(function).options(scheduling_strategy=where).remote(*arguments)
        else:
            answers[place] = ClusterError("it is no longer a node of the cluster")
    deadline = time.monotonic() + seconds
    for place, reference in pending.items():
        try:
            answers[place] = ray.get(reference, timeout=max(deadline - time.monotonic(), 0.1))
        except ray.exceptions.GetTimeoutError:
            ray.cancel(reference, force=True)
            answers[place] = ClusterError(f"it has not answered for {seconds:g} s")
        except ray.exceptions.RayError as error:
            answers[place] = translate(error)
    return answers
