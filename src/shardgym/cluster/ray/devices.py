"""Letting an actor see the accelerators that it was given, and no others.

Ray leaves the variables alone for an actor that has none, and for every actor of a trainer that sets
`RAY_EXPERIMENTAL_NOSET_*`. They are set here and not by a runtime env, which would slow each start and pass on
to the actor's own tasks.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import ray

from shardgym.cluster.ray import private

# ROCm reads both, so both are hidden whichever kind of GPU Ray has found.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_SET = "RAY_EXPERIMENTAL_NOSET_"


def build(factory: Callable[..., object], runtime_env: Mapping[str, Any] | None, *args: Any) -> object:
    """`factory(*args)` in one of our own actors, whose children get its environment."""
    show_own_only(runtime_env)
    # Those children join Ray too, and `uv run` may be among their ancestors.
    os.environ.setdefault(private.UV_RUN_VARIABLE, "0")
    return factory(*args)


def show_own_only(runtime_env: Mapping[str, Any] | None = None) -> None:
    """In an actor. What `runtime_env` sets is kept; by default that is all that the actor has inherited, too."""
    context = ray.get_runtime_context()
    chosen = (context.runtime_env if runtime_env is None else runtime_env).get("env_vars") or {}
    for resource, ids in context.get_accelerator_ids().items():
        variables = set(filter(None, [private.visibility_variable(resource)]))
        if ids and any(_NO_SET + name in chosen for name in variables):
            continue
        if resource == "GPU" and not ids:
            variables.update(_GPU_VARIABLES)
        if not variables & chosen.keys():
            os.environ.update(dict.fromkeys(variables, ",".join(sorted(ids))))
        elif not ids:  # Under RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO, Ray has emptied it.
            os.environ.update({name: os.path.expandvars(chosen[name]) for name in variables & chosen.keys()})
