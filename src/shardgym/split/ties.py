"""Which pieces must stay on one shard, and why.

A piece is *pinned* if it may be loaded on one shard only: it sets an agent, a resources or environment
server or a server that claims GPUs, or it needs a piece that is pinned. The others, such as the policy
proxy, go wherever they are needed.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardgym.backends.base import AGENT, MODEL
from shardgym.backends.nemo_gym.offline import Resolved
from shardgym.split.pieces import Piece


@dataclass
class TiedPieces:
    """Pieces that go to one shard together, and the servers that they make."""

    pieces: list[Piece]
    servers: list[str] = field(default_factory=list)
    agents: list[str] = field(default_factory=list)

    def ties(self) -> list[str]:
        """The entries and files that several environments of the group set or need, the most wanted first."""
        own = {name for piece in self.pieces for name in (piece.name, *piece.needs)}
        in_files = {entry for piece in self.pieces if not piece.is_overlay for entry in piece.needs}
        wanted: Counter[str] = Counter()
        for piece in self.pieces:
            # An overlay that refines a file's entry is a part of that file's environment.
            if not (piece.is_overlay and piece.name in in_files):
                names = {*piece.needs, *piece.includes}.union(*piece.needs.values())
                wanted.update(sorted(names & own))
        return [name for name, count in wanted.most_common() if count > 1]


class Graph:
    """With `strict`, all pieces that touch an entry are linked, so none can serve as a template."""

    def __init__(self, pieces: Sequence[Piece], resolved: Resolved, *, strict: bool) -> None:
        self.pieces = list(pieces)
        self.servers = dict(resolved.inventory.servers) if resolved.inventory else {}
        self.gpu_servers = resolved.gpu_servers()
        self._single = {name for name, server in self.servers.items() if server.type != MODEL}
        self._single.update(self.gpu_servers)
        self._setters: dict[str, list[Piece]] = {}
        # The entries that are made of all that any piece says of them. A setting matters only to its readers.
        self._whole = set(self.servers)
        for piece in pieces:
            moved = {path.partition(".")[0] for path in piece.moves if strict or "." in path}
            self._whole |= moved.union(piece.needs) if strict else moved
            for entry in {**dict.fromkeys(piece.needs), **dict.fromkeys(sorted(moved))}:
                self._setters.setdefault(entry, []).append(piece)
        self._links = {piece: self._find_links(piece) for piece in pieces}
        self.pinned = self._find_pinned()

    def _find_links(self, piece: Piece) -> list[tuple[str, Piece]]:
        """The pieces that have to be loaded with this one, each with the entry or file that it is for."""
        needed = set().union(*piece.needs.values())
        needed.update(self._whole.intersection(piece.needs))
        links = [(entry, setter) for entry in sorted(needed) for setter in self._setters.get(entry, ())]
        links += [
            (file.name, file) for file in self.pieces if not file.is_overlay and file.name in piece.includes
        ]
        return [(why, other) for why, other in links if other is not piece]

    def _find_pinned(self) -> set[Piece]:
        pinned = {piece for piece in self.pieces if self._single & piece.needs.keys()}
        while more := {p for p in self.pieces if any(to in pinned for _, to in self._links[p])} - pinned:
            pinned |= more
        return pinned

    def captors(self, model: str) -> list[str]:
        """The environments' files that also set a model server, which could otherwise be shared."""
        setters = self._setters.get(model, []) if model in self.servers.keys() - self._single else []
        return [piece.name for piece in setters if self._single & piece.needs.keys()]

    def with_needs(self, pieces: Iterable[Piece]) -> set[Piece]:
        """These pieces, and all that they need, directly or not."""
        found = set(pieces)
        queue = list(found)
        while queue:
            new = {other for _, other in self._links[queue.pop()]} - found
            found |= new
            queue += new
        return found

    def groups(self) -> list[TiedPieces]:
        """The sets of pinned pieces that cannot be parted, in the recipe's order."""
        tied = {piece: TiedPieces([piece]) for piece in self.pieces if piece in self.pinned}
        for piece in tied:
            for _, other in self._links[piece]:
                if other in tied and (absorbed := tied[other]) is not tied[piece]:
                    tied[piece].pieces += absorbed.pieces
                    tied.update(dict.fromkeys(absorbed.pieces, tied[piece]))
        for name, server in self.servers.items():
            owner = next((tied[piece] for piece in self._makers(name, set()) if piece in tied), None)
            if owner is not None:
                owner.servers.append(name)
                owner.agents += [name] * (server.type == AGENT)
        groups = list({id(group): group for group in tied.values()}.values())
        for group in groups:
            group.pieces.sort(key=self.pieces.index)
        return groups

    def _makers(self, server: str, seen: set[str]) -> list[Piece]:
        """The pieces that set a server. One that Gym generates goes with the servers that it calls."""
        if server in self._setters or server in seen or server not in self.servers:
            return self._setters.get(server, [])
        references = self.servers[server].references
        return [piece for reference in references for piece in self._makers(reference.name, seen | {server})]
