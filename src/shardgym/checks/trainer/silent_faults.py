"""Warnings for settings with which training starts well, and goes wrong hours later or never says so."""

import re
from collections.abc import Iterator

from shardgym.checks.report import Finding, passed, warn
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.settings import Settings, rule

_HARBOR_SCAFFOLDS = ("oh", "ohsdk", "cc", "oc")
_VAL_TIMEOUT = "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC"
_35B = re.compile(r"(?<![\d.])35b", re.IGNORECASE)
_LONG_WINDOW_TOKENS = 120_000


def _is_35b(run: Settings) -> bool:
    return any(_35B.search(run.values.get(key, "")) for key in ("MODEL_PATH", "MODEL_NAME"))


def _memory_is_no_concern(run: Settings) -> bool:
    is_named = any(run.values.get(key) for key in ("MODEL_PATH", "MODEL_NAME"))
    return not run.trains or (is_named and not _is_35b(run))


@rule(
    "training_memory",
    *("MODEL_PATH", "MODEL_NAME", "N_NODES_TRAIN", "MAX_PROMPT", "MAX_RESP"),
    unless=_memory_is_no_concern,
)
def window_fits(run: Settings) -> Iterator[Finding]:
    model, key = run.model_key, run.train_nodes_key
    run.need(model, key, "MAX_PROMPT", "MAX_RESP")
    run.text(model)  # Skips the rule if only running the file could name the model.
    nodes, window = run.count(key), run.count("MAX_PROMPT") + run.count("MAX_RESP")
    if nodes == 1 and window >= _LONG_WINDOW_TOKENS:
        yield warn(
            f"a 35B model trains on one node, and MAX_PROMPT + MAX_RESP is {window:,}. "
            "Such a backward pass has peaked at 149 GB, on GPUs of 140.",
            f"Set {key}=2, or keep the sum below {_LONG_WINDOW_TOKENS:,}.",
        )
    yield passed(f"a 35B model trains on {window:,} tokens with {counted(nodes, 'node')}")


@rule("lr_scheduler", "LR_SCHEDULER")
def rate_stays_above_zero(run: Settings) -> Iterator[Finding]:
    if run.text("LR_SCHEDULER").lower() != "constant":
        yield warn(
            f"{run.said('LR_SCHEDULER')}: with total_training_steps=-1 a decaying rate is 0, "
            "and nothing is learnt.",
            "Set LR_SCHEDULER=constant, unless the number of steps is set.",
        )
    yield passed("the learning rate is constant")


def _has_no_harbor_validation(run: Settings) -> bool:
    scaffold = run.values.get("SCAFFOLD", "").strip().lower()
    return not run.trains or scaffold not in ("", *_HARBOR_SCAFFOLDS)


@rule("val_timeout", "SCAFFOLD", _VAL_TIMEOUT, unless=_has_no_harbor_validation)
def validation_has_its_own_timeout(run: Settings) -> Iterator[Finding]:
    run.need("SCAFFOLD")
    if run.has(_VAL_TIMEOUT):
        yield passed(f"validation has its own timeout, {run.count(_VAL_TIMEOUT)} s")
    else:
        yield warn(
            f"{_VAL_TIMEOUT} is not set under {run.said('SCAFFOLD')}, so validation is cut at the training "
            "timeout, and its long tasks go unscored.",
            f"Set it, such as to 4800.{run.unread_hint}",
        )


@rule("rollout_is", "ROLLOUT_IS")
def importance_sampling_keeps_samples(run: Settings) -> Iterator[Finding]:
    if run.text("ROLLOUT_IS").lower() == "sequence":
        yield warn(
            f"{run.said('ROLLOUT_IS')}: on long responses the effective sample size falls to about 0.06, "
            "which starves the gradient.",
            "Set ROLLOUT_IS=token or null.",
        )
    yield passed(f"{run.said('ROLLOUT_IS')} does not weigh whole sequences")
