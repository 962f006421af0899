"""From a config to a `ShardPlan`, reporting every problem at once."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from shardgym.config.backend_specs import DEFAULT_BACKEND
from shardgym.config.block import find_block
from shardgym.config.budget import DEFAULT_SPINUP_SECONDS, SERVERS_KEY, extended, gate_seconds, gym_limits
from shardgym.config.fields import Section, did_you_mean
from shardgym.config.keys import SHARDING_KEYS
from shardgym.config.overlays import claim_overlays, overlay_names
from shardgym.config.plan import STRATEGIES, ShardPlan, ShardSpec
from shardgym.config.shard import check_overrides, parse_shard
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.redaction import find_secrets, redact

if TYPE_CHECKING:
    from shardgym.config.resources import CPUResourcesConfig

ConfigLike: TypeAlias = Mapping[Any, Any] | str | os.PathLike[str] | ShardPlan


def parse_shard_plan(cfg: ConfigLike) -> ShardPlan:
    """Check a config and return its plan. Raises `ShardConfigError` with every problem and its key path."""
    if isinstance(cfg, ShardPlan):
        plan, problems = cfg, missing_variables(cfg.required_env, cfg.key("required_env"))
    else:
        plan, problems = draft_plan(cfg)
    if problems:
        raise ShardConfigError(problems)
    return plan


def draft_plan(cfg: object) -> tuple[ShardPlan, list[ConfigProblem]]:
    """The plan with defaults in place of bad values, and the problems, so that further checks can run."""
    values, path = find_block(cfg)
    problems: list[ConfigProblem] = []
    block = Section(values, path, problems)
    sharded = "shards" in block
    if sharded:
        shards = _sharded(block)
        budget = block.number("spinup_timeout", None)
    else:
        shards = [_unsharded(block)]
        budget = None
    plan = ShardPlan(
        shards=tuple(shards),
        placement_strategy=block.choice("placement_strategy", STRATEGIES, STRATEGIES[0]),
        spinup_timeout=budget or DEFAULT_SPINUP_SECONDS,
        placement_timeout=block.number("placement_timeout", 180.0),
        allowed_duplicate_entries=block.texts("allowed_duplicate_entries"),
        required_env=block.texts("required_env"),
        cpu_pools=_cpu_pools(block.section("cpu_pools")),
        sharded=sharded,
        path=path,
        spinup_is_set=budget is not None,
    )
    plan = replace(plan, spinup_timeout=plan.spinup_timeout + gate_seconds(plan))
    for shard in shards:
        plan = extended(plan, gym_limits(shard.config))
    # A bad value is already noted, and comparing with its stand-in would mislead.
    if sharded and (plan.spinup_is_set or "spinup_timeout" not in block):
        _check_gates(block, shards, plan.spinup_timeout)
    if problems:
        secrets = find_secrets([values, dict(os.environ)])
        problems = [ConfigProblem(problem.path, redact(problem.message, secrets)) for problem in problems]
    return plan, problems + missing_variables(plan.required_env, plan.key("required_env"))


def missing_variables(names: Iterable[str], path: str) -> list[ConfigProblem]:
    """One problem that names all the variables that are unset or empty; or none."""
    missing = [name for name in dict.fromkeys(names) if not os.environ.get(name, "").strip()]
    message = f"unset or empty: {', '.join(missing)}. Export {'them' if missing[1:] else 'it'} first."
    return [ConfigProblem(path, message)] if missing else []


def _sharded(block: Section) -> list[ShardSpec]:
    if "config_paths" in block:
        block.note("config_paths", "cannot stand beside shards. Move the paths to a shard; set this to null.")
    sections = block.sections("shards")
    common = block.section("common_overrides")
    check_overrides(common)
    overlays = set(overlay_names(block.values))
    shards = []
    names: dict[str, str] = {}
    routes: dict[str, str] = {}
    for section, claimed in zip(sections, claim_overlays(block, sections), strict=True):
        foreign = overlays - claimed
        shared = {key: value for key, value in block.values.items() if str(key) not in foreign}
        shard = parse_shard(section, [Section(shared, block.path, block.problems), common])
        shards.append(shard)
        if shard.name and names.setdefault(shard.name, shard.path) != shard.path:
            section.note("name", f"{shard.name!r} is a duplicate of {names[shard.name]}. Rename one of them.")
            continue
        for route in shard.routes:
            if route and routes.setdefault(route, shard.name) != shard.name:
                section.note(
                    "routes",
                    f"{route!r} is hosted by shard {routes[route]!r} too. A route lives in one shard; "
                    "raise its replicas for more capacity.",
                )
    return shards


def _unsharded(block: Section) -> ShardSpec:
    for key in SHARDING_KEYS:
        if key in block:
            other = f"set {SERVERS_KEY} instead" if key == "spinup_timeout" else "remove this key"
            block.note(key, f"only applies together with shards. Add shards, or {other}.")
    shard = {"name": DEFAULT_BACKEND, "actor_cpus": 1, "config_paths": block.values.get("config_paths")}
    if "config_paths" not in block:
        near = [key for key in block.values if key in block and did_you_mean(key, ("shards", "config_paths"))]
        hint = f" Is {near[0]!r} misspelt?" if near else ""
        where = "" if block.path else " The block is looked for at env.nemo_gym, nemo_gym and the top level."
        block.note("config_paths", f"is required unless there are shards. Give one of them.{hint}{where}")
        return replace(parse_shard(Section(shard, block.path, []), [block]), config_paths=())
    return parse_shard(Section(shard, block.path, block.problems), [block])


def _check_gates(block: Section, shards: list[ShardSpec], budget: float) -> None:
    gates = {shard.name: shard.readiness.timeout_seconds for shard in shards if shard.readiness}
    if late := {name: seconds for name, seconds in gates.items() if seconds > budget}:
        listing = ", ".join(f"shard {name!r} ({seconds:g} s)" for name, seconds in late.items())
        block.note(
            "spinup_timeout",
            f"{budget:g} s is shorter than external_service_readiness.timeout_seconds of {listing}. "
            f"Raise it to at least {max(late.values()):g}, or lower that timeout.",
        )


def _cpu_pools(section: Section) -> dict[str, "CPUResourcesConfig"]:
    if not section.values:
        return {}
    from pydantic import ValidationError

    from shardgym.config.resources import CPUResourcesConfig

    pools = {}
    for name, value in section.values.items():
        if isinstance(value, CPUResourcesConfig):
            pools[str(name)] = value.model_copy()
        elif value is not None:
            pool = section.section(name)
            known = CPUResourcesConfig.model_fields
            pool.reject_unknown(known)
            try:
                given = {key: pool.values[key] for key in known if key in pool}
                pools[str(name)] = CPUResourcesConfig.model_validate(given)
            except ValidationError as error:
                for detail in error.errors():
                    pool.note(detail["loc"][0], f"{detail['msg']}, not {detail['input']!r}.")
    return pools
