"""A Gym config as pieces, its files and overlays, and what each piece sets and needs."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardgym.backends.base import AGENT, ENVIRONMENT, MODEL, RESOURCES
from shardgym.backends.nemo_gym.offline import Resolved
from shardgym.config.overlays import overlay_names
from shardgym.redaction import find_secrets

_SERVER_TYPES = (AGENT, ENVIRONMENT, MODEL, RESOURCES)
_DIRECTIVE = re.compile(r"\$\{(copy|inherit_from):\s*([^}\s]+)\s*\}")
_INTERPOLATION = re.compile(r"\$\{\s*(?:oc\.select:\s*)?([\w-]+)\s*[.\[},]")


@dataclass(eq=False)
class Piece:
    """`needs` maps each top-level entry that the piece sets to the entries that this one needs.

    `moves` are the entries that `_inherit_from` takes away, or takes a part of. `includes` are
    the files that a file pulls in.
    """

    name: str
    is_overlay: bool
    includes: tuple[str, ...] = ()
    needs: dict[str, set[str]] = field(default_factory=dict)
    moves: set[str] = field(default_factory=set)


def directives(config: Mapping[str, Any]) -> dict[str, str]:
    """The entries that are written as `${copy:other}` or `${inherit_from:other}`."""
    return {key: text for key, text in config.items() if isinstance(text, str) and _DIRECTIVE.fullmatch(text)}


def find_pieces(config: Mapping[str, Any], resolved: Resolved) -> list[Piece]:
    """The files of a resolved config, then its overlays."""
    overlays = [*overlay_names(config), *directives(config)]
    # Every shard gets these from the block, and the block wins over the files.
    given = {key for key, value in config.items() if not isinstance(value, Mapping)} - set(overlays)
    given |= {"config_paths", "policy_base_url", "policy_api_key", "policy_model_name"}
    parts = [
        (Piece(path, False, tuple(resolved.includes[path])), content)
        for path, content in resolved.files.items()
    ]
    parts += [(Piece(name, True), {name: config[name]}) for name in overlays]
    servers = resolved.inventory.servers if resolved.inventory else {}
    # Such as a sandbox's settings, which a server asks for by their bare name.
    named = {
        entry
        for content in resolved.files.values()
        if content.keys() & servers.keys()
        for entry in content.keys() - servers.keys()
        if isinstance(resolved.values.get(entry), Mapping)
    }
    for piece, content in parts:
        for entry, value in content.items():
            if entry in given or not isinstance(entry, str):
                continue
            needs = piece.needs[entry] = set()
            for how, target in _mentions(value, ""):
                # A later file may have pointed a reference elsewhere; only the final one counts.
                if (how == "reference" and entry in servers) or (how == "text" and target not in named):
                    continue
                needs.add(target.partition(".")[0])
                if how == "inherit_from":
                    piece.moves.add(target)
            if entry in servers:
                needs.update(reference.name for reference in servers[entry].references)
            needs -= {*given, entry}
    return [piece for piece, _ in parts]


def loose_settings(pieces: Sequence[Piece], pinned: Collection[Piece], resolved: Resolved) -> dict[str, Any]:
    """What one environment's file sets for Gym as a whole, such as `use_absolute_ip`. Every shard needs it."""
    read = {entry for piece in pieces for needs in piece.needs.values() for entry in needs}
    final = {
        entry: (piece, resolved.files[piece.name][entry])
        for piece in pieces
        if not piece.is_overlay
        for entry in piece.needs
    }
    return {
        entry: value
        for entry, (piece, value) in final.items()
        if piece in pinned and entry not in read and isinstance(value, int | float | str)
        if "${" not in str(value) and value != "???" and not find_secrets({entry: value})
    }


def _mentions(value: Any, key: object) -> Iterator[tuple[str, str]]:
    """How a value names other entries, and their names or key paths."""
    if isinstance(value, Mapping):
        if value.get("type") in _SERVER_TYPES and isinstance(value.get("name"), str):
            yield "reference", value["name"]
        for inner, item in value.items():
            yield from _mentions(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _mentions(item, key)
    elif isinstance(value, str):
        if key in ("_copy", "_inherit_from"):
            yield str(key).lstrip("_"), value
        elif directive := _DIRECTIVE.fullmatch(value):
            yield directive[1], directive[2]
        else:  # A data set may pin the agent that runs it.
            yield "pin" if key == "agent" else "text", value
        yield from (("interpolation", name) for name in _INTERPOLATION.findall(value))
