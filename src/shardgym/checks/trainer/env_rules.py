"""The rules for a trainer's run.env. One whose keys are absent does not apply."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, skipped, warn
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.model_card import ModelCard, divisors
from shardgym.checks.trainer.run_env import as_switch
from shardgym.checks.trainer.tool_parsers import rules_for
from shardgym.config.fields import did_you_mean
from shardgym.errors import ShardConfigError
from shardgym.redaction import is_secret_name

_OPENHANDS = ("oh", "ohsdk")
_ENGINES = ("veomni", "fsdp", "fsdp2", "megatron")
_REGISTRY = "HARBOR_OPENSWE_IMAGE_REGISTRY"
_REPLAY_FILE = "utils/veomni/router_replay.py"
_PATH_NAME = re.compile(r"(^|_)(PATHS?|FILES?|DIR|ROOT|FOLDER|KUBECONFIG)$")
_PATH_VALUE = re.compile(r"\.{0,2}/[^\s:]*")
# Search lists, and paths of another machine or of a URL.
_NOT_LOCAL = re.compile(
    r"^(PATH|LD_\w+|\w*LIBRARY_PATH|\w*INCLUDE_PATH|PKG_CONFIG_PATH|PYTHONPATH)$"
    r"|(^|_)(URL|URI|API|ENDPOINT|ROUTE|PREFIX|REMOTE|CONTAINER|POD|MOUNTS?)(_|$)"
)
_OUTPUT = re.compile(
    r"(^|_)(OUT|OUTPUTS?|LOGS?|SAVE|RESULTS?|CACHE|TMP|TEMP|TMPDIR|DUMP|WANDB|TENSORBOARD)(_|$)"
    r"|(CKPTS?|CHECKPOINTS?)_(DIR|ROOT)$|_DEBUG_FILE$"
)
_INPUT = re.compile(r"(^|_)(LOAD|RESUME|INIT)(_|$)")


def _is_set(job: Job, key: str) -> bool:
    return bool(job.env.get(key, "").strip() or (job.run_env and key in job.run_env.unknown))


def _has(*keys: str) -> Callable[[Job], bool]:
    return lambda job: all(_is_set(job, key) for key in keys)


def _text(job: Job, key: str) -> str:
    if job.run_env and key in job.run_env.unknown:
        raise CannotCheckError(f"{key}: {job.run_env.unknown[key]}.")
    return job.env.get(key, "").strip()


def _count(job: Job, key: str, least: int = 1) -> int:
    text = _text(job, key)
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise ShardConfigError(f"{key} is {text!r:.60}. Set it to a whole number, {least} or more.")
    return int(text)


def _is_on(job: Job, key: str) -> bool:
    if (switch := as_switch(_text(job, key))) is None:
        raise ShardConfigError(f"{key} is {_text(job, key)!r:.60}, neither on nor off. Write True or False.")
    return switch


def _located(job: Job, path: str) -> Path:
    """A relative path may count from here or from the file's folder: that is up to the launcher."""
    beside = (job.run_env.path.parent if job.run_env else Path()) / path
    return beside if not os.path.exists(path) and os.path.exists(beside) else Path(path)


def _model(job: Job) -> ModelCard:
    return ModelCard.read(_located(job, _text(job, "MODEL_PATH")))


@register_check("run_env", applies=lambda job: job.run_env)
def file_reads(job: Job) -> Iterator[Finding]:
    if job.run_env:
        yield from job.run_env.findings
        if not (count := len(job.env) + len(job.run_env.unknown)):
            yield warn(f"{job.source} sets no variable.", "Check that this is the right file.")
        yield passed(f"{job.source} sets {counted(count, 'variable')}")


@register_check("topology", applies=_has("NNODES", "N_NODES_TRAIN", "N_NODES_ROLLOUT"))
def nodes_add_up(job: Job) -> Finding:
    total, train, rollout = (
        _count(job, "NNODES"),
        _count(job, "N_NODES_TRAIN"),
        _count(job, "N_NODES_ROLLOUT", 0),
    )
    if total == train + rollout:
        return passed(f"{train} training + {rollout} rollout = {counted(total, 'node')}")
    return fatal(
        f"NNODES ({total}) differs from N_NODES_TRAIN + N_NODES_ROLLOUT ({train} + {rollout}).",
        f"Set NNODES={train + rollout}, or change the split.",
    )


@register_check("sequence_parallel", applies=_has("SP_SIZE", "N_NODES_TRAIN", "NGPUS_PER_NODE"))
def sequence_parallel_divides(job: Job) -> Finding:
    size, gpus = _count(job, "SP_SIZE"), _count(job, "N_NODES_TRAIN") * _count(job, "NGPUS_PER_NODE")
    if gpus % size == 0:
        return passed(f"SP_SIZE ({size}) divides {counted(gpus, 'training GPU')}")
    return fatal(
        f"SP_SIZE ({size}) does not divide N_NODES_TRAIN * NGPUS_PER_NODE ({gpus}).",
        f"Set it to one of {divisors(gpus)}.",
    )


@register_check("generation_tp", applies=_has("GEN_TP", "MODEL_PATH"))
def generation_tp_divides(job: Job) -> Iterator[Finding]:
    size = _count(job, "GEN_TP")
    yield from _model(job).check_heads("GEN_TP", size)


def _model_names(job: Job) -> Iterator[str]:
    """The surest first. A folder far up the path may be named after another model than the one inside."""
    *parents, last = Path(_text(job, "MODEL_PATH") or ".", "").parts or ("",)
    yield from (last, *(part for part in parents if part.startswith("models--")), _text(job, "MODEL_NAME"))
    try:
        types = _model(job).types
    except (CannotCheckError, ShardConfigError):
        return
    yield from types
    families = {re.sub(r"[^a-z].*", "", name) for name in types}
    yield from (part for part in reversed(parents) if part.lower().startswith(tuple(families)))


@register_check(
    "tool_parser",
    applies=lambda job: (
        _is_set(job, "TOOL_PARSER") and (_is_set(job, "MODEL_PATH") or _is_set(job, "MODEL_NAME"))
    ),
)
def tool_parser_suits(job: Job) -> Finding:
    parser, rules = _text(job, "TOOL_PARSER"), rules_for(_model_names(job))
    scaffold = _text(job, "SCAFFOLD").lower() if any(rule.scaffolds for rule in rules) else ""
    rule = next((rule for rule in rules if not rule.scaffolds or scaffold in rule.scaffolds), None)
    if rule is None:
        if rules and not scaffold:
            return skipped("this model's parser depends on SCAFFOLD, which is not set.")
        what = f"under SCAFFOLD={scaffold}" if rules else "by any of its names"
        return skipped(f"the table does not list this model {what}. register_tool_parser adds it.")
    under = f" under SCAFFOLD={scaffold}" if rule.scaffolds else ""
    if parser == rule.parser:
        return passed(f"{parser} suits the model{under}")
    return fatal(f"TOOL_PARSER={parser} does not suit the model{under}.", f"Set TOOL_PARSER={rule.parser}.")


@register_check("veomni", applies=_has("MODEL_ENGINE"))
def veomni_options(job: Job) -> Iterator[Finding]:
    engine = _text(job, "MODEL_ENGINE")
    if engine.lower() not in _ENGINES and (hint := did_you_mean(engine, _ENGINES)):
        yield warn(f"MODEL_ENGINE={engine} is no engine that these rules know.", hint.strip())
    for key in ("FUSED_KERNELS", "ACTIVATION_OFFLOAD") if engine.lower() == "veomni" else ():
        if _is_on(job, key):
            yield fatal(f"MODEL_ENGINE=veomni does not work with {key} on.", f"Set {key}=False.")
    yield passed(f"no option conflicts with MODEL_ENGINE={engine}")


def _replay_has_context(job: Job) -> bool:
    return _is_set(job, "ENABLE_R3") and (_is_set(job, "MODEL_PATH") or _has("MODEL_ENGINE", "SP_SIZE")(job))


@register_check("routing_replay", applies=_replay_has_context)
def routing_replay_suits(job: Job) -> Iterator[Finding]:
    replay = _is_on(job, "ENABLE_R3")
    is_fsdp = replay and _text(job, "MODEL_ENGINE").lower().startswith("fsdp")
    if is_fsdp and _is_set(job, "SP_SIZE") and (size := _count(job, "SP_SIZE")) > 1:
        yield fatal(
            f"ENABLE_R3 does not work on FSDP with SP_SIZE above 1 (it is {size}).",
            "Set SP_SIZE=1 or MODEL_ENGINE=veomni, or turn ENABLE_R3 off.",
        )
    if _is_set(job, "MODEL_PATH"):
        model = _model(job)
        if replay and not model.is_moe:
            yield fatal(f"ENABLE_R3 is on, and {model.file} is a dense model.", "Set ENABLE_R3=False.")
        if model.is_moe and not replay:
            yield warn(
                "ENABLE_R3 is off on a MoE model, so training may pick other experts than the rollout did.",
                "Set ENABLE_R3=True.",
            )
    yield passed(f"ENABLE_R3 is {'on' if replay else 'off'}, which suits the job")


@register_check(
    "verl", applies=lambda job: _is_set(job, "ENABLE_R3") and as_switch(job.env.get("ENABLE_R3", "1"))
)
def verl_has_replay(job: Job) -> Finding:
    _text(job, "ENABLE_R3")
    spec = find_spec("verl")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    if not folders:
        return skipped("verl is not installed for this Python.")
    if any(Path(folder, _REPLAY_FILE).is_file() for folder in folders):
        return passed(f"{folders[0]} has {_REPLAY_FILE}")
    return fatal(
        f"ENABLE_R3 is on, and the verl in {folders[0]} lacks {_REPLAY_FILE}.",
        "Install a verl that has it, or set ENABLE_R3=False.",
    )


@register_check("agent_name", applies=_has("AGENT_NAME", "SCAFFOLD"))
def agent_name_is_null(job: Job) -> Finding:
    scaffold = _text(job, "SCAFFOLD")
    if scaffold.lower() in _OPENHANDS and (name := _text(job, "AGENT_NAME")).lower() != "null":
        return fatal(f"AGENT_NAME={name} must be null under SCAFFOLD={scaffold}.", "Set AGENT_NAME=null.")
    return passed(f"AGENT_NAME suits SCAFFOLD={scaffold}")


@register_check("sandbox_backend", applies=_has("BACKEND"))
def sandbox_backend_is_complete(job: Job) -> Iterator[Finding]:
    backend = _text(job, "BACKEND")
    if backend.lower() != "docker":
        registry = _is_set(job, _REGISTRY) and job.env.get(_REGISTRY) != "null"
        if registry == (as_switch(_text(job, "INLINE_BUILD")) is not False):
            yield fatal(
                f"BACKEND={backend} needs one source of images, and has {'both' if registry else 'neither'} "
                f"of {_REGISTRY} and INLINE_BUILD.",
                "Set exactly one of them.",
            )
        kubeconfig = _text(job, "K8S_KUBECONFIG")
        if not kubeconfig or not os.path.isfile(_located(job, kubeconfig)):
            seen = f"{kubeconfig} is no file" if kubeconfig else "is not set"
            yield fatal(f"BACKEND={backend}, and K8S_KUBECONFIG {seen}.", "Point it at the kubeconfig file.")
    yield passed(f"BACKEND={backend} has what it needs")


def _paths(job: Job) -> dict[str, list[str]]:
    """The local paths in each variable, known by its name or by its value."""
    found = {}
    for key, value in job.env.items():
        # A list is written as Hydra takes it, [a.parquet,b.parquet], or as a search path, /a:/b.
        separator = ",|:(?=/[^/])" if _PATH_NAME.search(key) and value.startswith("/") else ","
        listed = [item.strip(" '\"") for item in re.split(separator, value.strip().strip("[]"))]
        paths = [value] if os.path.exists(value) else [item for item in listed if item and "://" not in item]
        paths = [path for path in paths if as_switch(path) is None and not path.isdigit()]
        is_path = _PATH_NAME.search(key) or (
            all(map(_PATH_VALUE.fullmatch, paths)) and not is_secret_name(key)
        )
        if paths and is_path and not _NOT_LOCAL.search(key):
            found[key] = paths
    return found


def _unknown_paths(job: Job) -> list[str]:
    unknown = job.run_env.unknown if job.run_env else ()
    return [
        key
        for key in unknown
        if _PATH_NAME.search(key) and not (_NOT_LOCAL.search(key) or _OUTPUT.search(key))
    ]


@register_check("paths", applies=lambda job: _paths(job) or _unknown_paths(job))
def paths_exist(job: Job) -> Iterator[Finding]:
    found = _paths(job)
    for key, paths in found.items():
        for path in paths:
            if os.path.exists(_located(job, path)) or ("*" in path and next(glob.iglob(path), None)):
                continue
            if _INPUT.search(key) or not _OUTPUT.search(key):
                yield fatal(f"{key}: {path} does not exist.", "Correct the path, or unset the variable.")
            elif not os.path.isdir(os.path.dirname(os.path.abspath(path))):
                yield warn(f"{key}: neither {path} nor its parent exists.", "Check it, or create the folder.")
    if unknown := _unknown_paths(job):
        yield skipped(f"{', '.join(unknown)} can be told only by running the file.")
    yield passed(f"{', '.join(found)} checked")
