"""What checks look at."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

from shardgym.backends.nemo_gym import spec as gym_spec
from shardgym.checks.nodes import NodesLike
from shardgym.checks.report import CannotCheckError
from shardgym.config.backend_specs import Survey, spec_of
from shardgym.config.block import find_block
from shardgym.config.parsing import draft_plan, missing_variables
from shardgym.config.plan import ShardPlan, ShardSpec
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.placement.replicas import ReplicaLayout, lay_out
from shardgym.redaction import find_secrets

if TYPE_CHECKING:
    from shardgym.backends.base import Catalog
    from shardgym.backends.nemo_gym.offline import Resolved
    from shardgym.checks.trainer.sourcing import RunEnv

DataLike: TypeAlias = str | os.PathLike[str] | Iterable[Any]
DefaultsLike: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NO_DEFAULTS = "defaults lie beneath a run.env, and {} is none. A recipe names its own, under `defaults:`."


@dataclass(repr=False)
class Job:
    """A check reads these three, and changes none of them.

    `recipe` is the whole resolved recipe, and empty for a run.env. `plan` is None if there is no Gym block;
    where the block has bad values, it holds defaults in their place. `env` has a run.env's variables.
    """

    recipe: Mapping[Any, Any] = field(default_factory=dict)
    plan: ShardPlan | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    source: str | None = None
    readable: bool = True
    source_problems: Sequence[ConfigProblem] = ()
    block: Mapping[Any, Any] = field(default_factory=dict)
    plan_problems: Sequence[ConfigProblem] = ()
    run_env: "RunEnv | None" = None
    data: DataLike | None = None
    route: str | None = None
    nodes: NodesLike | None = None
    ray_ports: Mapping[str, range] | range | None = None
    #: If the job runs in a container: the folder of this machine that each mount point shows.
    mounts: Mapping[str, str] | None = None

    def select(self, dotted: str) -> Any:
        """The recipe's value at a key path such as `cluster.num_nodes`; None if it is absent."""
        value: Any = self.recipe
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def local_path(self, path: str) -> str | None:
        """Where a path of the job is on this machine; None if only its container's image could have it."""
        seen = PurePosixPath(path := os.path.expanduser(path))
        if self.mounts is None or not seen.is_absolute():
            return path
        point = max(filter(seen.is_relative_to, self.mounts), key=len, default=None)
        return None if point is None else str(self.mounts[point] / seen.relative_to(point))

    @property
    def shards(self) -> tuple[ShardSpec, ...]:
        return self.plan.shards if self.plan else ()

    @property
    def gym_shards(self) -> list[ShardSpec]:
        return [shard for shard in self.shards if shard.backend == gym_spec.NAME]

    def need_plan(self) -> ShardPlan:
        """The plan, if its shards can be told apart. Else the check is skipped."""
        names = [shard.name for shard in self.shards]
        if self.plan is None or not names or not all(names) or len(set(names)) < len(names):
            raise CannotCheckError("the plan has no usable shards.")
        return self.plan

    @cached_property
    def layouts(self) -> list[ReplicaLayout]:
        try:
            return lay_out(self.need_plan())
        except ShardConfigError:
            raise CannotCheckError("the replicas cannot all be given ports.") from None

    @cached_property
    def _surveys(self) -> Mapping[str, Survey]:
        """What each shard's backend can tell of it without running it."""
        by_backend: dict[str, list[ShardSpec]] = {}
        for shard in self.need_plan().shards:
            usable = _with_stand_ins(shard) if self.source_problems else shard
            by_backend.setdefault(shard.backend, []).append(usable)
        surveys: dict[str, Survey] = {}
        for backend, shards in by_backend.items():
            surveys.update(spec_of(backend).survey(shards, self._is_unseen))
        return {shard.name: surveys[shard.name] for shard in self.shards}

    def _is_unseen(self, path: str) -> bool:
        """Whether this is a path in the job's container, which this machine lacks."""
        moved = os.path.isabs(path) and self.local_path(path) != os.path.normpath(path)
        return moved and self.mounts is not None and not os.path.exists(path)

    @cached_property
    def resolved(self) -> "Mapping[str, Resolved]":
        """What Gym makes of each of its shards."""
        surveys = self._surveys
        return {shard.name: surveys[shard.name].details for shard in self.gym_shards}

    def catalogs(self) -> "tuple[dict[str, Catalog], str]":
        """What each shard hosts, of those where that is known; and why it is not known for the others."""
        catalogs = {name: each.catalog for name, each in self._surveys.items() if each.catalog is not None}
        return catalogs, " ".join(
            dict.fromkeys(each.unknown for each in self._surveys.values() if each.unknown)
        )

    @cached_property
    def secrets(self) -> tuple[str, ...]:
        shards = [(shard.config, shard.options, shard.settings, shard.runtime_env) for shard in self.shards]
        rest = [shards, self.env, dict(os.environ)]
        try:
            return find_secrets([self.recipe, rest])
        except RecursionError:  # The caller's mapping holds itself.
            return find_secrets(rest)


def load_job(cfg: object, overrides: Sequence[str] = (), defaults: DefaultsLike = ()) -> Job:
    """What can be read of a config or a run.env. Whatever is wrong with it is kept for the checks."""
    templates = [Path(defaults)] if isinstance(defaults, str | os.PathLike) else list(map(Path, defaults))
    if not isinstance(cfg, str | os.PathLike):
        if templates:
            raise ShardConfigError(_NO_DEFAULTS.format(f"a {type(cfg).__name__}"))
        if overrides:
            raise ShardConfigError("overrides apply to a file. Pass the recipe's path, or use load_config.")
        if isinstance(cfg, ShardPlan):
            return Job(plan=cfg, plan_problems=missing_variables(cfg.required_env, cfg.key("required_env")))
        return _job_of(cfg, Job(recipe=_plain(cfg)))

    from shardgym.checks.trainer.run_env import is_run_env, read_run_env
    from shardgym.config.loading import read_recipe

    source = os.fspath(cfg)
    try:
        if is_run_env(source, has_defaults=bool(templates)):
            run_env = read_run_env(source, overrides, templates)
            return Job(env=run_env.values, run_env=run_env, source=source)
        recipe, problems = read_recipe(source, overrides).resolve()
    except ShardConfigError as error:
        return Job(source=source, source_problems=error.problems, readable=False)
    if templates:
        raise ShardConfigError(_NO_DEFAULTS.format(source))
    return _job_of(recipe, Job(recipe=recipe, source=source, source_problems=problems))


def _job_of(cfg: object, job: Job) -> Job:
    try:
        job.block, path = find_block(cfg)
        is_trainers = not path and "policy" in job.block and not {"shards", "config_paths"} & set(job.block)
        if not is_trainers or job.select("env.should_use_nemo_gym"):
            job.plan, problems = draft_plan(cfg)
            # A value that did not resolve has been reported as that.
            job.plan_problems = [p for p in problems if not (job.source_problems and "${" in p.message)]
    except ShardConfigError as error:
        job.plan_problems = error.problems
    return job


def recipe_of(cfg: object) -> Mapping[Any, Any]:
    """The whole recipe of any config; empty for a `ShardPlan`, which has none."""
    return load_job(cfg).recipe if isinstance(cfg, str | os.PathLike) else _plain(cfg)


def _plain(cfg: object) -> Mapping[Any, Any]:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(cfg, omegaconf.DictConfig):
        return cfg if isinstance(cfg, Mapping) else {}
    from shardgym.config.interpolation import Interpolator

    tree = omegaconf.OmegaConf.to_container(cfg, resolve=False)
    return dict(Interpolator(tree).resolve(tree, (), []))


def _with_stand_ins(shard: ShardSpec) -> ShardSpec:
    """The shard with plain text for what did not resolve, so that Gym can go on to the rest."""

    def fill(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [fill(item) for item in value]
        unresolved = isinstance(value, str) and not value.startswith(("${copy:", "${inherit_from:"))
        return value.replace("${", "<").replace("}", ">") if unresolved and "${" in value else value

    return replace(shard, config=fill(shard.config))
