"""Whether the job fits on the nodes that it is meant for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardgym.checks.job import Job
from shardgym.checks.nodes import NodeGroup, read_node_groups
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, skipped, warn
from shardgym.checks.rules.config import counted, has_plan
from shardgym.config.plan import ShardPlan
from shardgym.errors import ShardConfigError
from shardgym.placement.fit import Fit, Misfit, after, fit
from shardgym.placement.packing import total_need
from shardgym.placement.replicas import demands_of
from shardgym.placement.resources import Bundle, Node, Resources
from shardgym.placement.shortfall import explain

_MOST_LINES = 12


@dataclass
class _Verdict:
    """`nodes` have what is free once the job is placed, and `guests` what each one holds."""

    nodes: Sequence[Node]
    problems: list[Finding] = field(default_factory=list)
    guests: dict[str, list[str]] = field(default_factory=dict)


def _nodes(groups: Sequence[NodeGroup], plenty: Resources) -> list[Node]:
    """A node has plenty of whatever it is not known to lack."""
    nodes = []
    for position, group in enumerate(groups):
        cpus = plenty.cpus + 1 if group.cpus is None else group.cpus
        total = Resources(cpus, group.gpus, float(group.memory or plenty.memory))
        for index in range(group.count):
            nodes.append(Node(f"{position}/{index}", f"{group.name}-{index}", total, total, group.labels))
    return nodes


def _fit(job: Job, groups: Sequence[NodeGroup]) -> _Verdict:
    plan = job.need_plan()
    demands = demands_of(plan, job.layouts)
    if not any(group.memory for group in groups):
        demands = [replace(demand, bundles=list(map(_without_memory, demand.bundles))) for demand in demands]
    nodes = _nodes(groups, total_need([bundle for demand in demands for bundle in demand.bundles]))
    found = fit(demands, nodes)
    if found.node_ids is None:
        return _Verdict(
            nodes, [_problem(plan, each, each.demand is demands[0], found) for each in found.misfits]
        )
    verdict = _Verdict(after(demands, found.node_ids, nodes))
    for demand, node_ids in zip(demands, found.node_ids, strict=True):
        for bundle, node_id in zip(demand.bundles, node_ids, strict=True):
            verdict.guests.setdefault(node_id, []).append(bundle.name.rpartition("/")[0])
    if found.misfits:
        problem = "the shards and pools fit only if they are packed tightly, the largest first."
        verdict.problems.append(warn(problem, "Use PACK in place of SPREAD, or add a node."))
    return verdict


def _without_memory(bundle: Bundle) -> Bundle:
    return replace(bundle, need=bundle.need._replace(memory=0))


def _problem(plan: ShardPlan, misfit: Misfit, is_shards: bool, found: Fit) -> Finding:
    demand = misfit.demand
    if is_shards:
        who, beside = "the shards", ""
        remedy = "Add nodes, lower actor_cpus or replicas, or change placement_strategy."
    else:
        who, beside = f"the workers of pool {demand.name!r}", " beside the rest of the job"
        remedy = f"Add nodes, or shrink {plan.key('cpu_pools')}.{demand.name}."
    if not found.proven:
        return warn(f"no way was found to fit {who}{beside}.", remedy)
    why = explain(demand.bundles, misfit.nodes, demand.strategy, now=not is_shards)
    return fatal(f"{who} do not fit{beside}. {why}\n{remedy}")


def _groups(job: Job) -> list[NodeGroup]:
    if job.nodes is None:
        raise CannotCheckError("no --nodes was given.")
    job.nodes = read_node_groups(job.nodes)  # A pipe or a generator can be read only once.
    return [group for group in job.nodes if group.count]


@register_check("nodes", applies=lambda job: has_plan(job) or (job.readable and job.nodes is not None))
def job_fits(job: Job) -> Iterator[Finding]:
    groups = _groups(job)
    verdict = _fit(job, groups)
    yield from verdict.problems
    if unknown := [group.name for group in groups if group.cpus is None]:
        yield skipped(f"all else fits, but the CPUs of {', '.join(unknown)} are not known. Give them.")
    lines = [
        f"{node.name}: {_guests(verdict.guests[node.id])}; {node.free.cpus:g} of {node.total.cpus:g} CPUs left"
        for node in verdict.nodes
        if node.id in verdict.guests
    ]
    more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
    used = f"the job fits on {len(lines)} of {counted(len(verdict.nodes), 'node')}"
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
    verdict = _fit(job, groups)
    if any(problem.level == "fatal" for problem in verdict.problems):
        yield skipped("the job does not fit on the nodes.")
    elif any(group.cpus is None for group in groups):
        yield skipped(f"{who}, and the nodes' CPUs are not known.")
    elif spare := sum(int(node.free.cpus) for node in verdict.nodes):
        yield passed(f"{counted(spare, 'CPU')} left outside the shards and pools, as {who}")
    else:
        yield fatal(
            f"{who}, and the shards and pools leave no node a whole CPU for them, so they would hang.",
            "Lower actor_cpus, or add CPUs.",
        )
