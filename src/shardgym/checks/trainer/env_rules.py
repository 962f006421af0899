"""The rules for a trainer's run.env. One with none of its keys does not apply, and one with some is skipped."""

import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import CannotCheckError, Finding, fatal, lacking, passed, skipped, warn
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.model_card import divisors
from shardgym.checks.trainer.run_env import as_switch
from shardgym.checks.trainer.settings import ENGINES, Settings, compare_spellings, doubly_spelt, rule
from shardgym.checks.trainer.tool_parsers import rules_for
from shardgym.config.fields import did_you_mean
from shardgym.errors import ShardConfigError

_OPENHANDS = ("oh", "ohsdk")
_GPUS_PER_NODE = 8
_PARSER, _AGENT, _OFFLOAD = "TOOL_CALL_PARSER", "HARBOR_AGENT_NAME", "ENABLE_ACTIVATION_OFFLOAD"
_REGISTRY, _INLINE = "HARBOR_OPENSWE_IMAGE_REGISTRY", "HARBOR_K8S_INLINE_BUILD"
_REPLAY_FILE = "utils/veomni/router_replay.py"


@register_check("run_env", applies=lambda job: job.run_env)
def file_reads(job: Job) -> Iterator[Finding]:
    if job.run_env:
        yield from job.run_env.findings
        if not (count := len(job.env) + len(job.run_env.unknown)):
            yield warn(f"{job.source} sets no variable.", "Check that this is the right file.")
        beneath = len(job.run_env.templates)
        who = f"{job.source} and {counted(beneath, 'template')} set" if beneath else f"{job.source} sets"
        yield passed(f"{who} {counted(count, 'variable')}")


@register_check("spellings", applies=doubly_spelt)
def spellings_agree(job: Job) -> Iterator[Finding]:
    return compare_spellings(job)


@rule("topology", "NNODES", "N_NODES_TRAIN", "N_NODES_ROLLOUT")
def nodes_add_up(run: Settings) -> Iterator[Finding]:
    run.need("NNODES", "N_NODES_TRAIN", "N_NODES_ROLLOUT")
    total, train, rollout = run.count("NNODES"), run.count("N_NODES_TRAIN"), run.count("N_NODES_ROLLOUT", 0)
    if total != train + rollout:
        yield fatal(
            f"NNODES ({total}) differs from N_NODES_TRAIN + N_NODES_ROLLOUT ({train} + {rollout}).",
            f"Set NNODES={train + rollout}, or change the split.",
        )
    yield passed(f"{train} training + {rollout} rollout = {counted(total, 'node')}")


@rule("sequence_parallel", "SP_SIZE", "N_NODES_TRAIN", "NGPUS_PER_NODE", unless=lambda run: not run.trains)
def sequence_parallel_divides(run: Settings) -> Iterator[Finding]:
    run.need("SP_SIZE", nodes := run.train_nodes_key)
    is_stated = run.has("NGPUS_PER_NODE")
    size = run.count("SP_SIZE")
    gpus = run.count(nodes) * (run.count("NGPUS_PER_NODE") if is_stated else _GPUS_PER_NODE)
    assumed = "" if is_stated else f", at the default of {_GPUS_PER_NODE} a node"
    if gpus % size:
        yield fatal(
            f"SP_SIZE ({size}) does not divide {nodes} * NGPUS_PER_NODE ({gpus}{assumed}).",
            f"Set it to one of {divisors(gpus)}.",
        )
    yield passed(f"SP_SIZE ({size}) divides {counted(gpus, 'training GPU')}{assumed}")


@rule("generation_tp", "GEN_TP", "MODEL_PATH")
def generation_tp_divides(run: Settings) -> Iterator[Finding]:
    run.need("GEN_TP", "MODEL_PATH")
    size = run.count("GEN_TP")
    yield from run.model().check_heads(run.name("GEN_TP"), size)


def _model_names(run: Settings) -> Iterator[str]:
    """The surest first. A folder far up the path may be named after another model than the one inside."""
    *parents, last = Path(run.text("MODEL_PATH") or ".", "").parts or ("",)
    yield from (last, *(part for part in parents if part.startswith("models--")), run.text("MODEL_NAME"))
    try:
        types = run.model().types
    except (CannotCheckError, ShardConfigError):
        return
    yield from types
    families = {re.sub(r"[^a-z].*", "", name) for name in types}
    yield from (part for part in reversed(parents) if part.lower().startswith(tuple(families)))


@rule("tool_parser", _PARSER, "MODEL_PATH", "MODEL_NAME")
def tool_parser_suits(run: Settings) -> Iterator[Finding]:
    run.need(_PARSER, run.model_key)
    parser, rules = run.text(_PARSER), rules_for(_model_names(run))
    scaffold = run.text("SCAFFOLD").lower() if any(each.scaffolds for each in rules) else ""
    known = next((each for each in rules if not each.scaffolds or scaffold in each.scaffolds), None)
    if known is None:
        run.need(*["SCAFFOLD"] if rules else [])
        what = f"under SCAFFOLD={scaffold}" if rules else "by any of its names"
        raise CannotCheckError(f"the table does not list this model {what}. register_tool_parser adds it.")
    under = f" under SCAFFOLD={scaffold}" if known.scaffolds else ""
    if parser != known.parser:
        # The launcher takes any parser under OpenCode, which has its own config. vLLM still gets this one.
        level = warn if run.values.get("SCAFFOLD", "").lower() == "oc" and not known.scaffolds else fatal
        remedy = f"Set {run.name(_PARSER)}={known.parser}."
        yield level(f"{run.said(_PARSER)} does not suit the model{under}.", remedy)
    yield passed(f"{parser} suits the model{under}")


@rule("veomni", "MODEL_ENGINE", "FUSED_KERNELS", _OFFLOAD)
def veomni_options(run: Settings) -> Iterator[Finding]:
    run.need("MODEL_ENGINE")
    engine, said = run.text("MODEL_ENGINE"), run.said("MODEL_ENGINE")
    if engine.lower() not in ENGINES and (hint := did_you_mean(engine, ENGINES)):
        yield warn(f"{said} is no engine that these rules know.", hint.strip())
    options = ("FUSED_KERNELS", _OFFLOAD) if engine.lower() == "veomni" else ()
    for key in filter(run.is_on, options):
        yield fatal(f"{said} does not work with {run.name(key)} on.", f"Set {run.name(key)}=False.")
    run.need(*options)
    yield passed(f"no option conflicts with {said}")


@rule(
    "routing_replay",
    *("ENABLE_R3", "MODEL_PATH", "MODEL_ENGINE", "SP_SIZE"),
    unless=lambda run: not (run.trains or run.has("ENABLE_R3")),
)
def routing_replay_suits(run: Settings) -> Iterator[Finding]:
    run.need("ENABLE_R3")
    replay = run.is_on("ENABLE_R3")
    is_fsdp = replay and run.text("MODEL_ENGINE").lower().startswith("fsdp")
    if absent := run.absent("MODEL_PATH", *["MODEL_ENGINE"] * replay, *["SP_SIZE"] * is_fsdp):
        yield lacking(absent)
    if is_fsdp and run.has("SP_SIZE") and (size := run.count("SP_SIZE")) > 1:
        yield fatal(
            f"ENABLE_R3 does not work on FSDP with SP_SIZE above 1 (it is {size}).",
            f"Set SP_SIZE=1 or {run.name('MODEL_ENGINE')}=veomni, or turn ENABLE_R3 off.",
        )
    if run.has("MODEL_PATH"):
        model = run.model()
        if replay and not model.is_moe:
            yield fatal(f"ENABLE_R3 is on, and {model.file} is a dense model.", "Set ENABLE_R3=False.")
        if model.is_moe and not replay:
            yield warn(
                "ENABLE_R3 is off on a MoE model, so training may pick other experts than the rollout did.",
                "Set ENABLE_R3=True.",
            )
    yield passed(f"ENABLE_R3 is {'on' if replay else 'off'}, which suits the job")


@rule("verl", "ENABLE_R3", unless=lambda run: not as_switch(run.text("ENABLE_R3")))
def verl_has_replay(run: Settings) -> Iterator[Finding]:
    spec = find_spec("verl")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    if not folders:
        yield skipped("verl is not installed for this Python.")
    elif any(Path(folder, _REPLAY_FILE).is_file() for folder in folders):
        yield passed(f"{folders[0]} has {_REPLAY_FILE}")
    else:
        yield fatal(
            f"ENABLE_R3 is on, and the verl in {folders[0]} lacks {_REPLAY_FILE}.",
            "Install a verl that has it, or set ENABLE_R3=False.",
        )


@rule("agent_name", _AGENT, "SCAFFOLD")
def agent_name_is_null(run: Settings) -> Iterator[Finding]:
    run.need("SCAFFOLD")
    scaffold = run.said("SCAFFOLD")
    if run.text("SCAFFOLD").lower() not in _OPENHANDS:
        yield passed(f"{scaffold} takes any agent name")
        return
    run.need(_AGENT)
    if run.text(_AGENT).lower() != "null":
        yield fatal(f"{run.said(_AGENT)} must be null under {scaffold}.", f"Set {run.name(_AGENT)}=null.")
    yield passed(f"{run.name(_AGENT)} suits {scaffold}")


@rule("sandbox_backend", "BACKEND", _REGISTRY, _INLINE, "K8S_KUBECONFIG")
def sandbox_backend_is_complete(run: Settings) -> Iterator[Finding]:
    run.need("BACKEND")
    backend = run.said("BACKEND")
    if run.text("BACKEND").lower() != "docker":
        yield from _image_source(run, backend)
        kubeconfig = run.text("K8S_KUBECONFIG")
        if not kubeconfig or not os.path.isfile(run.located(kubeconfig)):
            seen, hint = (f"{kubeconfig} is no file", "") if kubeconfig else ("is not set", run.unread_hint)
            yield fatal(f"{backend}, and K8S_KUBECONFIG {seen}.", f"Point it at the kubeconfig file.{hint}")
    yield passed(f"{backend} has what it needs")


def _image_source(run: Settings, backend: str) -> Iterator[Finding]:
    registry = run.has(_REGISTRY) and run.values.get(run.name(_REGISTRY)) != "null"
    inline = as_switch(run.text(_INLINE)) is not False
    sources = f"{run.name(_REGISTRY)} and {run.name(_INLINE)}"
    if registry and inline:
        yield fatal(f"{backend} needs one source of images, and has both of {sources}.", "Set exactly one.")
    # A benchmark's tasks name their own images, so an evaluation needs neither.
    elif run.trains and not (registry or inline):
        problem = f"{backend} needs one source of images, and has neither of {sources}."
        yield fatal(problem, f"Set exactly one.{run.unread_hint}")
