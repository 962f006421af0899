"""The frozen result of reading a job file. Every path in it is absolute and logical."""

import re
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
    ray: bool = True
    resources: tuple[tuple[str, int], ...] = ()
    resources_command: str | None = None


@dataclass(frozen=True)
class Service:
    """Runs on each node of `group`, or else on the head. A `memory_mib` of 0 is all of the node's."""

    name: str
    command: str
    memory_mib: int
    group: str | None = None
    gpus: int = 0

    @property
    def hosts_variable(self) -> str:
        return f"SHARDGYM_SERVICE_{re.sub(r'[.-]', '_', self.name).upper()}_HOSTS"


@dataclass(frozen=True)
class Container:
    image: str
    mounts: tuple[str, ...]
    options: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """The groups that run Ray come first, and the first node of all is the head."""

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
    def ray_groups(self) -> list[SlurmGroup]:
        return [group for group in self.groups if group.ray]

    def group_of(self, service: Service) -> SlurmGroup:
        return next(group for group in self.groups if service.group in (None, group.name))

    def services_on(self, group: SlurmGroup, *, first_node: bool) -> list[Service]:
        """Those on the group's first node, which may be the head, or on each of its others."""
        return [
            service
            for service in self.services
            if self.group_of(service) is group and (service.group or first_node)
        ]

    def left_for_ray(self, group: SlurmGroup, *, first_node: bool) -> Shape:
        """What the services leave of such a node."""
        services, shape = self.services_on(group, first_node=first_node), group.shape
        return replace(
            shape,
            gpus=shape.gpus - sum(service.gpus for service in services),
            memory_mib=shape.memory_mib and shape.memory_mib - sum(each.memory_mib for each in services),
        )

    def gpus_of(self, service: Service) -> range:
        """Positions among its node's GPUs. Services take the last, so that Ray's still count from 0."""
        group = self.group_of(service)
        # One that runs on a whole group has the same GPUs on the head as elsewhere.
        services = sorted(self.services_on(group, first_node=True), key=lambda each: not each.group)
        stop = group.shape.gpus - sum(each.gpus for each in services[: services.index(service)])
        return range(stop - service.gpus, stop)

    def requiring(self, names: tuple[str, ...]) -> "Job":
        return replace(self, required_env=tuple(dict.fromkeys(self.required_env + names)))

    def folder(self, job_id: str) -> str:
        """Where a run of this job keeps its files. Its main log is this path plus `.log`."""
        return f"{self.log_dir.rstrip('/')}/{self.name}-{job_id}"


def slurm_size(mib: int) -> str:
    return f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
