"""Nodes, and what is asked of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

NODE_ID_LABEL = "ray.io/node-id"


class Resources(NamedTuple):
    """CPUs, GPUs and bytes of memory."""

    cpus: float = 0.0
    gpus: float = 0.0
    memory: float = 0.0

    @classmethod
    def from_ray(cls, amounts: Mapping[str, float]) -> "Resources":
        return cls(amounts.get("CPU", 0.0), amounts.get("GPU", 0.0), amounts.get("memory", 0.0))

    def to_ray(self) -> dict[str, float]:
        return {name: amount for name, amount in zip(("CPU", "GPU", "memory"), self, strict=True) if amount}

    def holds(self, need: "Resources") -> bool:
        return self.cpus >= need.cpus and self.gpus >= need.gpus and self.memory >= need.memory

    def minus(self, other: "Resources") -> "Resources":
        # Ray counts in ten-thousandths; rounding keeps ten 0.1-CPU bundles inside one CPU.
        cpus, gpus = round(self.cpus - other.cpus, 4), round(self.gpus - other.gpus, 4)
        return Resources(cpus, gpus, self.memory - other.memory)

    def plus(self, other: "Resources") -> "Resources":
        return self.minus(Resources(-other.cpus, -other.gpus, -other.memory))

    def lacking(self, need: "Resources") -> "Resources":
        """How much of `need` is missing here."""
        return Resources(*(max(amount, 0) for amount in need.minus(self)))

    def __str__(self) -> str:
        parts = [f"{self.cpus:g} CPU"] if self.cpus or not any(self) else []
        if self.gpus:
            parts.append(f"{self.gpus:g} GPU")
        if self.memory:
            parts.append(f"{round(self.memory / 2**30, 2):g} GiB")
        return ", ".join(parts)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    total: Resources
    free: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    host: str = ""

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Whether the node suits a Ray label selector, whose values are `x`, `!x`, `in(x,y)` or `!in(x,y)`."""
        for label, wanted in selector.items():
            actual = self.id if label == NODE_ID_LABEL else self.labels.get(label)
            text = wanted.removeprefix("!")
            listed = text[3:-1].split(",") if text.startswith("in(") and text.endswith(")") else [text]
            if (actual in [value.strip() for value in listed]) == wanted.startswith("!"):
                return False
        return True


@dataclass(frozen=True)
class Bundle:
    """What one replica or worker needs. `nodes` is as the shard key of that name."""

    name: str
    need: Resources
    nodes: str | Mapping[str, str] = "any"

    @property
    def kind(self) -> tuple[Resources, str]:
        """Equal for bundles that can swap places."""
        return self.need, str(self.nodes)

    @property
    def prefers_cpu(self) -> bool:
        return self.nodes == "prefer_cpu" and not self.need.gpus

    def admits(self, node: Node) -> bool:
        if not isinstance(self.nodes, str):
            return node.matches(self.nodes)
        return self.nodes not in ("cpu", "gpu") or (self.nodes == "gpu") == (node.total.gpus > 0)
