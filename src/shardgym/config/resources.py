"""The size of a pool of CPU workers."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from shardgym.config.fields import parse_bytes


class CPUResourcesConfig(BaseModel):
    """How many CPU workers to run, and what each one reserves."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    num_workers: Annotated[int, Field(gt=0, description="Number of workers.")] = 1
    num_cpus_per_worker: Annotated[float, Field(gt=0, description="CPUs that each worker reserves.")] = 1
    cpu_memory_per_worker: Annotated[int, Field(gt=0, description="Bytes for each worker.")] = 2**30
    pg_pack_strategy: Literal["SPREAD", "PACK", "STRICT_SPREAD", "STRICT_PACK"] = "SPREAD"

    @field_validator("cpu_memory_per_worker", mode="before")
    @classmethod
    def _read_units(cls, value: Any) -> Any:
        return parse_bytes(value) if isinstance(value, str) else value
