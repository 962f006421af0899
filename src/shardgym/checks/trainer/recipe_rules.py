"""The topology, divisibility and path rules, for the matching keys of a NeMo RL recipe."""

import glob
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, MissingKeysError, fatal, passed, skipped
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.model_card import ModelCard
from shardgym.config.fields import shown
from shardgym.errors import ShardConfigError

_NODES, _GPUS = "cluster.num_nodes", "cluster.gpus_per_node"
_COLOCATED = "policy.generation.colocated"
_ROLLOUT_NODES, _ROLLOUT_GPUS = f"{_COLOCATED}.resources.num_nodes", f"{_COLOCATED}.resources.gpus_per_node"
_GENERATION_TP = "policy.generation.vllm_cfg.tensor_parallel_size"
_PARALLEL_SIZES = {
    "policy.megatron_cfg": (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "context_parallel_size",
    ),
    "policy.dtensor_cfg": ("tensor_parallel_size", "context_parallel_size"),
}
# These take nodes too, and how many is settled by the launcher.
_OTHER_TENANTS = (
    "on_policy_distillation.non_colocated_teachers.enabled",
    "env.nemo_gym.num_gpu_nodes",
    "env.reward_model.resources.num_nodes",
)
_MODEL_KEYS = ("policy.model_name", "policy.tokenizer.name", "teacher.model_name")
_DATA_SUFFIXES = ("data_path", "_fpath", "prompt_file")


def _count(job: Job, key: str) -> int:
    value = job.select(key)
    if value is None:
        raise MissingKeysError(key)
    if isinstance(value, str) and ("${" in value or value == "???"):
        raise CannotCheckError(f"{key} has no value yet.")
    # `oc.env` gives text.
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 1 or value % 1 != 0:
        raise ShardConfigError(f"{key} is {shown(value)}. Set it to a whole number, 1 or more.")
    return int(value)


def _generates_apart(job: Job) -> bool:
    return job.select(f"{_COLOCATED}.enabled") is False


def _share(job: Job) -> tuple[str, str]:
    """The keys of what the cluster has and of what generation takes: nodes, or a lone node's GPUs."""
    return (_GPUS, _ROLLOUT_GPUS) if _count(job, _NODES) == 1 else (_NODES, _ROLLOUT_NODES)


@register_check("recipe_topology", applies=_generates_apart)
def training_is_left_room(job: Job) -> Iterator[Finding]:
    whole, part = _share(job)
    total, rollout = _count(job, whole), _count(job, part)
    if rollout >= total:
        yield fatal(
            f"{part} ({rollout}) leaves nothing of {whole} ({total}) for training.",
            "Lower the first, or raise the second.",
        )
    if whole == _GPUS and job.select(_ROLLOUT_NODES) is not None and _count(job, _ROLLOUT_NODES) > 1:
        yield fatal(f"{_ROLLOUT_NODES} is above {_NODES} (1).", "Lower the first, or raise the second.")
    yield passed(f"generation takes {rollout} of {counted(total, 'GPU' if whole == _GPUS else 'node')}")


def _parallel_keys(job: Job) -> list[str]:
    for engine, sizes in _PARALLEL_SIZES.items():
        if job.select(f"{engine}.enabled"):
            return [f"{engine}.{size}" for size in sizes if job.select(f"{engine}.{size}") is not None]
    return []


@register_check("recipe_parallelism", applies=_parallel_keys)
def parallel_sizes_divide(job: Job) -> Finding:
    gpus = _count(job, _NODES) * _count(job, _GPUS)
    if _generates_apart(job):
        whole, part = _share(job)
        gpus -= _count(job, part) * (1 if whole == _GPUS else _count(job, _GPUS))
        if gpus <= 0:
            return skipped("no GPU is left for training.")
    keys = _parallel_keys(job)
    size = math.prod(_count(job, key) for key in keys)
    factors = " * ".join(f"{key.rpartition('.')[2]} ({_count(job, key)})" for key in keys)
    others = [key for key in _OTHER_TENANTS if job.select(key)]
    if others and size <= gpus:
        return skipped(f"the recipe does not tell how many GPUs train, as {others[0]} takes nodes too.")
    if gpus % size:
        return fatal(
            f"{keys[0].rpartition('.')[0]}: {factors} = {size} does not divide the {gpus} training GPUs.",
            f"Change one of those sizes, or {_NODES}.",
        )
    return passed(f"one copy of the model takes {size} of {counted(gpus, 'training GPU')}")


def _generates_with_vllm(job: Job) -> bool:
    is_vllm = job.select("policy.generation.backend") in (None, "vllm")
    return bool(is_vllm and job.select(_GENERATION_TP))


@register_check("recipe_generation_tp", applies=_generates_with_vllm)
def generation_tp_divides(job: Job) -> Iterator[Finding]:
    if not job.select(_MODEL_KEYS[0]):
        raise MissingKeysError(_MODEL_KEYS[0])
    size, model = _count(job, _GENERATION_TP), str(job.select(_MODEL_KEYS[0]))
    if not os.path.isdir(folder := job.local_path(model) or model):
        raise CannotCheckError(f"{_MODEL_KEYS[0]} ({model}) is not a folder on this machine.")
    yield from ModelCard.read(folder).check_heads(_GENERATION_TP, size)


def _is_spelt_as_path(text: object) -> bool:
    return isinstance(text, str) and text.startswith(("/", "./", "../", "~"))


def _data_paths(value: Any, key: str, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _data_paths(item, f"{key}.{inner}", str(inner))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from _data_paths(item, f"{key}[{position}]", name)
    elif isinstance(value, str) and name.endswith(_DATA_SUFFIXES) and "://" not in value:
        # `org/name` is a data set on the Hugging Face Hub.
        is_file = value.endswith((".jsonl", ".json", ".parquet", ".csv", ".txt", ".gz"))
        if is_file or _is_spelt_as_path(value) or value.count("/") > 1 or "${" in value:
            yield key, value


def _paths(job: Job) -> dict[str, str]:
    models = {key: job.select(key) for key in _MODEL_KEYS if _is_spelt_as_path(job.select(key))}
    return {**models, **dict(_data_paths(job.select("data"), "data", ""))}


@register_check("recipe_paths", applies=_paths)
def paths_exist(job: Job) -> Iterator[Finding]:
    keys: dict[str, list[str]] = {}
    for key, path in _paths(job).items():
        keys.setdefault(path, []).append(key)
    for path, users in keys.items():
        if "${" in path:
            yield skipped(f"{users[0]} does not resolve: {path}")
        elif (local := job.local_path(path)) is None:
            yield skipped(f"{users[0]}: {path} is under none of the container's mounts, so only it can tell.")
        elif not os.path.exists(local) and not ("*" in local and next(glob.iglob(local), None)):
            where = "" if os.path.isabs(local) else ", or run from the job's own folder"
            yield fatal(f"{', '.join(users)}: {path} does not exist.", f"Correct the path{where}.")
    yield passed(f"{counted(len(keys), 'model or data path')} found")
