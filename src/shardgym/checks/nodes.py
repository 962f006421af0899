"""The cluster that a job is meant for, as groups of like nodes."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from shardgym.config.fields import Section, shown
from shardgym.errors import ConfigProblem, ShardConfigError

_MOST_NODES = 100_000
# Less than this is a number of gigabytes or megabytes that has lost its unit.
_LEAST_MEMORY_BYTES = 2**24
_KEYS = ("name", "count", "cpus", "gpus", "memory", "labels")
# What Ray, Slurm and NeMo RL call the same things.
_ALIASES = {
    **dict.fromkeys(("nodes", "num_nodes"), "count"),
    **dict.fromkeys(("cpu", "num_cpus", "cpus_per_node"), "cpus"),
    **dict.fromkeys(("gpu", "num_gpus", "gpus_per_node"), "gpus"),
    "mem": "memory",
}


@dataclass(frozen=True)
class NodeGroup:
    """`count` nodes, each with these resources. `memory` is bytes, or a text such as `512GiB`.

    None stands for an amount that is not known, and so is not checked.
    """

    name: str
    count: int = 1
    cpus: float | None = None
    gpus: float = 0
    memory: int | str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


NodesLike: TypeAlias = str | os.PathLike[str] | Iterable[NodeGroup | Mapping[str, Any]]


def read_node_groups(nodes: NodesLike) -> list[NodeGroup]:
    """The groups in a file or a list, with `memory` in bytes. Raises `ShardConfigError`."""
    source, listed = "nodes", nodes
    if isinstance(nodes, str | os.PathLike):
        from shardgym.config.documents import read_document

        source, listed = os.fspath(nodes), read_document(nodes)
    problems: list[ConfigProblem] = []
    groups = [
        _group(entry, Section({}, f"{source}[{position}]", problems), position)
        for position, entry in enumerate(_entries(listed, source))
    ]
    if sum(group.count for group in groups) > _MOST_NODES:
        problems.append(ConfigProblem(source, f"lists over {_MOST_NODES:,} nodes. Check each count."))
    if problems:
        raise ShardConfigError(problems)
    return groups


def _entries(listed: Any, source: str) -> list[Any]:
    if isinstance(listed, Mapping) and len(listed) == 1 and set(listed) <= {"nodes", "groups", "node_groups"}:
        (listed,) = listed.values()
    if isinstance(listed, Mapping) and all(isinstance(entry, Mapping) for entry in listed.values()):
        listed = [{"name": str(name), **entry} for name, entry in listed.items()]
    entries = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str | Mapping) else []
    if not entries:
        example = "'- {name: cpu, count: 2, cpus: 64, gpus: 0, memory: 256GiB}'"
        raise ShardConfigError([ConfigProblem(source, f"must be a list of node groups, such as {example}.")])
    return entries


def _group(entry: Any, section: Section, position: int) -> NodeGroup:
    given = asdict(entry) if isinstance(entry, NodeGroup) else entry
    if not isinstance(given, Mapping):
        section.note("", f"must be a mapping with {', '.join(_KEYS)}, not {shown(given)}.")
        return NodeGroup("")
    values: dict[str, Any] = {}
    for written, value in given.items():
        key = _ALIASES.get(str(written).lower(), str(written).lower())
        if key in values:
            section.note(written, f"sets {key} a second time. Keep one.")
        is_quoted_number = key in ("count", "cpus", "gpus") and isinstance(value, str) and value.isdecimal()
        values[key] = int(value[:20]) if is_quoted_number else value
    section.values = values
    section.reject_unknown(_KEYS)
    if "cpus" not in values:
        section.note("cpus", "is required. Give each node's CPUs, or null if they are not known.")
    labels = section.section("labels").values
    if 0 < (memory := section.size("memory", 0)) < _LEAST_MEMORY_BYTES:
        section.note("memory", f"is {memory} bytes. Give it a unit, as in {memory}GiB.")
    return NodeGroup(
        name=str(values.get("name") or f"group{position}"),
        count=section.integer("count", 1, least=0, most=_MOST_NODES),
        cpus=section.number("cpus", None, zero=True),
        gpus=section.number("gpus", 0, zero=True),
        memory=memory or None,
        labels={str(key): _label(value) for key, value in labels.items()},
    )


def _label(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
