"""Whether the job fits on the nodes that it is meant for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardgym.checks.job import Job
from shardgym.checks.nodes import NodeGroup, read_node_groups
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, skipped, warn
from shardgym.checks.rules.config import counted, has_plan
from shardgym.errors import ShardConfigError
from shardgym.placement.packing import pack, total_need
from shardgym.placement.resources import Bundle, Node, Resources
from shardgym.placement.shortfall import explain

_MOST_LINES = 12
_MOST_WORKERS = 1_000_000


@dataclass(frozen=True)
class _Demand:
    """One placement group."""

    name: str
    bundles: list[Bundle]
    strategy: str
    remedy: str


@dataclass
class _Fit:
    nodes: list[Node]
    problems: list[Finding] = field(default_factory=list)
    guests: dict[str, list[str]] = field(default_factory=dict)


def _demands(job: Job) -> list[_Demand]:
    plan = job.need_plan()
    remedy = "Add nodes, lower actor_cpus or replicas, or change placement_strategy."
    demands = [_Demand("the shards", [one.bundle for one in job.layouts], plan.placement_strategy, remedy)]
    for name, pool in plan.cpu_pools.items():
        if pool.num_workers > _MOST_WORKERS:
            raise ShardConfigError(f"Pool {name!r} has {pool.num_workers:,} workers. Check its num_workers.")
        need = Resources(pool.num_cpus_per_worker, 0, pool.cpu_memory_per_worker)
        bundles = [Bundle(f"{name}/{index}", need, "prefer_cpu") for index in range(pool.num_workers)]
        remedy = f"Add nodes, or shrink {plan.key('cpu_pools')}.{name}."
        demands.append(_Demand(f"the workers of pool {name!r}", bundles, pool.pg_pack_strategy, remedy))
    return demands


def _nodes(groups: Sequence[NodeGroup], plenty: Resources) -> list[Node]:
    """A node has plenty of whatever it is not known to lack."""
    nodes = []
    for position, group in enumerate(groups):
        cpus = plenty.cpus + 1 if group.cpus is None else group.cpus
        total = Resources(cpus, group.gpus, float(group.memory or plenty.memory))
        for index in range(group.count):
            nodes.append(Node(f"{position}/{index}", f"{group.name}-{index}", total, total, group.labels))
    return nodes


def _fit(job: Job, groups: Sequence[NodeGroup]) -> _Fit:
    demands = _demands(job)
    if not any(group.memory for group in groups):
        for demand in demands:
            demand.bundles[:] = [replace(one, need=one.need._replace(memory=0)) for one in demand.bundles]
    nodes = _nodes(groups, total_need([bundle for demand in demands for bundle in demand.bundles]))
    fit = _place(demands, nodes)
    if fit.problems and len(demands) > 1:
        # One group may have been spread over the only room that suits another.
        largest_first = sorted(demands, key=lambda demand: -max(one.need.cpus for one in demand.bundles))
        dense = [replace(d, strategy="PACK") if d.strategy == "SPREAD" else d for d in largest_first]
        if not (other := _place(dense, nodes)).problems:
            problem = "the shards and pools fit only if they are packed tightly, the largest first."
            other.problems.append(warn(problem, "Use PACK in place of SPREAD, or add a node."))
            return other
    return fit


def _place(demands: Sequence[_Demand], nodes: Sequence[Node]) -> _Fit:
    fit = _Fit(list(nodes))
    for demand in demands:
        packing = pack(demand.bundles, fit.nodes, demand.strategy, now=True)
        if packing.node_ids is None:
            why = explain(demand.bundles, fit.nodes, demand.strategy, now=bool(fit.guests))
            beside = " beside the rest of the job" if fit.guests else ""
            if packing.proven:
                fit.problems.append(fatal(f"{demand.name} do not fit{beside}. {why}\n{demand.remedy}"))
            else:
                fit.problems.append(warn(f"no way was found to fit {demand.name}{beside}.", demand.remedy))
            continue
        by_id = {node.id: node for node in fit.nodes}
        for bundle, node_id in zip(demand.bundles, packing.node_ids, strict=True):
            by_id[node_id] = replace(by_id[node_id], free=by_id[node_id].free.minus(bundle.need))
            fit.guests.setdefault(node_id, []).append(bundle.name.rpartition("/")[0])
        fit.nodes = list(by_id.values())
    return fit


def _groups(job: Job) -> list[NodeGroup]:
    if job.nodes is None:
        raise CannotCheckError("no --nodes was given.")
    job.nodes = read_node_groups(job.nodes)  # A pipe or a generator can be read only once.
    return [group for group in job.nodes if group.count]


@register_check("nodes", applies=lambda job: has_plan(job) or (job.readable and job.nodes is not None))
def job_fits(job: Job) -> Iterator[Finding]:
    groups = _groups(job)
    fit = _fit(job, groups)
    yield from fit.problems
    if unknown := [group.name for group in groups if group.cpus is None]:
        yield skipped(f"all else fits, but the CPUs of {', '.join(unknown)} are not known. Give them.")
    lines = [
        f"{node.name}: {_guests(fit.guests[node.id])}; {node.free.cpus:g} of {node.total.cpus:g} CPUs left"
        for node in fit.nodes
        if node.id in fit.guests
    ]
    more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    used = f"the job fits on {len(lines)} of {counted(len(fit.nodes), 'node')}"
    yield passed("\n".join([used, *lines[:_MOST_LINES], *more]))


def _guests(names: list[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(names).items())


@register_check("ray_tasks", applies=lambda job: job.gym_shards, timeout_seconds=600)
def verifiers_have_cpus(job: Job) -> Iterator[Finding]:
    """Their tasks run outside our placement group. With every CPU reserved, they hang and look healthy."""
    catalogs, unknown = job.catalogs()
    users = [
        name
        for catalog in catalogs.values()
        for name in catalog.ray_users
        if catalog.servers[name] != "responses_api_models"
    ]
    if not users:
        yield skipped(unknown) if unknown else passed("no verifier submits Ray tasks")
        return
    who = f"{', '.join(dict.fromkeys(users))} {'submits' if len(users) == 1 else 'submit'} Ray tasks"
    try:
        groups = _groups(job)
    except (CannotCheckError, ShardConfigError):
        raise CannotCheckError(f"{who}; a valid --nodes shows whether any CPU is left for them.") from None
    fit = _fit(job, groups)
    if any(problem.level == "fatal" for problem in fit.problems):
        yield skipped("the job does not fit on the nodes.")
    elif any(group.cpus is None for group in groups):
        yield skipped(f"{who}, and the nodes' CPUs are not known.")
    elif spare := sum(int(node.free.cpus) for node in fit.nodes):
        yield passed(f"{counted(spare, 'CPU')} left outside the shards and pools, as {who}")
    else:
        yield fatal(
            f"{who}, and the shards and pools leave no node a whole CPU for them, so they would hang.",
            "Lower actor_cpus, or add CPUs.",
        )
