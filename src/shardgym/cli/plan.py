"""`shardgym plan`."""

import json as jsonlib
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from shardgym.cli.check import print_text
from shardgym.redaction import find_secrets, masked

if TYPE_CHECKING:
    from shardgym.config.plan import ShardPlan, ShardSpec
    from shardgym.placement.replicas import ReplicaLayout


def plan(config: Path, /, *overrides: str, json: Annotated[bool, Parameter(negative=())] = False) -> int:
    """Show each replica's bundle, ports and merged config, with secrets masked.

    Parameters
    ----------
    config
        A recipe.
    overrides
        Hydra overrides, such as ++env.nemo_gym.spinup_timeout=4200.
    json
        Print JSON in place of YAML.
    """
    from shardgym.config.loading import load_config
    from shardgym.config.parsing import parse_shard_plan

    recipe = load_config(config, overrides)
    parsed = parse_shard_plan(recipe)
    secrets = find_secrets([recipe, dict(os.environ)])
    if json:
        print(jsonlib.dumps(_outline(parsed, secrets), indent=2, default=repr))
    else:
        print_text(describe_plan(parsed, secrets))
    return 0


def describe_plan(plan: "ShardPlan", secrets: Iterable[str] = ()) -> str:
    """The plan as YAML. Raises `ShardConfigError` if a replica would get no port."""
    from shardgym.config.documents import dump_yaml

    return dump_yaml(_outline(plan, secrets)).rstrip()


def _outline(plan: "ShardPlan", secrets: Iterable[str]) -> dict[str, Any]:
    from shardgym.placement.replicas import lay_out

    outline = {
        "placement_strategy": plan.placement_strategy,
        "spinup_timeout": plan.spinup_timeout,
        "placement_timeout": plan.placement_timeout,
        "cpu_pools": [{"name": name, **pool.model_dump()} for name, pool in plan.cpu_pools.items()],
        "replicas": list(map(_replica, lay_out(plan))),
    }
    return dict(masked({key: value for key, value in outline.items() if value}, secrets))


def _replica(layout: "ReplicaLayout") -> dict[str, Any]:
    shard, ports = layout.shard, layout.ports
    return {
        "shard": shard.name,
        "replica": layout.replica,
        "bundle": layout.bundle.need.to_ray(),
        "nodes": shard.nodes,
        **({"max_replicas": shard.max_replicas} if shard.is_elastic else {}),
        "ports": f"{ports[0]}-{ports[-1]}" if ports else None,
        **{key: value for key, value in _settings(shard).items() if value or value == 0},
        "config": shard.replica_config(layout.replica, ports),
    }


def _settings(shard: "ShardSpec") -> dict[str, Any]:
    from shardgym.config.backend_specs import spec_of

    spec = spec_of(shard.backend)
    common = ("runtime_env", "rollout_timeout", "max_restarts", "restart_window", "max_in_flight")
    # The config has `config_paths`.
    keys = [key for key in ("backend", *spec.keys, *common, *spec.inherited_keys) if key != "config_paths"]
    readiness = shard.readiness and asdict(shard.readiness)
    return {**{key: shard.setting(key) for key in keys}, "external_service_readiness": readiness}
