"""What a model's `config.json` says about it."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardgym.checks.report import CannotCheckError, Finding, fatal, passed, warn
from shardgym.config.documents import as_mapping
from shardgym.errors import bad_file

_EXPERT_KEYS = (
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_routed_experts",
    "moe_num_experts",
)
_HEAD_KEYS = {"num_key_value_heads": "KV heads", "num_attention_heads": "attention heads"}
# Multimodal models keep the language model's settings one level down.
_INNER_KEYS = ("text_config", "llm_config", "language_config")


@dataclass(frozen=True)
class ModelCard:
    file: Path
    sections: tuple[Mapping[str, Any], ...]

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "ModelCard":
        """Skips the check if there is no such file. Raises `ShardConfigError` for one that is broken."""
        file = Path(folder, "config.json")
        if not os.path.isfile(file):
            raise CannotCheckError(f"there is no {file}.")
        top = as_mapping(_read_json(file), file)
        return cls(file, (*(top[key] for key in _INNER_KEYS if isinstance(top.get(key), Mapping)), top))

    def _count(self, key: str) -> int:
        counts = (section.get(key) for section in self.sections)
        return next((count for count in counts if type(count) is int and count > 0), 0)

    @property
    def types(self) -> list[str]:
        return [str(section["model_type"]) for section in self.sections if section.get("model_type")]

    @property
    def is_moe(self) -> bool:
        return any(name.endswith("_moe") for name in self.types) or any(map(self._count, _EXPERT_KEYS))

    def _copies_heads(self, heads: int, size: int) -> bool:
        """vLLM gives each KV head to several GPUs, if the attention heads still divide among all."""
        attention = self._count("num_attention_heads")
        return heads < size <= attention and size % heads == 0 and attention % size == 0

    def check_heads(self, key: str, size: int) -> Iterator[Finding]:
        """Whether a tensor-parallel size divides the KV heads, or the attention heads if there are none."""
        for name, kind in _HEAD_KEYS.items():
            if heads := self._count(name):
                if self._copies_heads(heads, size):
                    yield warn(
                        f"{key} ({size}) is above the {heads} {kind} in {self.file}, so vLLM keeps "
                        f"{size // heads} copies of the KV cache, and some builds crash on that.",
                        f"If yours does, set it to one of {divisors(heads)}.",
                    )
                elif heads % size:
                    remedy = f"Set it to one of {divisors(heads)}."
                    yield fatal(f"{key} ({size}) does not divide the {heads} {kind} in {self.file}.", remedy)
                yield passed(f"{key} ({size}) divides {heads} {kind}")
                return
        raise CannotCheckError(f"{self.file} has neither {' nor '.join(_HEAD_KEYS)}.")


def _read_json(file: Path) -> Any:
    """As leniently as the model's own loader: a key may repeat, and a quantized model's file has megabytes."""
    try:
        return json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        raise bad_file(f"{file}:{error.lineno}", f"is not valid JSON: {error.msg}. Fetch it again.") from None
    except (OSError, ValueError) as error:
        raise bad_file(file, f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def divisors(number: int) -> str:
    return ", ".join(str(size) for size in range(1, min(number, 128) + 1) if number % size == 0)
