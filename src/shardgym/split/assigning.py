"""Dealing groups out to shards, and giving each shard the shared pieces that it needs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from shardgym.split.pieces import Piece
from shardgym.split.ties import Graph, TiedPieces


@dataclass
class Share:
    """What one shard gets. `rows` is its part of the data."""

    name: str = ""
    groups: list[TiedPieces] = field(default_factory=list)
    rows: int = 0
    servers: int = 0
    config_paths: list[str] = field(default_factory=list)
    overlays: list[str] = field(default_factory=list)


def deal(groups: Sequence[TiedPieces], count: int, rows: Mapping[str, int]) -> list[Share]:
    """The heaviest group goes first, each to the lightest shard. `rows` counts the rows for each route."""
    shares = [Share() for _ in range(count)]
    weighed = [(sum(rows.get(server, 0) for server in group.servers), group) for group in groups]
    weighed.sort(key=lambda pair: (not pair[1].agents, -pair[0], -len(pair[1].servers)))
    for weight, group in weighed:
        share = min(shares, key=lambda share: (share.rows if weight else 0, share.servers))
        share.groups.append(group)
        share.rows += weight
        share.servers += len(group.servers)
    for share in shares:
        share.name = _name(share, {other.name for other in shares})
    return shares


def _name(share: Share, taken: set[str]) -> str:
    """After the first environment of its heaviest group."""
    files = [piece.name for group in share.groups for piece in group.pieces if not piece.is_overlay]
    path = PurePath(files[0] if files else "shard")
    # Gym's layouts are <server>/configs/<variant>.yaml and <benchmark>/config.yaml.
    stem = path.parent.name if path.stem == "config" else path.stem
    stem = path.parent.parent.name if len(stem) > 32 and path.parent.name == "configs" else stem
    stem = re.sub(r"[^A-Za-z0-9_.-]", "_", stem).lstrip("_.-") or "shard"
    return next(
        name
        for number in range(1, len(taken) + 2)
        if (name := f"{stem}_{number}".removesuffix("_1")) not in taken
    )


def furnish(shares: Sequence[Share], graph: Graph, listed: Sequence[str], idle: Sequence[str]) -> list[str]:
    """Fill in each share's paths and overlays, and return the overlays that are common.

    `listed` are the recipe's own config paths, and `idle` its entries that start no server.
    """
    contents = [
        graph.with_needs(piece for group in share.groups for piece in group.pieces) for share in shares
    ]
    read = {entry for piece in graph.pieces for needs in piece.needs.values() for entry in needs}
    common: set[Piece] = set()
    for piece in (piece for piece in graph.pieces if piece not in graph.pinned):
        if piece.needs.keys() - graph.servers.keys() - read - set(idle):
            common.add(piece)  # It has a setting that is for Gym as a whole.
    common = graph.with_needs(common)
    for piece in graph.pieces:
        if piece not in common and not any(piece in content for content in contents):
            contents[0] |= graph.with_needs([piece])  # Nothing uses it, and nothing may be lost.
    # An overlay is claimed by one shard or by all.
    while shared := {
        piece
        for piece in graph.pieces
        if piece.is_overlay and piece not in common and sum(piece in content for content in contents) > 1
    }:
        common |= graph.with_needs(shared)

    order = {piece.name: position for position, piece in enumerate(graph.pieces) if not piece.is_overlay}
    for share, content in zip(shares, contents, strict=True):
        files = [piece for piece in content | common if not piece.is_overlay]
        included = {name for piece in files for name in piece.includes}
        paths = [piece.name for piece in files if piece.name in listed or piece.name not in included]
        share.config_paths = sorted(paths, key=order.__getitem__)
        share.overlays = [
            piece.name for piece in graph.pieces if piece.is_overlay and piece in content - common
        ]
    return [piece.name for piece in graph.pieces if piece.is_overlay and piece in common]
