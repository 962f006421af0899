"""The size of a pool of CPU workers."""

import contextlib
import sys
import traceback
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from shardgym.config.fields import is_number, parse_bytes

# Ray counts CPUs in ten-thousandths, and would read less as none.
LEAST_CPUS = 0.0001


class CPUResourcesConfig(BaseModel):
    """How many CPU workers to run, and what each one reserves."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, validate_assignment=True)

    num_workers: Annotated[int, Field(gt=0, description="Number of workers.")] = 1
    num_cpus_per_worker: Annotated[float, Field(gt=0, description="CPUs that each worker reserves.")] = 1
    cpu_memory_per_worker: Annotated[
        int, Field(gt=0, description="Memory that each worker reserves: bytes, or a size such as 4GiB.")
    ] = 2**30
    pg_pack_strategy: Annotated[
        Literal["SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK"],
        Field(description="How the workers are laid out over the nodes."),
    ] = "SPREAD"

    @field_validator("num_workers", "num_cpus_per_worker", "cpu_memory_per_worker", mode="before")
    @classmethod
    def _read(cls, value: Any, info: ValidationInfo) -> Any:
        if is_number(value):  # Strict mode refuses 2e9 and NumPy's integers for an int.
            return int(value) if value == int(value) else float(value)
        if not isinstance(value, str):
            return value
        if _caller_is_cyclopts():
            with contextlib.suppress(ValueError):
                return float(value) if info.field_name == "num_cpus_per_worker" else int(value)
        return parse_bytes(value) if info.field_name == "cpu_memory_per_worker" else value

    @field_validator("num_cpus_per_worker")
    @classmethod
    def _countable(cls, cpus: float) -> float:
        if cpus < LEAST_CPUS:
            raise ValueError(f"Ray cannot reserve less than {LEAST_CPUS} CPU")
        return cpus


def _caller_is_cyclopts() -> bool:
    """Cyclopts hands a model the raw words of a command line, with no converter and no other sign of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and not module.startswith("pydantic."):
            return bool(module.startswith("cyclopts."))
    return False
