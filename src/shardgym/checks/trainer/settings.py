"""A run file's variables as the rules see them: under either spelling, and with their origin."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardgym.checks.job import Job
from shardgym.checks.registry import CheckFunction, register_check
from shardgym.checks.report import CannotCheckError, Finding, MissingKeysError, fatal, passed, skipped, warn
from shardgym.checks.trainer.model_card import ModelCard
from shardgym.checks.trainer.run_env import as_switch
from shardgym.checks.trainer.sourcing import Layer, Origin, RunEnv
from shardgym.errors import ShardConfigError

#: What Lego-RL's launcher reads, and what its manual and older run files say. Rules use the first.
SPELLINGS = {
    "TOOL_CALL_PARSER": "TOOL_PARSER",
    "ENABLE_ACTIVATION_OFFLOAD": "ACTIVATION_OFFLOAD",
    "HARBOR_AGENT_NAME": "AGENT_NAME",
    "HARBOR_K8S_INLINE_BUILD": "INLINE_BUILD",
    "GEN_TP": "gen_tp",
    "MODEL_ENGINE": "ENGINE",
    "TRAINING_MODE": "TRAIN_MODE",
    "HARBOR_OPENSWE_IMAGE_REGISTRY": "IMAGE_REGISTRY",
    "HARBOR_VAL_AGENT_MAX_TIMEOUT_SEC": "VAL_TIMEOUT",
}
ENGINES = ("veomni", "fsdp", "fsdp2", "megatron")
_SWITCHES = ("ENABLE_ACTIVATION_OFFLOAD", "HARBOR_K8S_INLINE_BUILD")
_OF_TRAINING = (
    *("MODEL_ENGINE", "TRAINING_MODE", "N_NODES_TRAIN", "N_NODES_ROLLOUT", "SP_SIZE", "LR_SCHEDULER"),
    *("TRAIN_FILES", "VAL_FILES", "VAL_INDEX", "ROLLOUT_IS", "FUSED_KERNELS", "ENABLE_ACTIVATION_OFFLOAD"),
)
_OF_SERVING = ("DATASET_PATH", "DATASET_NAME", "INDEX_FILE", "INSTANCES_FILE", "OUTPUT_INDEX")


class Settings:
    """`picked` says which spelling to read, of keys that have both."""

    def __init__(self, job: Job, picked: Mapping[str, str] | None = None) -> None:
        self.values = job.env
        self.run_env = job.run_env or RunEnv(Path())
        self._picked = picked or {}

    def spellings(self, key: str) -> list[str]:
        """Those that are set. The run file's comes before a template's, and an override stands alone."""
        names = [name for name in (key, SPELLINGS.get(key)) if name and self._holds(name)]
        # verl's own scripts say ENGINE=vllm, and mean the rollout's.
        if "ENGINE" in names and self.values.get("ENGINE", "").strip().lower() not in ENGINES:
            names.remove("ENGINE")
        names.sort(key=lambda name: self.origin(name).layer)
        return [name for name in names if self.origin(name).layer is Layer.OVERRIDE] or names

    def _holds(self, name: str) -> bool:
        return bool(self.values.get(name, "").strip()) or name in self.run_env.unknown

    def origin(self, name: str) -> Origin:
        return self.run_env.origins.get(name, Origin(Layer.RUN_FILE, str(self.run_env.path)))

    def source(self, name: str) -> str:
        """A sentence to append, as the user would look in vain in the run file for a template's value."""
        origin = self.origin(name)
        return f" {name} comes from {origin.where}." if origin.layer is Layer.TEMPLATE else ""

    def name(self, key: str) -> str:
        """The key as this job spells it."""
        return self._picked.get(key) or next(iter(self.spellings(key)), key)

    def has(self, *keys: str) -> bool:
        """Whether any of these is set, and not empty."""
        return any(map(self.spellings, keys))

    def absent(self, *keys: str) -> list[str]:
        return [key for key in keys if not self.has(key)]

    def need(self, *keys: str) -> None:
        """Skips the rule, unless all of these are set."""
        if absent := self.absent(*keys):
            raise MissingKeysError(*absent)

    def text(self, key: str) -> str:
        """Empty if the key is not set. Skips the rule if only running the file could tell."""
        if (name := self.name(key)) in self.run_env.unknown:
            if name in self.run_env.by_model and key != "MODEL_PATH":
                self.need("MODEL_PATH")
                return self.run_env.by_model[name][0 if self.model().is_moe else 1]
            raise CannotCheckError(f"{name}: {self.run_env.unknown[name]}.")
        return self.values.get(name, "").strip()

    def said(self, key: str) -> str:
        return f"{self.name(key)}={self.text(key)}"

    def count(self, key: str, least: int = 1) -> int:
        text = self.text(key)
        if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
            remedy = f"Set it to a whole number, {least} or more."
            raise ShardConfigError(f"{self.name(key)} is {text!r:.60}. {remedy}")
        return int(text)

    def is_on(self, key: str) -> bool:
        if (switch := as_switch(text := self.text(key))) is None:
            raise ShardConfigError(
                f"{self.name(key)} is {text!r:.60}, neither on nor off. Write True or False."
            )
        return switch

    def located(self, path: str) -> Path:
        """A relative path may count from here or from the file's folder: that is up to the launcher."""
        beside = self.run_env.path.parent / path
        return beside if not os.path.exists(path) and os.path.exists(beside) else Path(path)

    def model(self) -> ModelCard:
        return ModelCard.read(self.located(self.text("MODEL_PATH")))

    @property
    def trains(self) -> bool:
        """False for a file that only evaluates a model, or samples from it."""
        return self.has(*_OF_TRAINING) or not self.has(*_OF_SERVING)

    @property
    def model_key(self) -> str:
        return "MODEL_NAME" if self.has("MODEL_NAME") else "MODEL_PATH"

    @property
    def train_nodes_key(self) -> str:
        """A synchronous run trains on all its nodes, and need not split them."""
        is_sync = self.values.get(self.name("TRAINING_MODE"), "").strip().lower() == "sync"
        return "NNODES" if is_sync and not self.has("N_NODES_TRAIN") else "N_NODES_TRAIN"

    @property
    def unread_hint(self) -> str:
        """For a finding about a key that is absent."""
        return " If a template sets it, pass --defaults." if self.run_env.lacks_templates else ""


Rule = Callable[[Settings], Iterable[Finding]]


def rule(
    name: str, *keys: str, unless: Callable[[Settings], object] | None = None
) -> Callable[[Rule], CheckFunction]:
    """Register a rule, which applies where any of its `keys` is set."""

    def applies(job: Job) -> bool:
        settings = Settings(job)
        return settings.has(*keys) and not (unless and unless(settings))

    def register(function: Rule) -> CheckFunction:
        @functools.wraps(function)
        def run(job: Job) -> Iterator[Finding]:
            for settings in _readings(job):
                yield from (_with_origins(found, settings, keys) for found in _judge(function, settings))

        return register_check(name, applies=applies)(run)

    return register


def _judge(function: Rule, settings: Settings) -> Iterator[Finding]:
    """What ends one reading must not end the other."""
    try:
        yield from function(settings)
    except CannotCheckError as reason:
        yield reason.finding
    except ShardConfigError as error:
        yield from map(fatal, error.problems)


def _readings(job: Job) -> Iterator[Settings]:
    """Of a key with two values, judge both the one that the launcher takes and the one that was meant."""
    twice, origin = doubly_spelt(job), Settings(job).origin
    taken = {key: key for key in twice}
    yield Settings(job, taken)
    meant = {key: SPELLINGS[key] for key in twice if origin(SPELLINGS[key]).layer <= origin(key).layer}
    if meant:
        yield Settings(job, taken | meant)


def _with_origins(found: Finding, settings: Settings, keys: Sequence[str]) -> Finding:
    if found.level not in ("fatal", "warn"):
        return found
    names = [settings.name(key) for key in keys if settings.has(key)]
    notes = (settings.source(name) for name in names if re.search(rf"\b{name}\b", found.message))
    return replace(found, message=found.message + "".join(notes))


def doubly_spelt(job: Job) -> list[str]:
    return [key for key in SPELLINGS if len(Settings(job).spellings(key)) == 2]


def compare_spellings(job: Job) -> Iterator[Finding]:
    settings = Settings(job)
    for key in (keys := doubly_spelt(job)):
        first, second = names = settings.spellings(key)
        if unknown := [name for name in names if name in settings.run_env.unknown]:
            reason = settings.run_env.unknown[unknown[0]]
            yield skipped(f"cannot compare {first} with {second}. {unknown[0]}: {reason}.")
            continue
        one, other = (job.env[name].strip().lower() for name in names)
        if one == other or (key in _SWITCHES and as_switch(one) is as_switch(other) is not None):
            continue
        mine, theirs = (f"{name}={job.env[name]} ({settings.origin(name).where})" for name in names)
        if settings.origin(first).layer is settings.origin(second).layer:
            yield fatal(f"{mine} and {theirs} are one setting, and disagree.", f"Keep only {key}.")
        else:
            yield warn(
                f"{mine} does not replace the default {theirs}, which is spelt otherwise.",
                f"Lego-RL's launcher reads only {key}: write that in both.",
            )
    yield passed(f"both spellings agree on {', '.join(keys)}")
