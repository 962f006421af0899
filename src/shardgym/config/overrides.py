"""Hydra's command-line overrides, applied to a plain tree."""

from typing import Any

from shardgym.config.documents import MOST_DEPTH, key_path
from shardgym.config.fields import did_you_mean
from shardgym.config.interpolation import (
    MISSING,
    InterpolationError,
    Interpolator,
    Keys,
    is_interpolation,
    nesting,
    own_key,
    split_keys,
)
from shardgym.errors import ConfigProblem, ShardConfigError


class _RefusedError(Exception):
    pass


def apply_override(tree: dict[Any, Any], override: str) -> tuple[Keys, Any]:
    """Change the tree, and return the keys and the value that were set. Raises `ShardConfigError`."""
    try:
        prefix, names, value = _parse(override)
        return _apply(tree, prefix, names, value), value
    except _RefusedError as error:
        raise ShardConfigError([ConfigProblem(name_of(override), str(error))]) from None


def name_of(override: str) -> str:
    """An override without its value, which may be a secret."""
    return f"override {str(override).partition('=')[0]!r:.200}"


def merge(base: Any, over: Any, root: dict[Any, Any], keys: Keys = ()) -> Any:
    """As OmegaConf merges. `base` is at `keys` in `root`. Neither input is changed."""
    if over == MISSING:
        return base
    if not isinstance(over, dict):
        return over
    base = _opened(base, root, keys)
    if not isinstance(base, dict):
        return over
    merged = dict(base)
    for key, value in over.items():
        merged[key] = merge(base[key], value, root, (*keys, key)) if key in base else value
    return merged


def _opened(value: Any, root: dict[Any, Any], keys: Keys) -> Any:
    """A mapping that is merged onto `${other.section}` extends a copy of that section."""
    if not is_interpolation(value):
        return value
    try:
        return Interpolator(root).target(value, keys)
    except InterpolationError:
        return value


def _parse(override: str) -> tuple[str, list[str], Any]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    if not isinstance(override, str) or ("=" not in override and not override.startswith("~")):
        raise _RefusedError("must have the form key=value, +key=value, ++key=value or ~key.")
    if nesting(override) > MOST_DEPTH:
        raise _RefusedError(f"nests deeper than the depth limit of {MOST_DEPTH} levels.")
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        raise _RefusedError(
            "is not in Hydra's syntax. Quote a value with special characters or nested ${...}, as in "
            "\"key='a=b'\", and write a list position as key.0."
        ) from None
    if parsed.is_sweep_override():
        raise _RefusedError(
            "is a sweep over several values. Write a list as [a,b], or put the text in quotes."
        )
    names = split_keys(parsed.key_or_group)
    if parsed.package is not None or "/" in parsed.key_or_group or not 0 < len(names) <= MOST_DEPTH:
        raise _RefusedError("must name a key of the recipe, with dots. Recipes have no config groups.")
    prefix = "~" if parsed.is_delete() else "++" if parsed.is_force_add() else "+" * parsed.is_add()
    return prefix, names, parsed.value()


def _apply(tree: dict[Any, Any], prefix: str, names: list[str], value: Any) -> Keys:
    parent: Any = tree
    keys: Keys = ()
    dotted = ".".join(names)
    for position, name in enumerate(names, 1):
        key = own_key(parent, name)
        if key is None:
            if isinstance(parent, list):
                raise _RefusedError(f"{key_path(keys)} is a list of {len(parent)}, with no position {name}.")
            if "+" not in prefix:
                hint = did_you_mean(name, map(str, parent))
                add = "" if prefix else f" To add it, write +{dotted}=VALUE."
                raise _RefusedError(f"{key_path(keys) or 'the recipe'} has no key {name!r}.{hint}{add}")
            key = name
            parent[key] = None
        keys = (*keys, key)
        if position < len(names):
            child = _opened(parent[key], tree, keys)
            # A copy, as YAML aliases may share this container with other keys.
            parent[key] = child.copy() if isinstance(child, dict | list) else {}
            parent = parent[key]

    current = parent[key]
    if prefix == "~":
        if value is not None and value != Interpolator(tree).resolve(current, keys, []):
            raise _RefusedError(f"{dotted} has another value. Write ~{dotted} to delete it whatever it is.")
        del parent[key]
    elif prefix == "+" and current not in (None, MISSING) and not isinstance(value, dict | list):
        raise _RefusedError(f"{dotted} is already set. Drop the +, or write ++ to add or replace.")
    else:
        if not prefix:
            _refuse_new_keys(current, value, keys)
        parent[key] = merge(current, value, tree, keys) if isinstance(value, dict) else value
    return keys


def _refuse_new_keys(current: Any, value: Any, keys: Keys) -> None:
    if isinstance(current, dict) and isinstance(value, dict):
        for key, item in value.items():
            if key not in current:
                hint = did_you_mean(key, map(str, current))
                raise _RefusedError(f"{key_path(keys)} has no key {key!r}.{hint} To add it, begin with ++.")
            _refuse_new_keys(current[key], item, (*keys, key))
