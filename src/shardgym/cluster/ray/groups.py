"""Blocking calls on placement groups, and on plain actors in them."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardgym.cluster import head
from shardgym.cluster.protocol import Purpose
from shardgym.cluster.ray import private
from shardgym.cluster.ray.errors import translate
from shardgym.cluster.reply import SIGNAL_POLL_SECONDS
from shardgym.placement.resources import Resources

SHARD_GROUP_PREFIX = "shardgym-shards-"
_POOL_GROUP_PREFIX = "shardgym-pool-"
_OWNER_MARK = "-of-worker-"


@dataclass(frozen=True)
class PlacementGroupState:
    """A placement group that is not removed. A bundle's node is None while it has no place."""

    name: str
    strategy: str
    bundles: list[Resources]
    node_ids: list[str | None]

    @property
    def holds_shards(self) -> bool:
        return self.name.startswith(SHARD_GROUP_PREFIX)


def is_group(value: object) -> bool:
    return isinstance(value, PlacementGroup) and not value.is_empty


def group_id(group: Any) -> str:
    return str(group.id.hex())


def _read(row: Mapping[str, Any]) -> PlacementGroupState:
    order = sorted(row["bundles"])
    placed = row["bundles_to_node_id"] if row["state"] != "PENDING" else {}
    bundles = [Resources.from_ray(row["bundles"][index]) for index in order]
    return PlacementGroupState(
        row["name"], row["strategy"], bundles, [placed.get(index) or None for index in order]
    )


def live_groups() -> dict[str, PlacementGroupState]:
    """Every job's groups, by id."""
    table = ray.util.placement_group_table()
    return {key: _read(row) for key, row in table.items() if row["state"] != "REMOVED"}


def live_bundles(group: Any) -> list[dict[str, float]] | None:
    """All the resources of each bundle; None if the group is removed, or belongs to another cluster."""
    row = ray.util.placement_group_table(group)
    if not row or row["state"] == "REMOVED":
        return None
    return [dict(row["bundles"][index]) for index in sorted(row["bundles"])]


def new_name(purpose: Purpose) -> str:
    """A group that only this actor or task can use has its process in the name, for `remove_orphans`."""
    name = f"{SHARD_GROUP_PREFIX if purpose == 'shards' else _POOL_GROUP_PREFIX}{secrets.token_hex(8)}"
    if purpose != "caller" and private.is_actor_or_task():
        name += f"{_OWNER_MARK}{ray.get_runtime_context().get_worker_id()}"
    return name


def remove_orphans() -> None:
    """Remove the private groups of actors and tasks that were killed. Ray keeps them until the job ends."""
    owners = {
        key: group.name.partition(_OWNER_MARK)[2]
        for key, group in live_groups().items()
        if group.name.startswith((_POOL_GROUP_PREFIX, SHARD_GROUP_PREFIX)) and _OWNER_MARK in group.name
    }
    alive = private.live_worker_ids() if owners else ()
    for key, owner in owners.items():
        if owner not in alive:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def remove(group: Any) -> None:
    # With no Ray connected the group is gone already, and the call would start a cluster.
    if ray.is_initialized():
        head.tell(lambda: ray.util.remove_placement_group(group))


def is_actor_class(value: object) -> bool:
    return isinstance(value, ray.actor.ActorClass)


def actor_class(plain: type) -> Any:
    return ray.remote(plain)


def declared_resources(remote_class: Any) -> dict[str, float]:
    """What the class asks for in its `ray.remote(...)`."""
    options = private.declared_options(remote_class)
    named = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    asked = {**named, **(options.get("resources") or {})}
    return {name: amount for name, amount in asked.items() if amount is not None}


def start_actor(
    remote_class: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    need: Resources,
    group: Any = None,
    bundle: int = -1,
    capture_child_tasks: bool = False,
) -> Any:
    """Ask for an actor, without waiting for it. With no group it stays out of the caller's own, too."""
    if group is None:
        where = private.declared_options(remote_class).get("scheduling_strategy") or "DEFAULT"
    else:
        where = PlacementGroupSchedulingStrategy(group, bundle, capture_child_tasks)
    options = {"num_cpus": need.cpus, "memory": int(need.memory), "scheduling_strategy": where}
    return remote_class.options(**options).remote(*args, **kwargs)


def wait_until_built(actors: Sequence[Any], seconds: float) -> list[int]:
    """The positions of the actors that are still starting. Raises `ClusterError` once one has failed."""
    pending = {private.built(actor): position for position, actor in enumerate(actors)}
    deadline = time.monotonic() + seconds
    while pending and (left := deadline - time.monotonic()) > 0:
        done, _ = ray.wait(list(pending), num_returns=len(pending), timeout=min(left, SIGNAL_POLL_SECONDS))
        for reference in done:
            del pending[reference]
            try:
                ray.get(reference, timeout=seconds)
            except ray.exceptions.RayError as error:
                raise translate(error) from None
    return sorted(pending.values())


def actor_id(value: Any) -> str | None:
    """None for anything that is no actor handle."""
    return private.actor_id(value) if isinstance(value, ray.actor.ActorHandle) else None


def kill(actors: Sequence[Any]) -> None:
    if actors and ray.is_initialized():
        head.tell(lambda: [ray.kill(actor) for actor in actors])
