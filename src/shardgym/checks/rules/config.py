"""Checks of the config itself. They take milliseconds."""

import difflib
import functools
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, warn
from shardgym.config.budget import AS_SECONDS, MODELS_KEY, SERVERS_KEY, gym_limits, is_no_number, undercut
from shardgym.config.fields import shown
from shardgym.config.keys import BLOCK_KEYS, GYM_SETTINGS, SHARD_KEYS
from shardgym.errors import ConfigProblem

_OUR_KEYS = (*BLOCK_KEYS, "config_paths", "port_range_low", "port_range_high", "nemo_gym_log_dir")
_SHARD_ONLY = ("replicas", "actor_cpus", "actor_gpus", "actor_memory", "inherited_overlays", "runtime_env")
# Gym's own settings that look like ours.
_GYM_KEYS = (SERVERS_KEY, MODELS_KEY, *GYM_SETTINGS)
_ALIKE = 0.8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def has_plan(job: Job) -> bool:
    return job.plan is not None


def _problems_at(job: Job, key: str) -> list[ConfigProblem]:
    return [problem for problem in job.plan_problems if job.plan and problem.path == job.plan.key(key)]


@register_check("recipe", applies=lambda job: job.source and job.run_env is None)
def recipe_loads(job: Job) -> Iterator[Finding]:
    yield from map(fatal, job.source_problems)
    yield passed(f"{job.source} loads")


@register_check("plan", applies=lambda job: job.readable and job.run_env is None, at_start=True)
def plan_is_valid(job: Job) -> Iterator[Finding]:
    elsewhere = _problems_at(job, "spinup_timeout") + _problems_at(job, "required_env")
    yield from (fatal(problem) for problem in job.plan_problems if problem not in elsewhere)
    if job.plan is None:
        if not job.plan_problems:
            yield warn(
                "the recipe has no Gym block, so it starts no shard.", "Add env.nemo_gym if it should."
            )
        return
    for shard in job.shards:
        for key in _placeholders(shard.options, f"{shard.path}.options"):
            yield fatal(f"{key} is still '???'.", "Give it a value, in the recipe or as an override.")
    replicas = counted(sum(shard.replicas for shard in job.shards), "replica")
    yield passed(f"{counted(len(job.shards), 'shard')}, {replicas}, {job.plan.placement_strategy}")


def _placeholders(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _placeholders(item, f"{path}.{key}")
    elif isinstance(value, str) and value == "???":
        yield path


@register_check("budget", applies=has_plan, at_start=True)
def budget_covers_readiness(job: Job) -> Iterator[Finding]:
    yield from map(fatal, _problems_at(job, "spinup_timeout"))
    plan = job.need_plan()
    budget = plan.spinup_timeout
    gates = {shard.name: shard.readiness.timeout_seconds for shard in plan.shards if shard.readiness}
    equal = [repr(name) for name, seconds in gates.items() if seconds == budget]
    if equal and not _problems_at(job, "spinup_timeout"):
        yield warn(
            f"{plan.key('spinup_timeout')} ({budget:g} s) equals external_service_readiness.timeout_seconds "
            f"of shard {', '.join(equal)}, so nothing is left for boot.",
            "Raise it by the time that the servers take to start.",
        )
    for shard in plan.shards:
        yield from map(warn, undercut(plan, gym_limits(shard.config)))
        if is_no_number(limit := shard.config.get(SERVERS_KEY)):
            yield warn(f"{SERVERS_KEY} is {shown(limit)}, and so has no effect.", AS_SECONDS)
    readiness = f", of which readiness may take {max(gates.values()):g} s" if gates else ""
    yield passed(f"{budget:g} s to start{readiness}")


@register_check("required_env", applies=has_plan, at_start=True)
def variables_are_set(job: Job) -> Iterator[Finding]:
    yield from map(fatal, _problems_at(job, "required_env"))
    names = job.plan.required_env if job.plan else ()
    yield passed(f"{', '.join(names)} set" if names else "none listed")


@register_check("keys", applies=has_plan, at_start=True)
def keys_are_spelt_right(job: Job) -> Iterator[Finding]:
    """A key that is not ours goes to Gym, which takes any key, so a slip would pass without a word."""
    paths = {
        key: job.plan.key(str(key)) for key, value in job.block.items() if job.plan and value is not None
    }
    for shard in job.shards:
        for key in shard.config.keys() - paths.keys():
            paths[key] = f"{key} (in the config of shard {shard.name!r})"
    for key in sorted(paths, key=str):
        if key in _SHARD_ONLY:
            yield warn(f"{paths[key]} has no effect there.", "Set it on a shard, beside the shard's name.")
        elif meant := _meant(str(key)):
            where = " Set that on a shard." * (meant in _SHARD_ONLY)
            yield warn(
                f"{paths[key]} is not a key of ours, and has no effect.", f"Did you mean {meant!r}?{where}"
            )
    yield passed("none looks misspelt")


@functools.lru_cache(4096)
def _meant(key: str) -> str | None:
    if key in _OUR_KEYS or key in _GYM_KEYS or key in SHARD_KEYS:
        return None
    known = (*_OUR_KEYS, *_SHARD_ONLY)
    spelt = key.lower().replace("-", "_")
    # Ours have no unit in their names, as the readiness keys have.
    if (bare := spelt.removesuffix("_seconds").removesuffix("_secs").removesuffix("_s")) in known:
        return bare
    return next(iter(difflib.get_close_matches(spelt, known, 1, _ALIKE)), None)


def _import_strings(job: Job) -> dict[str, str]:
    """The classes to import, by key path, but for shards whose `runtime_env` may bring the code."""
    return {
        f"{shard.path}.{key}": name
        for shard in job.shards
        for key, name in (("entrypoint", shard.entrypoint), ("backend", shard.backend))
        if isinstance(name, str) and ":" in name and not shard.runtime_env
    }


@register_check("imports", applies=_import_strings)
def modules_exist(job: Job) -> Iterator[Finding]:
    for path, name in _import_strings(job).items():
        if not _is_findable(module := name.partition(":")[0]):
            yield warn(
                f"{path}: there is no module {module!r} on this machine.",
                "Correct the name, or make sure that the cluster's nodes have it.",
            )
    yield passed("each module is found")


def _is_findable(module: str) -> bool:
    """Without importing any package on the way, as that runs its code."""
    if module in sys.modules:
        return True
    top, *rest = module.split(".")
    try:
        spec = find_spec(top) or PathFinder.find_spec(top, ["."])
        for name in rest:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = PathFinder.find_spec(name, folders) if folders else None
    except (ImportError, ValueError) as error:
        raise CannotCheckError(f"{module!r} cannot be looked for: {error}.") from None
    return spec is not None
