"""Putting a failed start into words: what failed, where, what was seen, and what to change."""

from collections.abc import Sequence
from dataclasses import replace

from shardgym.config.budget import budget_name, how_to_raise
from shardgym.config.plan import ShardPlan
from shardgym.disks import rays_disk_hint
from shardgym.errors import SetupFailure, SetupKind, ShardSetupError
from shardgym.placement.replicas import ReplicaLayout
from shardgym.runtime.reserving import NoRoomError
from shardgym.shards.control.replica_table import ReplicaStatus
from shardgym.shards.messages import Death

_MOST_SHOWN = 8
_REMEDIES: dict[SetupKind, str] = {
    "timeout": "That limit is inside the shard's own start-up: raise it, or fix what it waited for.",
    "crashed": "Look for the cause in the log.",
    "runtime_env": "Correct the shard's runtime_env.",
}


def _failure(status: ReplicaStatus, kind: SetupKind, message: str) -> SetupFailure:
    return SetupFailure(
        status.shard, status.replica, status.node_id, status.phase, kind, message, status.host
    )


def _on(host: str | None) -> str:
    return f" on {host}" if host else ""


def _report(
    headline: str, failures: Sequence[SetupFailure], remedy: str, first_status: ReplicaStatus
) -> ShardSetupError:
    lines = [headline]
    said: dict[str, str] = {}
    for failure in failures[:_MOST_SHOWN]:
        name = f"{failure.shard}/{failure.replica}"
        first = said.setdefault(failure.message, name)
        text = failure.message if first == name or len(failure.message) < 200 else f"the same as {first}"
        lines.append(f"  {name}{_on(failure.host)}, {text}")
    if len(failures) > _MOST_SHOWN:
        lines.append(f"  and {len(failures) - _MOST_SHOWN} more; see this error's `failures`")
    log = first_status.log_dir and f"Log: {first_status.log_dir}/{_on(first_status.host)}"
    lines.append(" ".join(filter(None, [remedy, log])))
    return ShardSetupError("\n".join(lines).rstrip(), failures)


def out_of_budget(
    plan: ShardPlan, waiting: Sequence[tuple[ReplicaStatus, float]], total: int
) -> ShardSetupError:
    """`waiting` has each unfinished replica, and the seconds that it has been in its phase."""
    failures = [
        _failure(
            status, "budget", f"{status.phase} for {seconds:.0f} s{': ' * bool(status.detail)}{status.detail}"
        )
        for status, seconds in waiting
    ]
    headline = f"{len(failures)} of {total} replicas did not start within {budget_name(plan)}."
    remedy = f"{how_to_raise(plan)}, or check what they are waiting for."
    shards = {shard.name for shard in plan.shards if shard.runtime_env}
    if any(status.pid is None and status.shard in shards for status, _ in waiting):
        remedy += " An actor that never starts often has a slow or wrong runtime_env."
    return _report(headline, failures, remedy, waiting[0][0])


def _remedy(status: ReplicaStatus, death: Death) -> str | None:
    if death.kind == "crashed" and death.reachable and status.pid is None:
        return rays_disk_hint(status.host)
    return _REMEDIES.get(death.kind)


def replicas_failed(dead: Sequence[tuple[ReplicaStatus, Death]], total: int) -> ShardSetupError:
    return _deaths(f"{len(dead)} of {total} replicas failed to start.", dead)


def not_scaled(
    shard: str, wanted: int, count: int, dead: Sequence[tuple[ReplicaStatus, Death]]
) -> ShardSetupError:
    return _deaths(f"Shard {shard!r} goes on with {count} replicas, not {wanted}.", dead)


def not_restarted(status: ReplicaStatus, death: Death) -> ShardSetupError:
    return _deaths(f"{status.name} was not restarted, and nor are those after it.", [(status, death)])


def undrained(status: ReplicaStatus, seconds: float) -> Death:
    return Death(
        f"After {seconds:g} s {status.detail}, so it serves again, and nothing is lost. End those first, "
        "resume a policy that is paused, or raise timeout.",
        "budget",
    )


def _deaths(headline: str, dead: Sequence[tuple[ReplicaStatus, Death]]) -> ShardSetupError:
    failures = []
    for status, death in dead:
        lead = (
            f"timed out while starting ({status.phase})"
            if death.kind == "timeout"
            else f"while {status.phase}"
        )
        failures.append(_failure(status, death.kind, f"{lead}: {death.reason}"))
    remedy = " ".join(filter(None, dict.fromkeys(_remedy(*each) for each in dead)))
    return _report(headline, failures, remedy, dead[0][0])


def routes_clash(
    clashes: Sequence[tuple[list[str], str]], statuses: Sequence[ReplicaStatus]
) -> ShardSetupError:
    failures = [
        replace(_failure(status, "routes", " ".join(own)), phase="discovering routes")
        for status in statuses
        if (own := [message for shards, message in clashes if status.shard in shards])
    ]
    return ShardSetupError("\n  ".join(["The shards overlap.", *(text for _, text in clashes)]), failures)


def not_placed(
    plan: ShardPlan, layouts: Sequence[ReplicaLayout], error: Exception, lead: str = ""
) -> ShardSetupError:
    if not isinstance(error, NoRoomError):
        text = f"The shards could not be placed. {error}"
    elif error.impossible:
        relax = (
            f", or set {plan.key('placement_strategy')} to PACK" if plan.placement_strategy != "PACK" else ""
        )
        text = (
            f"The plan cannot fit this cluster. {error}\n"
            f"Add nodes, or ask for less (actor_cpus, actor_gpus, actor_memory, replicas, nodes){relax}."
        )
    else:
        text = (
            f"The shards were not placed within placement_timeout ({plan.placement_timeout:g} s). {error}\n"
            f"Free those resources, add nodes, or raise {plan.key('placement_timeout')}."
        )
    failures = [
        SetupFailure(each.shard.name, each.replica, None, "placing", "placement", str(error))
        for each in layouts
    ]
    return ShardSetupError(lead + text, failures)
