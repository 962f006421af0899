"""What other hosts will be able to reach, and what guards it."""

from collections.abc import Iterator

from shardgym.backends.nemo_gym.inventory import NODE_ADDRESS, Server
from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import Finding, passed
from shardgym.checks.rules.config import has_plan
from shardgym.checks.rules.gym import GYM_SECONDS


@register_check("reachable", applies=has_plan, timeout_seconds=GYM_SECONDS)
def list_reachable(job: Job) -> Iterator[Finding]:
    """A list, and never a fault."""
    for shard in job.gym_shards:
        resolved = job.resolved[shard.name]
        if resolved.inventory is None or resolved.missing_paths:
            yield passed(f"{shard.name}: not known, as NeMo Gym has not resolved it here")
            continue
        opened = [server for server in resolved.inventory.launched.values() if server.is_open]
        for server in opened:
            yield passed(f"{shard.name}: {_described(server)}")
        vllms = [
            name
            for name, own in resolved.settings().items()
            if "vllm_serve_kwargs" in own and not own.get("base_url")
        ]
        for name in vllms:
            yield passed(f"{shard.name}: Gym starts a vLLM for {name} on 0.0.0.0, which we do not guard")
        relays = [
            name
            for name, server in resolved.inventory.launched.items()
            if server.implementation == "harness_exa_search"
            and resolved.settings()[name].get("sandbox_model_base_url") is None
        ]
        for name in relays:
            yield passed(
                f"{shard.name}: {name} may relay to its model from 0.0.0.0:18080 in its sandbox, unguarded"
            )
        yield passed(f"{shard.name}: every {'other ' * bool(opened or vllms)}server listens on loopback only")
    yield passed(
        "Ray's ports; and, for a holder on another host, one port of each actor and one for a replica's "
        "episodes or vector env, each with a key"
    )


def _described(server: Server) -> str:
    where = "its node's address" if server.host == NODE_ADDRESS else server.host
    port = f", port {server.port}" if server.port else ""
    if server.host_setting:
        why = f"as {server.host_setting} says"
    else:
        why = f"for the Ray tasks or sandboxes of {', '.join(server.remote_callers)}"
    return f"{server.name} listens on {where}{port}, {why}; a caller needs its key"
