"""Reading a recipe: its `defaults`, the overrides, and then its interpolations."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardgym.config.documents import RecipeLoader, as_mapping, key_path, read_document
from shardgym.config.fields import did_you_mean, shown
from shardgym.config.interpolation import InterpolationError, Interpolator, Keys, is_interpolation, own_key
from shardgym.config.overrides import apply_override, merge, name_of
from shardgym.errors import ConfigProblem, ShardConfigError, bad_file

MOST_FILES = 100
_REPLACE = "_override_"
_MOST_PROBLEMS = 50
_SHIPPED = "shardgym:"
_FRAGMENTS = Path(__file__).parents[1] / "fragments"
_NESTED_BLOCKS = (("env", "nemo_gym"), ("nemo_gym",))


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Read a YAML or JSON recipe with its `defaults`, apply Hydra overrides, and resolve interpolations.

    Outside the Gym block, an interpolation that cannot be resolved stays as it is written.
    Raises `ShardConfigError`, which names the file and the key.
    """
    values, problems = read_recipe(path, overrides).resolve()
    if problems:
        raise ShardConfigError(problems)
    return values


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML or JSON mapping as it stands, with no `defaults` and no interpolation.

    Raises `ShardConfigError`, which names the file, the line and the key.
    """
    return as_mapping(read_document(path), path)


@dataclass
class Recipe:
    """A merged, unresolved recipe. Each of `sources` is a file or an override, with what it set where."""

    tree: dict[Any, Any] = field(default_factory=dict, repr=False)
    sources: list[tuple[str, Keys, Any]] = field(default_factory=list, repr=False)

    def resolve(self) -> tuple[dict[str, Any], list[ConfigProblem]]:
        """The values, and what the Gym block needs but cannot have."""
        failures: list[InterpolationError] = []
        keys = self._block_keys()
        rest = _blanked(self.tree, keys) if keys else self.tree
        values = Interpolator(self.tree).resolve(rest, (), failures if keys == () else [])
        if keys:  # With limits of its own, which the rest of the recipe cannot use up.
            block = Interpolator(self.tree).resolve(_at(self.tree, keys), keys, failures)
            _at(values, keys[:-1])[keys[-1]] = block
        causes = {(failure.keys, failure.reason): failure for failure in failures}
        problems = [ConfigProblem(self._source_of(keys), str(cause)) for (keys, _), cause in causes.items()]
        return values, problems[:_MOST_PROBLEMS]

    def _block_keys(self) -> Keys | None:
        """Where the Gym block is. None for a trainer's recipe that has none."""
        if is_interpolation(self.tree.get("env")):
            return ("env",)
        for keys in _NESTED_BLOCKS:
            if _at(self.tree, keys) is not None:
                return keys
        is_block = any(self.tree.get(key) is not None for key in ("shards", "config_paths"))
        return () if is_block else None

    def _source_of(self, keys: Keys) -> str:
        for name, start, value in reversed(self.sources):
            if keys[: len(start)] == start and is_interpolation(_at(value, keys[len(start) :])):
                return str(name)
        return self.sources[-1][0]


def read_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Merge a recipe's files and overrides. Raises `ShardConfigError`."""
    if not isinstance(path, str | os.PathLike):
        raise ShardConfigError(f"A recipe's path is text or a Path, not {type(path).__name__}.")
    if isinstance(overrides, str):
        raise ShardConfigError("overrides is a list of texts, not one text. Put it in a list.")
    recipe = Recipe()
    tree = _inherit(Path(os.path.expanduser(path)), [], recipe)
    recipe.tree = {key: _unmarked(section) for key, section in tree.items()}
    problems: list[ConfigProblem] = []
    for override in overrides or ():
        try:
            recipe.sources.append((name_of(override), *apply_override(recipe.tree, override)))
        except ShardConfigError as error:
            problems += error.problems
    if problems:
        raise ShardConfigError(problems)
    return recipe


def _inherit(path: Path, heirs: list[Path], recipe: Recipe) -> dict[Any, Any]:
    document = read_document(path, RecipeLoader)
    own = {} if document is None and heirs else as_mapping(document, path)
    merged = own
    if "defaults" in own:
        merged = {}
        for parent in _parents(own, path):
            _admit(parent, [*heirs, path], recipe)
            merged = _merge_sections(merged, _inherit(parent, [*heirs, path], recipe))
        merged = _merge_sections(merged, {key: value for key, value in own.items() if key != "defaults"})
    recipe.sources.append((str(path), (), own))
    return merged


def _parents(own: dict[Any, Any], path: Path) -> list[Path]:
    try:
        listed = Interpolator(own).resolve(own["defaults"], ("defaults",))
    except InterpolationError as error:
        raise bad_file(path, str(error)) from None
    parents = listed if isinstance(listed, list) else [] if listed is None else [listed]
    for position, parent in enumerate(parents):
        if not isinstance(parent, str) or not parent.strip() or parent == "_self_":
            key = key_path(("defaults", position) if parents is listed else ("defaults",))
            raise bad_file(
                path, f"{key}: must be a file's path, not {shown(parent)}. Recipes have no config groups."
            )
    return [_locate(parent, path) for parent in parents]


def _locate(parent: str, heir: Path) -> Path:
    if not parent.startswith(_SHIPPED):
        return heir.parent / os.path.expanduser(parent)
    shipped = {f"{_SHIPPED}{file.stem}": file for file in sorted(_FRAGMENTS.glob("*.yaml"))}
    if parent not in shipped:
        raise bad_file(heir, f"defaults: there is no fragment {parent!r}. Use one of: {', '.join(shipped)}.")
    return shipped[parent]


def _admit(parent: Path, heirs: list[Path], recipe: Recipe) -> None:
    if not os.path.isfile(parent):
        siblings: list[str] = []
        with contextlib.suppress(OSError, ValueError):
            siblings = os.listdir(parent.parent)
        raise bad_file(
            heirs[-1],
            f"defaults: there is no file {parent}.{did_you_mean(parent.name, siblings)} "
            "The path counts from the folder of the file that declares it.",
        )
    for position, heir in enumerate(heirs):
        if parent.samefile(heir):
            loop = " -> ".join(map(str, [*heirs[position:], parent]))
            raise bad_file(heirs[-1], f"defaults: these files form a loop: {loop}. Remove one link.")
    if len(recipe.sources) + len(heirs) >= MOST_FILES:
        raise bad_file(heirs[-1], f"defaults: the recipe passes the limit of {MOST_FILES} files. Merge some.")


def _merge_sections(base: dict[Any, Any], over: dict[Any, Any]) -> dict[Any, Any]:
    replaced = {key for key, section in over.items() if isinstance(section, dict) and section.get(_REPLACE)}
    kept = {key: section for key, section in base.items() if key not in replaced}
    merged: dict[Any, Any] = merge(kept, {key: _unmarked(section) for key, section in over.items()}, kept)
    # The one list that adds up: a file must not drop the variables that another one needs.
    for block in (*_NESTED_BLOCKS, ()):
        keys = (*block, "required_env")
        below, above = _at(kept, keys), _at(over, keys)
        if isinstance(below, list) and isinstance(above, list) and above:
            _at(merged, block)["required_env"] = below + [name for name in above if name not in below]
    return merged


def _unmarked(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if key != _REPLACE}


def _blanked(tree: dict[Any, Any], keys: Keys) -> dict[Any, Any]:
    return {**tree, keys[0]: _blanked(tree[keys[0]], keys[1:]) if keys[1:] else None}


def _at(value: Any, keys: Keys) -> Any:
    for key in keys:
        if own_key(value, key) is None:
            return None
        value = value[own_key(value, key)]
    return value
