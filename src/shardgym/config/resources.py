"""The size of a pool of CPU workers."""

import contextlib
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
        if isinstance(value, str):  # From an environment variable, or a command line.
            with contextlib.suppress(ValueError):
                value = float(value)
        if is_number(value):  # Strict mode refuses 2e9 and NumPy's integers for an int.
            return int(value) if value == int(value) else float(value)
        if isinstance(value, str) and info.field_name == "cpu_memory_per_worker":
            return parse_bytes(value)
        return value

    @field_validator("num_cpus_per_worker")
    @classmethod
    def _countable(cls, cpus: float) -> float:
        if cpus < LEAST_CPUS:
            raise ValueError(f"Ray cannot reserve less than {LEAST_CPUS} CPU")
        return cpus
