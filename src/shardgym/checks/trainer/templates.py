"""Which of a site's templates lie beneath a run file, and what their launcher gives them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardgym.checks.report import Finding, fatal, skipped, warn
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.shell_words import UNKNOWN
from shardgym.config.text import bad_file

#: The array in which a run file lists its templates.
MODULES = "TEMPLATE_MODULES"
_TEMPLATE_FOLDER = "scripts/templates"
_BY_MODEL = r'"?\$\(\s*model_is_moe\s*&&\s*echo\s+(\w+)\s*\|\|\s*echo\s+(\w+)\s*\)'


@dataclass
class Templates:
    """`complete` says that these are all that the launcher would read."""

    files: list[Path] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    complete: bool = False


def choose(run_file: str, listed: Sequence[str], given: Sequence[Path]) -> Templates:
    """The files to read after a run file, in order. Raises `ShardConfigError`.

    The launcher reads those that are `listed`, in that order, so the list sorts the `given` files too.
    """
    folders = [path for path in given if os.path.isdir(path)]
    files = [path for path in given if path not in folders]
    if not listed or any(UNKNOWN in module for module in listed):
        if folders:
            why = "has one that only running it can tell" if listed else "has none"
            raise bad_file(
                folders[0],
                f"is a folder, which needs a {MODULES} list, and {run_file} {why}. Name the files.",
            )
        unread = [skipped(f"its {MODULES} were not read. Name those files after --defaults.")]
        return Templates(files, unread if listed and not files else [])

    chosen, absent, roots = Templates(), [], []
    for module in listed:
        if named := next((file for file in files if _is_module(file, module)), None):
            chosen.files.append(named)
            roots += [] if os.path.isabs(module) else [_whole(named).parents[len(Path(module).parts) - 1]]
        elif found := next((folder / module for folder in folders if os.path.isfile(folder / module)), None):
            chosen.files.append(found)
        else:
            absent.append(module)
    rest = [file for file in files if not any(_is_module(file, module) for module in listed)]
    # A glob over the templates also takes in the engines and backends that this run did not pick.
    unlisted = [file for file in rest if os.path.isfile(file) and set(roots) & set(_whole(file).parents)]
    chosen.files += [file for file in rest if file not in unlisted]
    chosen.complete = not absent
    if unlisted:
        problem = f"{counted(len(unlisted), 'template')} left out, first {unlisted[0]}:"
        chosen.findings.append(warn(problem, f"the launcher reads only those that {MODULES} lists."))
    if absent and folders:
        problem = f"{MODULES} lists {', '.join(absent)}, which {' or '.join(map(str, folders))} lacks."
        chosen.findings.append(fatal(problem, "Correct the setting that picks it, or the folder."))
    elif absent:
        which = f"{', '.join(absent)} in" if given else f"the {counted(len(absent), 'file')} of"
        chosen.findings.append(skipped(f"did not read {which} {MODULES}. Pass their folder as --defaults."))
    return chosen


def _whole(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _is_module(file: Path, module: str) -> bool:
    parts = Path(module).parts
    return bool(parts) and _whole(file).parts[-len(parts) :] == parts


def launcher_variables(run_file: str, given: Sequence[Path]) -> dict[str, str]:
    """What the launcher exports before it reads anything. Its checkout is known by the templates' folder."""
    around = (folder for path in (*given, Path(run_file)) for folder in _whole(path).parents)
    root = next((str(folder) for folder in around if os.path.isdir(folder / _TEMPLATE_FOLDER)), None)
    root = root or os.environ.get("REPO_ROOT") or UNKNOWN
    return {
        "REPO_ROOT": root,
        "TEMPLATE_ROOT": f"{root}/{_TEMPLATE_FOLDER}",
        "CONFIG_PATH": os.path.abspath(run_file),
    }


def choice_by_model(name: str, words: Sequence[str]) -> tuple[str, str] | None:
    """The values for a MoE and for a dense model, if this command has the launcher pick `name` that way."""
    match = re.search(rf"\b{name}:?={_BY_MODEL}", " ".join(words))
    return (match[1], match[2]) if match else None
