"""Packing up what each replica is told."""

import dataclasses
import os
import pkgutil
import socket
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from shardgym.backends.models import POLICY, Model
from shardgym.config.backend_specs import spec_of
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.placement.replicas import ReplicaLayout
from shardgym.process.log_folders import new_job_id
from shardgym.redaction import find_secrets
from shardgym.shards.messages import Assignment
from shardgym.shipping import Imports, dumps_code


def assign(
    plan: ShardPlan, layouts: Sequence[ReplicaLayout], postprocess: Callable[[Any, Any], Any] | None
) -> list[Assignment]:
    """One assignment for each layout. Raises `ShardConfigError` for what cannot be shipped."""
    job_id = new_job_id()
    env = {name: os.environ[name] for name in plan.required_env}
    shipments = {}
    for shard in plan.shards:
        alike = plan.shards if spec_of(shard.backend).sees_peers else ()
        peers = {one.name: one.config for one in alike if one.backend == shard.backend and one is not shard}
        names = (spec_of(shard.backend).backend, shard.entrypoint, shard.env_id)
        modules = [name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name]
        settings = {**shard.settings, **spec_of(shard.backend).from_driver(shard)}
        shard = dataclasses.replace(_with_main_class(shard), settings=settings)
        shipments[shard.name] = _pickled((shard, peers), shard.path, modules)
    shipped = None if postprocess is None else _pickled(postprocess, "postprocess")
    hidden = find_secrets([_secret_holders(shard) for shard in plan.shards] + [env])
    cwd, imports = os.getcwd(), Imports.of_this_process(with_installed=False)
    return [
        Assignment(
            shard=layout.shard.name,
            replica=layout.replica,
            job_id=job_id,
            ports=layout.ports,
            log_dir=layout.shard.log_dir(layout.replica),
            cwd=cwd,
            imports=imports,
            readiness=layout.shard.readiness,
            health_timeout=layout.shard.health_timeout,
            endpoint_timeout=layout.shard.endpoint_timeout,
            models=_models(layout.shard),
            env={name: value for name, value in env.items() if name not in _own_variables(layout.shard)},
            secrets=hidden,
            shipment=shipments[layout.shard.name],
            postprocess=shipped,
            driver_host=socket.gethostname(),
        )
        for layout in layouts
    ]


def _models(shard: ShardSpec) -> tuple[Model, ...]:
    """The policy and the shard's `judges`. The policy may get its URLs later, from `set_policy`."""
    given, key = shard.config.get("policy_base_url"), shard.config.get("policy_api_key")
    urls = tuple(
        url for url in (given if isinstance(given, list | tuple) else [given]) if isinstance(url, str)
    )
    return Model(POLICY, urls, key if isinstance(key, str) else None, is_policy=True), *(
        Model(name, tuple(judge["base_urls"]), judge["api_key"], is_policy=tuple(judge["base_urls"]) == urls)
        for name, judge in shard.settings.get("judges", {}).items()
    )


def _own_variables(shard: ShardSpec) -> Container[str]:
    variables = (shard.runtime_env or {}).get("env_vars")
    return variables if isinstance(variables, Mapping) else ()


def _with_main_class(shard: ShardSpec) -> ShardSpec:
    """A replica has another `__main__`, so a class from the driver's is shipped whole."""
    if not str(shard.entrypoint).startswith("__main__:"):
        return shard
    try:
        return dataclasses.replace(shard, entrypoint=pkgutil.resolve_name(str(shard.entrypoint)))
    except AttributeError as error:
        raise ShardConfigError(
            [ConfigProblem(f"{shard.path}.entrypoint", f"{error}. Define it first.")]
        ) from None


def _pickled(value: object, path: str, modules: Sequence[str] = ()) -> bytes:
    try:
        return dumps_code(value, modules)
    except Exception as error:
        message = (
            f"cannot be pickled, so it cannot reach the replicas: {error}. Create that object there instead."
        )
        raise ShardConfigError([ConfigProblem(path, message)]) from error


def _secret_holders(shard: ShardSpec) -> list[object]:
    services = shard.readiness.services if shard.readiness else ()
    return [
        shard.config,
        shard.options,
        shard.settings,
        shard.runtime_env,
        [{"url": s.url, "headers": s.headers} for s in services],
    ]
