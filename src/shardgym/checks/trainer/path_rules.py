"""Whether the paths in a run.env exist."""

import glob
import os
import re
from collections.abc import Iterator

from shardgym.checks.job import Job
from shardgym.checks.registry import register_check
from shardgym.checks.report import Finding, fatal, passed, skipped, warn
from shardgym.checks.trainer.run_env import as_switch
from shardgym.checks.trainer.settings import Settings
from shardgym.checks.trainer.sourcing import Layer
from shardgym.checks.trainer.templates import MODULES
from shardgym.redaction import is_secret_name

_PATH_NAME = re.compile(r"(^|_)(PATHS?|FILES?|DIR|ROOT|FOLDER|KUBECONFIG)$|^(TRAIN|VAL)_INDEX$")
_PATH_VALUE = re.compile(r"\.{0,2}/[^\s:]*")
# Search lists, Python's import paths, and paths of another machine, of a sandbox or of a URL.
_NOT_LOCAL = re.compile(
    r"^(PATH|LD_\w+|\w*LIBRARY_PATH|\w*INCLUDE_PATH|PKG_CONFIG_PATH|\w*PYTHONPATH|\w*IMPORT_PATH)$"
    r"|(^|_)(URL|URI|API|ENDPOINT|ROUTE|PREFIX|REMOTE|CONTAINER|POD|MOUNTS?|HOSTPATH|CUSTOM_AGENT)(_|$)"
)
_OUTPUT = re.compile(
    r"(^|_)(OUT|OUTPUTS?|LOGS?|SAVE|RESULTS?|CACHE|TMP|TEMP|TMPDIR|DUMP|WANDB|TENSORBOARD)(_|$)"
    r"|(CKPTS?|CHECKPOINTS?|TRIALS|JOBS)_(DIR|ROOT)$|_DEBUG_FILE$|^JOB_CFG$"
)
_INPUT = re.compile(r"(^|_)(LOAD|RESUME|INIT)(_|$)")


def _is_output(key: str) -> bool:
    return bool(_OUTPUT.search(key) and not _INPUT.search(key))


def _paths(job: Job) -> dict[str, list[str]]:
    """The local paths in each variable, known by its name or by its value."""
    found, origin = {}, Settings(job).origin
    for key, value in job.env.items():
        # A template's other paths are the launcher's to create, or lie in a sandbox.
        if origin(key).layer is Layer.TEMPLATE and (_is_output(key) or not _PATH_NAME.search(key)):
            continue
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
        key for key in unknown if _PATH_NAME.search(key) and not (_NOT_LOCAL.search(key) or _is_output(key))
    ]


@register_check("paths", applies=lambda job: _paths(job) or _unknown_paths(job))
def paths_exist(job: Job) -> Iterator[Finding]:
    found, run = _paths(job), Settings(job)
    for key, paths in found.items():
        source = run.source(key)
        for path in paths:
            if os.path.exists(run.located(path)) or ("*" in path and next(glob.iglob(path), None)):
                continue
            if key == "VENV_PATH" and MODULES in run.run_env.origins:
                problem = f"{key}: {path} does not exist, so the launcher would take another Python."
                yield warn(problem, f"Correct the path.{source}")
            elif not _is_output(key):
                remedy = f"Correct the path, or unset the variable.{source}"
                yield fatal(f"{key}: {path} does not exist.", remedy)
            elif not os.path.isdir(os.path.dirname(os.path.abspath(path))):
                yield warn(f"{key}: neither {path} nor its parent exists.", "Check it, or create the folder.")
    if unknown := _unknown_paths(job):
        yield skipped(f"{', '.join(unknown)} can be told only by running the file.")
    yield passed(f"{', '.join(found)} checked")
