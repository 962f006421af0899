"""The `groups` and `services` of a job file: its nodes, and what runs on them besides Ray."""

from collections.abc import Sequence

from shardgym.config.fields import Section, did_you_mean, shown
from shardgym.slurm.job import Service, Shape, SlurmGroup
from shardgym.slurm.job_values import NAME, WORD, long_options, memory_mib, word
from shardgym.slurm.resources import read_resources

_SERVICE_MEMORY_MIB = 16 * 1024
GROUP_KEYS = (
    "name",
    "nodes",
    "gpus_per_node",
    "gpu_type",
    "cpus_per_node",
    "memory",
    "partition",
    "sbatch_options",
    "ray",
    "resources",
    "resources_command",
)
# The options of sbatch that the script depends on, and the key that sets each.
_OUR_OPTIONS = {
    "job-name": "job_name",
    "time": "time",
    "account": "account",
    "partition": "partition",
    "chdir": "workdir",
    "output": "log_dir",
    "error": "log_dir",
    "nodes": "a group's nodes",
    "gres": "a group's gpus_per_node",
    "gpus": "a group's gpus_per_node",
    "gpus-per-node": "a group's gpus_per_node",
    "gpus-per-task": "a group's gpus_per_node",
    "cpus-per-task": "a group's cpus_per_node",
    "mem": "a group's memory",
    "mem-per-cpu": "a group's memory",
    "mem-per-gpu": "a group's memory",
    **dict.fromkeys(("ntasks", "ntasks-per-node", "array", "export", "wait", "wrap"), ""),
}


def read_groups(top: Section) -> tuple[SlurmGroup, ...]:
    """Those that run Ray come first."""
    sections = top.sections("groups")
    _refuse_duplicates(sections)
    groups = sorted((_group(section, top) for section in sections), key=lambda group: not group.ray)
    if groups and not groups[0].ray:
        top.note("groups", "all have ray: false, and the command runs on Ray's head. Add a group for Ray.")
    return tuple(groups)


def _group(section: Section, top: Section) -> SlurmGroup:
    section.reject_unknown(GROUP_KEYS)
    section.require("name", "Name the group; shards select it by that name.")
    section.require("nodes", "Say how many nodes the group has.")
    shape = Shape(
        gpus=section.integer("gpus_per_node", 0, least=0),
        gpu_type=word(section, "gpu_type", NAME),
        cpus=section.integer("cpus_per_node", None),
        memory_mib=memory_mib(section),
        partition=word(section if "partition" in section else top, "partition", WORD),
        sbatch_options=_sbatch_options(top) + _sbatch_options(section),
    )
    if shape.gpu_type and not section.values.get("gpus_per_node"):
        section.note("gpu_type", "has no effect without GPUs. Set gpus_per_node, or remove this key.")
    ray = section.values.get("ray")
    if not isinstance(ray, bool | None):
        section.note("ray", f"must be true or false, not {shown(ray)}.")
    for key in ("resources", "resources_command"):
        if ray is False and key in section:
            section.note(key, "has no effect with ray: false. Remove one of them.")
    return SlurmGroup(
        name=word(section, "name", NAME) or "",
        nodes=section.integer("nodes", 1, most=100_000),
        shape=shape,
        ray=ray is not False,
        resources=tuple(_resources(section).items()),
        resources_command=_shell_command(section, "resources_command") or None,
    )


def _resources(section: Section) -> dict[str, int]:
    if isinstance(section.values.get("resources"), str):
        section.note(
            "resources", "must be a mapping, such as {rack_7: 1}. A command goes in resources_command."
        )
        return {}
    return read_resources(section.section("resources"))


def _sbatch_options(section: Section) -> tuple[str, ...]:
    options = long_options(section, "sbatch_options", "--qos=high")
    for option in options:
        if (name := option[2:].partition("=")[0]) in _OUR_OPTIONS:
            remedy = f"Use {_OUR_OPTIONS[name]}" if _OUR_OPTIONS[name] else "Remove it"
            section.note("sbatch_options", f"--{name} would conflict with the script. {remedy}.")
    return options


def _shell_command(section: Section, key: str) -> str:
    command = section.text(key, "").strip()
    if "\0" in command:
        section.note(key, "has a NUL character, which no command can hold. Remove it.")
    return command


def read_services(top: Section, groups: Sequence[SlurmGroup]) -> tuple[Service, ...]:
    sections = top.sections("services") if top.items("services") else []
    _refuse_duplicates(sections)
    by_name = {group.name: group for group in groups}
    free_gpus = {group.name: group.shape.gpus for group in groups}
    services = tuple(_service(section, by_name) for section in sections)
    by_variable: dict[str, Service] = {}
    for section, service in zip(sections, services, strict=True):
        twin = by_variable.setdefault(service.hosts_variable, service)
        if twin.name != service.name and twin.group != service.group:
            section.note(
                "name", f"gives {service.hosts_variable}, as {twin.name!r} does. Rename one of them."
            )
        group = by_name.get(service.group or next(iter(by_name), ""))
        if group is None:
            continue
        if service.gpus > free_gpus[group.name]:
            where = f"a node of group {group.name}" if service.group else f"the head, in group {group.name},"
            section.note(
                "gpus",
                f"is {service.gpus}, and {where} has {free_gpus[group.name]} of {group.shape.gpus} left. "
                "Lower it, raise gpus_per_node, or name another group.",
            )
        else:
            free_gpus[group.name] -= service.gpus
    return services


def _service(section: Section, groups: dict[str, SlurmGroup]) -> Service:
    section.reject_unknown(("name", "command", "memory", "group", "gpus"))
    section.require("name", "Name the service.")
    section.require("command", "Give the shell command that runs it.")
    group = word(section, "group", NAME)
    if group and groups and group not in groups:
        hint = did_you_mean(group, groups) or f" The groups: {', '.join(groups)}."
        section.note("group", f"there is no group {group!r}.{hint}")
    beside_ray = group not in groups or groups[group].ray
    return Service(
        name=word(section, "name", NAME) or "",
        command=_shell_command(section, "command"),
        memory_mib=memory_mib(section) or (_SERVICE_MEMORY_MIB if beside_ray else 0),
        group=group,
        gpus=section.integer("gpus", 0, least=0),
    )


def _refuse_duplicates(sections: Sequence[Section]) -> None:
    seen: dict[str, str] = {}
    for section in sections:
        name = str(section.values.get("name")).strip()
        if "name" in section and seen.setdefault(name, section.path) != section.path:
            section.note("name", f"{name!r} is a duplicate of {seen[name]}. Rename one of them.")
