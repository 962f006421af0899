"""The text of a sharded recipe that inherits from the original."""

from collections.abc import Mapping
from typing import Any

from shardgym.config.documents import dump_yaml
from shardgym.config.fields import deep_merge
from shardgym.config.interpolation import split_keys
from shardgym.config.loading import Recipe
from shardgym.split.splitter import Split

_ABSENT = object()


def write_recipe(split: Split, parent: str, original: Recipe, overridden: Recipe) -> str:
    """`parent` is the path for `defaults`. What overrides changed in the original is written out too."""
    keys = split_keys(split.path)
    spelling = _spellings(overridden, keys)
    shards = [
        {**shard, "config_paths": [spelling.get(path, path) for path in shard["config_paths"]]}
        for shard in split.block["shards"]
    ]
    body: dict[Any, Any] = {**split.block, "shards": shards}
    for key in reversed(keys):
        body = {key: body}
    changes = _changes(original.tree, overridden.tree)
    for key, section in overridden.tree.items():
        # No merge can take a key away, and to Gym a nested null is not an absent key.
        if _loses_keys(original.tree.get(key), section):
            changes[key] = {"_override_": True, **section}
    document = {"defaults": parent, **deep_merge(changes, body)}
    return "\n".join([*(f"# {line}" for line in _summary(split)), dump_yaml(document)])


def _summary(split: Split) -> list[str]:
    total = sum(share.rows for share in split.shares)
    lines = ["Each shard takes a node and 8 CPUs, unless placement_strategy and actor_cpus say otherwise."]
    for share in split.shares:
        agents = sum(len(group.agents) for group in share.groups)
        rows = f", {share.rows / total:.0%} of the rows" if total else ""
        lines.append(
            f"  {share.name}: {agents} agent{'s' * (agents != 1)}, {share.servers} servers of its own{rows}"
        )
    return lines


def _spellings(recipe: Recipe, keys: list[str]) -> dict[str, str]:
    """Each config path as it was written, so that a `${oc.env:...}` in it stays one."""
    written: Any = recipe.tree
    resolved: Any = recipe.resolve()[0]
    for key in (*keys, "config_paths"):
        written, resolved = written.get(key) if isinstance(written, Mapping) else None, resolved[key]
    pairs = zip(resolved, written, strict=True) if isinstance(written, list) else ()
    # A relative interpolation would mean something else inside a shard.
    return {path: text for path, text in pairs if "${." not in text}


def _loses_keys(before: Any, after: Any) -> bool:
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        return False
    return any(key not in after or _loses_keys(value, after[key]) for key, value in before.items())


def _changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    """What to merge onto `before` to get `after`. A deleted key becomes null, which reads as unset."""
    changes: dict[Any, Any] = {key: None for key in before if key not in after}
    for key, value in after.items():
        old = before.get(key, _ABSENT)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            if inner := _changes(old, value):
                changes[key] = inner
        elif old != value or type(old) is not type(value):
            changes[key] = value
    return changes
