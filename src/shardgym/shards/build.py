"""From a config to running shards."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from shardgym.checks.startup import check_before_start
from shardgym.cluster.protocol import Cluster, ClusterError
from shardgym.config.dry_run import for_dry_run
from shardgym.config.parsing import ConfigLike, parse_shard_plan
from shardgym.config.plan import ShardPlan
from shardgym.config.readiness import policy_urls
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.placement.packing import total_need
from shardgym.placement.replicas import ReplicaLayout, demands_of, lay_out
from shardgym.placement.resources import Node, Resources
from shardgym.shards.announcing import announce
from shardgym.shards.control import setup_errors
from shardgym.shards.control.assignments import assign
from shardgym.shards.control.replica_table import ReplicaRecord, ReplicaStatus
from shardgym.shards.control.supervisor import ShardSupervisor
from shardgym.shards.dispatch.records import QueueSettings
from shardgym.shards.holders import OwnedShardSet
from shardgym.shards.shard_set import Blueprint, ShardSet

if TYPE_CHECKING:
    from shardgym.cluster.embedded.connecting import ClusterUse

logger = logging.getLogger(__name__)


def build_sharded_gym_actors(
    cfg: ConfigLike,
    *,
    base_urls: Iterable[str | None] | str | None = None,
    model_name: str | None = None,
    postprocess: Callable[[Any, Any], Any] | None = None,
    cluster: Cluster | None = None,
    on_progress: Callable[[ReplicaStatus], None] | None = None,
) -> ShardSet:
    """Place and start every shard, and return once all of them serve.

    `base_urls` and `model_name` fill Gym's `policy_base_url` and `policy_model_name`. `postprocess(row,
    result)` runs in the replicas, and gives each outcome's value. `on_progress` is called from another
    thread with each change of a replica's status, and must not block. `cluster` is for a `FakeCluster`.
    Under Gym's `dry_run` it builds the venvs, logs that, and returns shards that are already shut down.

    Raises `ShardConfigError` before Ray is touched, or `ShardSetupError` after all has been torn down.
    """
    plan = with_policy(parse_shard_plan(cfg), base_urls, model_name)
    if postprocess is not None and not callable(postprocess):
        raise ShardConfigError(
            f"postprocess must be a function of (row, result), not {type(postprocess).__name__}."
        )
    dry_plan = for_dry_run(plan)
    plan = dry_plan or plan
    check_before_start(plan, cfg)
    layouts = lay_out(plan)
    assignments = assign(plan, layouts, postprocess)
    with contextlib.ExitStack() as undo:
        use = None
        if cluster is None:
            cluster, use = _connect(plan, layouts, undo)
            if use.embedded:
                plan = dataclasses.replace(plan, placement_strategy="PACK")
                layouts = [_anywhere(layout) for layout in layouts]
        session = cluster.session()
        supervisor = ShardSupervisor(
            plan, layouts, assignments, session, functools.partial(_make_room, use, plan)
        )
        if on_progress is not None:
            supervisor.table.listeners.append(_harmless(on_progress))
        try:
            announce(session, supervisor.table, assignments[0].job_id, assignments[0].secrets)
            session.loop_thread.run(supervisor.place())
            if plan.cpu_pools:
                nodes = None if use else session.loop_thread.run(session.nodes())
                undo.callback(_register_pools(plan, layouts, nodes))
            session.loop_thread.run(supervisor.start())
            queues = [
                QueueSettings(
                    s.name,
                    s.rollout_timeout,
                    s.max_in_flight,
                    s.health_timeout,
                    assignments[0].job_id,
                    s.is_elastic,
                )
                for s in plan.shards
            ]
            # A config file may set it too, which only Gym reads.
            dry_run = dry_plan is not None or any(each.dry_run for each in supervisor.catalogs.values())
            blueprint = Blueprint(session, queues, dict(supervisor.catalogs), dry_run)
            gym = OwnedShardSet(blueprint, supervisor, undo.pop_all().close)
        except BaseException:
            session.loop_thread.run(supervisor.stop())
            raise
    if dry_run:
        _end_dry_run(gym)
    return gym


def _end_dry_run(gym: ShardSet) -> None:
    gym.shutdown()
    built = (f"  {one.name} on {one.host}: {one.detail}\n" for one in gym.status() if one.detail)
    logger.warning(
        "The dry run is done.\n%sNo server is running. Remove dry_run to run rows.", "".join(built)
    )


def with_policy(
    plan: ShardPlan, base_urls: Iterable[str | None] | str | None, model_name: str | None
) -> ShardPlan:
    """The plan with the policy's address and name in each shard's config. Raises `ShardConfigError`."""
    settings: dict[str, Any] = {}
    problems: list[ConfigProblem] = []
    if base_urls is not None:
        try:
            urls = policy_urls(base_urls)
            settings["policy_base_url"] = urls[0] if len(urls) == 1 else list(urls)
        except ShardConfigError as error:
            problems += error.problems
    if model_name is not None:
        if not isinstance(model_name, str) or not model_name:
            problems.append(
                ConfigProblem("model_name", f"must be the served model's name, not {model_name!r}.")
            )
        settings["policy_model_name"] = model_name
    if problems:
        raise ShardConfigError(problems)
    shards = (dataclasses.replace(shard, config={**shard.config, **settings}) for shard in plan.shards)
    return dataclasses.replace(plan, shards=tuple(shards))


def _harmless(on_progress: Callable[[ReplicaStatus], None]) -> Callable[[ReplicaRecord], None]:
    """The callback runs in the midst of supervision and teardown, which its errors must not end."""
    reported = False

    def listen(record: ReplicaRecord) -> None:
        nonlocal reported
        try:
            on_progress(record.status)
        except BaseException as error:
            if not reported and isinstance(error, Exception):
                logger.exception(
                    "on_progress raised. The shards go on, and its further errors are not shown."
                )
                reported = True

    return listen


def _connect(
    plan: ShardPlan, layouts: list[ReplicaLayout], undo: contextlib.ExitStack
) -> tuple[Cluster, "ClusterUse"]:
    from shardgym.cluster.embedded.connecting import connect

    try:
        use = connect(
            _with_pools(plan, total_need([each.bundle for each in layouts])), plan.placement_timeout
        )
    except ClusterError as error:
        raise setup_errors.not_placed(plan, layouts, error) from None
    undo.callback(use.release)
    from shardgym.cluster.ray.cluster import RayCluster

    return RayCluster(), use


def _with_pools(plan: ShardPlan, need: Resources) -> Resources:
    return need.plus(total_need([bundle for demand in demands_of(plan, []) for bundle in demand.bundles]))


async def _make_room(use: "ClusterUse | None", plan: ShardPlan, need: Resources) -> None:
    if use is not None and use.embedded:
        await asyncio.to_thread(use.grow, _with_pools(plan, need))


def _anywhere(layout: ReplicaLayout) -> ReplicaLayout:
    return dataclasses.replace(layout, bundle=dataclasses.replace(layout.bundle, nodes="any"))


def _register_pools(
    plan: ShardPlan, layouts: list[ReplicaLayout], nodes: list[Node] | None
) -> Callable[[], None]:
    from shardgym.cpu_actors.manager import register_plan_pools

    try:
        return register_plan_pools(plan.cpu_pools, nodes, plan.placement_timeout)
    except RuntimeError as error:
        raise setup_errors.not_placed(plan, layouts, error) from error
