"""Checks of what NeMo Gym makes of each shard."""

import os
from collections.abc import Iterator

from shardgym.backends.base import MODEL, RESOURCES
from shardgym.backends.nemo_gym.inventory import Inventory
from shardgym.backends.nemo_gym.offline import Resolved
from shardgym.backends.nemo_gym.packages import remedy
from shardgym.backends.nemo_gym.problems import find_problems, keyless_urls, ray_mismatch
from shardgym.backends.nemo_gym.venvs import main_interpreter
from shardgym.backends.routing import NoRouteError, Router, find_clashes
from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, skipped, warn
from shardgym.checks.rules.config import counted
from shardgym.config.budget import SERVERS_KEY, gym_limits, is_no_number, undercut
from shardgym.config.fields import did_you_mean
from shardgym.config.keys import GYM_SETTINGS
from shardgym.config.plan import ShardSpec

# The child that runs Gym has a deadline of its own, with a better message.
GYM_SECONDS = 900.0
_BRINGS_PACKAGES = {"pip", "uv", "conda", "py_executable", "py_modules", "image_uri", "container"}


def _inventories(job: Job) -> Iterator[tuple[ShardSpec, Inventory]]:
    """The shards that resolve in full."""
    for shard in job.gym_shards:
        resolved = job.resolved[shard.name]
        if resolved.inventory and not resolved.missing_paths:
            yield shard, resolved.inventory


@register_check("gym", applies=lambda job: job.gym_shards, timeout_seconds=GYM_SECONDS)
def shards_resolve(job: Job) -> Iterator[Finding]:
    for shard in job.gym_shards:
        resolved = job.resolved[shard.name]
        if resolved.unavailable:
            yield skipped(resolved.unavailable)
        elif not shard.config_paths:
            yield skipped(f"shard {shard.name!r} has no config_paths.")
        else:
            for problem in _problems(job, shard, resolved):
                named = f"shard {shard.name!r}" in problem.lower()
                yield fatal(problem if named else f"shard {shard.name!r}: {problem}")
            if resolved.inventory and (doubt := ray_mismatch(resolved.inventory, declared=False)):
                yield warn(doubt)
            for doubt in keyless_urls(resolved.inventory) if resolved.inventory else ():
                yield warn(f"shard {shard.name!r}: {doubt}")
            yield from _missing_packages(job, shard, resolved)
    sizes = [
        f"{shard.name} has {counted(len(found.launched), 'server')} in {found.config_bytes / 1024:.0f} KiB"
        for shard, found in _inventories(job)
    ]
    yield passed(", ".join(sizes[:8]) + ", ..." * (len(sizes) > 8))


def _problems(job: Job, shard: ShardSpec, resolved: Resolved) -> Iterator[str]:
    # A path that still has a `${...}` has been reported as that.
    yield from (
        text for path, text in resolved.missing_paths.items() if "<" not in path or not job.source_problems
    )
    if resolved.error:
        yield resolved.error
    if resolved.inventory is None or (resolved.missing_paths and not resolved.inventory.servers):
        return
    try:
        ports = min((one.ports for one in job.layouts if one.shard is shard), key=len)
    except CannotCheckError:
        ports = range(shard.port_range_low, shard.port_range_high + 1)
    peers = {name: other.entries for name, other in job.resolved.items() if name != shard.name}
    yield from find_problems(shard.name, resolved.inventory, ports, peers)
    for name, settings in resolved.settings().items():
        server = resolved.inventory.servers[name]
        if server.type == MODEL and "model" in settings and settings["model"] is None:
            key = job.need_plan().key(f"{name}.{MODEL}.{server.implementation}.model")
            yield f"{name} has model: null, and cannot start. Give it a value, as with ++{key}=MODEL."


def _missing_packages(job: Job, shard: ShardSpec, resolved: Resolved) -> Iterator[Finding]:
    """FATAL only if the server is sure to start, and in the very interpreter that was asked."""
    if (inventory := resolved.inventory) is None or not resolved.lacks:
        return
    is_replaced = _BRINGS_PACKAGES & (shard.runtime_env or {}).keys() or (
        job.mounts is not None and shard.server_venv == "current"
    )
    on_other_nodes = job.nodes is not None or os.environ.get("RAY_ADDRESS", "").strip() not in ("", "local")
    verifiers = (name for name, server in inventory.servers.items() if server.type == RESOURCES)
    verifying = {each for name in verifiers for each in inventory.reachable(name)}
    venv = f"{main_interpreter(shard).python} (server_venv: {shard.server_venv})"
    for name, lack in resolved.lacks.items():
        server, who = inventory.servers[name], f"shard {shard.name!r}: {name}"
        problem = f"{who} needs {', '.join(lack.fatal)}, which {venv} lacks."
        if not lack.fatal:
            if lack.doubtful and not is_replaced:
                yield warn(
                    f"{who} lists and imports {', '.join(lack.doubtful)}, which {venv} lacks. "
                    "It may start, and then fail rows or score them wrongly.",
                    remedy(server),
                )
        elif is_replaced:
            yield skipped(f"{problem} Whether the job's container or runtime_env has it is not known here.")
        elif on_other_nodes:
            yield warn(f"{problem} The start fails if the nodes lack it too.", remedy(server))
        elif inventory.without_policy and name not in verifying:
            yield warn(f"{problem} Only a job with no policy may start without it.", remedy(server))
        else:
            yield fatal(problem, remedy(server))


@register_check("policy", applies=lambda job: job.gym_shards, timeout_seconds=GYM_SECONDS)
def policy_is_known(job: Job) -> Iterator[Finding]:
    """No fault, as the trainer passes `base_urls` at the start."""
    inventories = list(_inventories(job))
    if len(inventories) < len(job.gym_shards):
        yield skipped(job.catalogs()[1])
    if names := ", ".join(shard.name for shard, inventory in inventories if inventory.without_policy):
        yield passed(f"rollouts on {names} need base_urls at the start; verify and episodes do not")
    else:
        yield passed("the config names every model's URL")


@register_check("gym_settings", applies=lambda job: job.gym_shards, timeout_seconds=GYM_SECONDS)
def settings_are_applied(job: Job) -> Iterator[Finding]:
    inventories = list(_inventories(job))
    for shard, inventory in inventories:
        # The check `budget` has the limits that stand in the block.
        for key, instead in inventory.collector.ignored.items():
            if key != SERVERS_KEY or not is_no_number(shard.config.get(key)):
                yield warn(f"Gym's setting {key} has no effect here.", instead)
        of_files = {k: v for k, v in inventory.start_limits.items() if k not in gym_limits(shard.config)}
        yield from map(warn, undercut(job.need_plan(), of_files))
        if inventory.dry_run:
            yield warn(
                "dry_run is set, so the job builds its venvs and takes no row.", "Remove it to run rows."
            )
    catalogs, unknown = job.catalogs()
    if unknown:
        yield skipped(unknown)
        return
    router = Router(catalogs)
    for catalog in catalogs.values():
        for name in dict.fromkeys([*catalog.agent_map, *(catalog.agents if catalog.allowed_agents else ())]):
            try:
                router.find({"agent_ref": {"name": name}})
            except NoRouteError as error:
                yield warn(f"rows for {name!r} would be unroutable.", str(error))
    yield passed("each one is applied")


@register_check("overlays", applies=lambda job: job.gym_shards, timeout_seconds=GYM_SECONDS)
def overlays_have_servers(job: Job) -> Iterator[Finding]:
    """Gym takes an overlay for a server that is not there, and the settings in it are lost."""
    inventories = list(_inventories(job))
    if len(inventories) < len(job.gym_shards):
        yield skipped(job.catalogs()[1])
    servers = {name for _, inventory in inventories for name in inventory.servers}
    for shard, inventory in inventories:
        for name in (name for name in inventory.idle if name in shard.config and name not in GYM_SETTINGS):
            key = job.need_plan().key(name)
            owners = [other for other, found in inventories if name in found.servers]
            if not shard.config[name]:
                yield fatal(
                    f"{key} is an empty mapping, on which Gym crashes.", "Set it to null, or remove it."
                )
            elif deprived := [repr(owner.name) for owner in owners if name not in owner.config]:
                yield fatal(
                    f"the overlay {name!r} goes to shard {shard.name!r}, but that server runs in shard "
                    f"{', '.join(deprived)}, without these settings.",
                    "Move it to that shard's inherited_overlays or overrides.",
                )
            elif not owners and len(inventories) == len(job.gym_shards):
                yield warn(
                    f"the overlay {key} has no effect, as no config path defines that server."
                    f"{did_you_mean(name, servers)}",
                    "Correct the name, add the server's file to config_paths, or set the overlay to null.",
                )
    yield passed("each one configures a server")


@register_check(
    "duplicates", applies=lambda job: job.gym_shards and job.shards[1:], timeout_seconds=GYM_SECONDS
)
def servers_run_once(job: Job) -> Iterator[Finding]:
    catalogs, unknown = job.catalogs()
    clashes = find_clashes(catalogs, job.need_plan().allowed_duplicate_entries)
    yield from (fatal(message) for _, message in clashes)
    if unknown:
        yield skipped(unknown)
    yield passed("no server runs in two shards unless that is allowed")


@register_check("gpu_servers", applies=lambda job: job.gym_shards, timeout_seconds=GYM_SECONDS)
def gpus_are_claimed_once(job: Job) -> Iterator[Finding]:
    copies: dict[str, int] = {}
    inventories = list(_inventories(job))
    for shard, _ in inventories:
        for name in job.resolved[shard.name].gpu_servers():
            copies[name] = copies.get(name, 0) + shard.replicas
    for name, count in copies.items():
        if count > 1:
            yield warn(
                f"{name} claims GPUs, and {count} replicas would each start one.",
                "Keep it in one shard with one replica, or host it outside the job and point a proxy at it.",
            )
    if len(inventories) < len(job.gym_shards):
        yield skipped(job.catalogs()[1])
    yield passed(f"one copy each of {', '.join(copies)}" if copies else "no server claims GPUs")
