"""Which of a site's templates lie beneath a run file, and what their launcher gives them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardgym.checks.report import Finding, fatal, skipped, warn
from shardgym.checks.rules.config import counted
from shardgym.checks.trainer.shell_words import UNKNOWN
from shardgym.errors import bad_file

#: The array in which a run file lists its templates.
MODULES = "TEMPLATE_MODULES"
_TEMPLATE_FOLDER = "scripts/templates"
_BY_MODEL = r'"?\$\(\s*model_is_moe\s*&&\s*echo\s+(\w+)\s*\|\|\s*echo\s+(\w+)\s*\)'


@dataclass
class Templates:
    """The launcher reads the `listed` files, and `complete` says that none of those is lacking."""

    listed: list[Path] = field(default_factory=list)
    unlisted: list[Path] = field(default_factory=list)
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
        return Templates([], files, unread if listed and not files else [])

    chosen, absent, roots = Templates(), [], set()
    for module in listed:
        root, file = _find(module, files, folders)
        if file is None:
            absent.append(module)
        else:
            chosen.listed.append(file)
        if root is not None:
            roots.add(root)
    rest = [file for file in files if not any(_is_module(file, module) for module in listed)]
    # A glob over the templates also takes in the engines and backends that this run did not pick.
    unpicked = [file for file in rest if os.path.isfile(file) and roots & set(_whole(file).parents)]
    chosen.unlisted = [file for file in rest if file not in unpicked]
    chosen.complete = not absent
    if unpicked:
        problem = f"{counted(len(unpicked), 'template')} left out, first {unpicked[0]}:"
        reason = f"the launcher reads only those that {MODULES} lists. Name just their folder."
        chosen.findings.append(warn(problem, reason))
    chosen.findings += _absences(list(dict.fromkeys(absent)), sorted(roots), folders, bool(given))
    return chosen


def _find(module: str, files: Sequence[Path], folders: Sequence[Path]) -> tuple[Path | None, Path | None]:
    """A listed template's file. If a glob may have named it, also the folder that the list counts from."""
    parts = Path(module).parts
    for file in files:
        if _is_module(file, module):
            return None if os.path.isabs(module) else _whole(file).parents[len(parts) - 1], file
    for folder in folders:
        if os.path.isfile(folder / module):
            return None, folder / module
        if parts[:1] == (_whole(folder).name,) and os.path.isfile(file := folder.joinpath(*parts[1:])):
            return _whole(folder).parent, file
    return None, None


def _absences(
    absent: Sequence[str], roots: Sequence[Path], folders: Sequence[Path], has_defaults: bool
) -> Iterator[Finding]:
    """A template that was merely not named is skipped. One that does not exist stops the launcher."""

    def may_exist(module: str) -> bool:
        places = [root / module for root in roots]
        if any(os.path.isdir(place.parent) for place in places):
            return any(map(os.path.isfile, places))
        return bool(roots) or not folders

    if gone := [module for module in absent if not may_exist(module)]:
        problem = f"{MODULES} lists {', '.join(gone)}, which {' or '.join(map(str, roots or folders))} lacks."
        yield fatal(problem, "Correct the setting that picks it, or the folder.")
    if unread := [module for module in absent if module not in gone]:
        which = f"{', '.join(unread)} in" if has_defaults else f"the {counted(len(unread), 'file')} of"
        yield skipped(f"did not read {which} {MODULES}. Pass their folder as --defaults.")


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
