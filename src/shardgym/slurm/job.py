"""The frozen result of reading a job file. Every path in it is absolute and logical."""

from dataclasses import dataclass, replace

OPEN_FILES = 65535


@dataclass(frozen=True)
class Shape:
    """What each node of a group is asked for. With no `cpus`, that is the whole node."""

    gpus: int = 0
    gpu_type: str | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    partition: str | None = None
    sbatch_options: tuple[str, ...] = ()

    @property
    def gres(self) -> str:
        return ":".join(filter(None, ("gpu", self.gpu_type, str(self.gpus)))) if self.gpus else "none"


@dataclass(frozen=True)
class SlurmGroup:
    name: str
    nodes: int
    shape: Shape


@dataclass(frozen=True)
class Service:
    name: str
    command: str
    memory_mib: int


@dataclass(frozen=True)
class Container:
    image: str
    mounts: tuple[str, ...]
    options: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    name: str
    time: str
    workdir: str
    log_dir: str
    python: str
    groups: tuple[SlurmGroup, ...]
    services: tuple[Service, ...]
    account: str | None
    container: Container | None
    required_env: tuple[str, ...]
    config: str | None
    config_overrides: tuple[str, ...]
    join_timeout: float
    ray_ports: range
    network_interface: str | None

    @property
    def components(self) -> list[list[SlurmGroup]]:
        """The groups by shape. Only backfill starts a heterogeneous job, so like groups are not split."""
        by_shape: dict[Shape, list[SlurmGroup]] = {}
        for group in self.groups:
            by_shape.setdefault(group.shape, []).append(group)
        return list(by_shape.values())

    @property
    def service_memory_mib(self) -> int:
        return sum(service.memory_mib for service in self.services)

    def requiring(self, names: tuple[str, ...]) -> "Job":
        return replace(self, required_env=tuple(dict.fromkeys(self.required_env + names)))

    def folder(self, job_id: str) -> str:
        """Where a run of this job keeps its files. Its main log is this path plus `.log`."""
        return f"{self.log_dir.rstrip('/')}/{self.name}-{job_id}"


def slurm_size(mib: int) -> str:
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
