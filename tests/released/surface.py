"""The public surface as plain data. To pin a release: `python -m tests.released.surface > FOLDER/surface.json`."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import typing

import cyclopts

import shardgym
from shardgym.cli import app
from shardgym.config import keys
from shardgym.pools.pool import PoolOptions
from shardgym.slurm import agent, job_file, job_nodes
from shardgym.vector import options

MODULES = (
    "shardgym",
    "shardgym.backends.base",
    "shardgym.checks",
    "shardgym.demo",
    "shardgym.integrations",
    "shardgym.integrations.nemo_rl",
    "shardgym.integrations.trl",
    "shardgym.rewards.math",
    "shardgym.testing",
)
# Users get these from the calls above, and never import or build them. So their modules may change.
RESULTS = (
    "ConfigProblem",
    "Lease",
    "LocalCluster",
    "Readiness",
    "ReplicaStatus",
    "SetupFailure",
    "ShardSpec",
    "ShardVectorEnv",
    "WorkerStatus",
)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("shardgym")


def parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "optional"

    return [
        [p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()
    ]


def describe(name, value, *, built_by_users=True):
    """Pairs of a dotted name and its parameters; None for what takes none."""
    if not inspect.isclass(value):
        yield name, parameters(value) if inspect.isfunction(value) else None
        return
    builds = built_by_users and is_ours(value.__init__) and not inspect.isabstract(value)
    yield name, parameters(value) if builds else None
    for base in value.__mro__[1:]:
        if issubclass(base, Exception):
            yield f"{name} is a {base.__name__}", None
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    own = [member for base in value.__mro__ if is_ours(base) for member in vars(base)]
    for member in (*fields, *getattr(value, "model_fields", ()), *own):
        if not member.startswith("_") or member in ("__enter__", "__aenter__"):
            found = getattr(value, member, None)
            yield (
                f"{name}.{member}",
                parameters(found) if inspect.isroutine(found) and callable(found) else None,
            )


def names():
    for path in MODULES:
        module = importlib.import_module(path)
        own = [
            name
            for name, value in vars(module).items()
            if not name.startswith("_") and (name.isupper() or getattr(value, "__module__", "") == path)
        ]
        for name in getattr(module, "__all__", own):
            yield from describe(f"{path}.{name}", getattr(module, name))
    for found in pkgutil.walk_packages(shardgym.__path__, "shardgym."):
        if not found.name.startswith(("shardgym.__main__", "shardgym.backends.", "shardgym.integrations.")):
            module = importlib.import_module(found.name)
            for name in RESULTS:
                if getattr(getattr(module, name, None), "__module__", "") == found.name:
                    yield from describe(name, getattr(module, name), built_by_users=False)


def flags():
    for name, target in app._COMMANDS.items():
        command = cyclopts.App(default_command=pkgutil.resolve_name(target))
        yield (
            name,
            sorted(flag for argument in command.assemble_argument_collection() for flag in argument.names),
        )
    for role, parser in agent._parser()._subparsers._group_actions[0].choices.items():
        yield f"shardgym.slurm.agent {role}", sorted(parser._option_string_actions)


def surface():
    return {
        "names": dict(sorted(names())),
        "flags": dict(flags()),
        "keys": {
            "block": sorted(keys.BLOCK_KEYS),
            "shard": sorted(keys.SHARD_KEYS),
            "job file": sorted(job_file._JOB_KEYS),
            "job file group": sorted(job_nodes.GROUP_KEYS),
            "pool options": sorted(PoolOptions.__annotations__),
            "vector env options": sorted(field.name for field in dataclasses.fields(options.Options)),
            "failure kinds": sorted(typing.get_args(typing.get_type_hints(shardgym.Failure)["kind"])),
        },
    }


if __name__ == "__main__":
    sections = (
        f'"{section}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items())
        + "\n}"
        for section, entries in surface().items()
    )
    print("{" + ",\n".join(sections) + "}")
