"""What a backend declares of itself, and finding the backends: each is a folder of `backends/` with a `spec.py`."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardgym.config.fields import Section
from shardgym.config.plan import ShardSpec

if TYPE_CHECKING:
    from shardgym.backends.base import Catalog

DEFAULT_BACKEND = "nemo_gym"
IMPORT_STRING = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

# Reads the key of that name, and notes what is wrong with it. It gives the default for a key that is not set.
Reader = Callable[[Section, str], Any]


@dataclass(frozen=True)
class Survey:
    """What is known of a shard before it runs. Without a `catalog`, `unknown` says why. `details` are its backend's."""

    catalog: "Catalog | None"
    unknown: str = ""
    details: Any = field(default=None, repr=False)


# Surveys shards by name. The function tells whether a path of the job is out of this machine's sight.
Surveyor = Callable[[Sequence[ShardSpec], Callable[[str], bool]], Mapping[str, Survey]]


@dataclass(frozen=True)
class BackendSpec:
    """The `SPEC` of a `spec.py`, which imports no framework. Each key ends up in `ShardSpec.setting`."""

    #: The `Backend` class, as an import string.
    backend: str
    #: Its offline catalog, for `check`.
    survey: Surveyor
    #: Its keys on a shard. Another backend's are refused there.
    keys: Mapping[str, Reader] = field(default_factory=dict)
    #: For each key that a shard must set, the remedy.
    required: Mapping[str, str] = field(default_factory=dict)
    #: Its keys in the block, which `overrides` may change for a shard.
    inherited_keys: Mapping[str, Reader] = field(default_factory=dict)
    #: What it reads from the driver's disk, which a node may not see. Its replicas get these as further keys.
    from_driver: Callable[[ShardSpec], Mapping[str, Any]] = lambda shard: {}
    actor_cpus: float = 1
    #: Whether its servers need a slice of ports. If ports are short, other shards then give up theirs.
    needs_ports: bool = False
    #: Whether a replica gets the configs of the backend's other shards, as `peers`.
    sees_peers: bool = False
    #: Whether it runs in one process, and so on a `FakeCluster`. If not, `cluster.host` stands in for it.
    runs_on_fake: bool = True
    #: Where it stands when backends are listed.
    rank: int = 100


def read_mapping(shard: Section, key: str) -> Mapping[Any, Any]:
    return shard.section(key).values


@functools.cache
def built_in() -> Mapping[str, BackendSpec]:
    """By name. They lie above this package, as they use it, and so are imported by their names."""
    package = importlib.import_module("shardgym.backends")
    specs: dict[str, BackendSpec] = {
        name: importlib.import_module(f"{package.__name__}.{name}.spec").SPEC
        for folder in package.__path__
        for name in sorted(os.listdir(folder))
        if os.path.isfile(os.path.join(folder, name, "spec.py"))
    }
    return dict(sorted(specs.items(), key=lambda item: item[1].rank))


def spec_of(backend: str) -> BackendSpec:
    """A user's own backend, named by its import string, takes the keys of all others."""
    if backend in built_in():
        return built_in()[backend]
    keys = {key: read for spec in built_in().values() for key, read in spec.keys.items()}
    return BackendSpec(backend, _survey_nothing, keys)


def _survey_nothing(shards: Sequence[ShardSpec], is_unseen: Callable[[str], bool]) -> dict[str, Survey]:
    why = "the backend of shard {!r} names its routes only once it runs."
    return {shard.name: Survey(None, why.format(shard.name)) for shard in shards}
