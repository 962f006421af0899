"""Blocking questions to the connected Ray."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.runtime_env import RuntimeEnv

from shardgym.cluster.protocol import RuntimeEnvError
from shardgym.cluster.ray import private
from shardgym.placement.resources import Node, Resources

# Ray sets this label on nodes that an autoscaler or KubeRay started.
_NODE_GROUP_LABEL = "ray.io/node-group"


def live_nodes() -> list[Node]:
    free = private.free_by_node()
    return [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
            total=Resources.from_ray(node["Resources"]),
            free=Resources.from_ray(free.get(node["NodeID"], node["Resources"])),
            labels=node.get("Labels", {}),
            host=node["NodeManagerHostname"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def bundle_nodes(group: Any) -> list[str | None]:
    """The node of each bundle of a placement group; None for one that has no place now."""
    table = ray.util.placement_group_table(group)
    placed = table["bundles_to_node_id"] if table.get("state") in ("CREATED", "RESCHEDULING") else {}
    return [placed.get(index) or None for index in range(group.bundle_count)]


def autoscales() -> bool:
    if private.has_cluster_config():
        return True
    if any(_NODE_GROUP_LABEL in node.get("Labels", {}) for node in ray.nodes()):
        return True
    # The first autoscaler reports on every cluster, but calls the nodes of a fixed one `node_<id>`.
    return any(not name.startswith("node_") for name in private.autoscaler_node_types())


def checked_runtime_env(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    try:
        RuntimeEnv(**runtime_env)
    except (TypeError, ValueError) as error:
        raise RuntimeEnvError(str(error)) from None
    for path in (runtime_env.get("working_dir"), *(runtime_env.get("py_modules") or ())):
        if path is not None and "://" not in str(path):
            raise RuntimeEnvError(
                f"{path!r} is local, and Ray uploads local code only for a whole job. Give a URI here, or "
                "pass it in ray.init(runtime_env=...)."
            )
    return dict(runtime_env)
