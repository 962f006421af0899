"""From a job file to a `Job`, reporting every problem at once."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from shardgym.config.fields import Section, shown
from shardgym.config.loading import read_mapping
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.slurm import paths
from shardgym.slurm.job import Container, Job, Service, Shape, SlurmGroup

# Below Gym's, a sandbox's and vLLM's usual ports, and below 9000, where some ephemeral ranges begin.
DEFAULT_RAY_PORTS = range(1200, 3000)
_FEWEST_RAY_PORTS = 100
_SERVICE_MEMORY_MIB = 16 * 1024

_JOB_KEYS = (
    "job_name",
    "time",
    "groups",
    "services",
    "workdir",
    "log_dir",
    "account",
    "partition",
    "sbatch_options",
    "container",
    "python",
    "required_env",
    "config",
    "config_overrides",
    "join_timeout",
    "network_interface",
    "ray_port_range_low",
    "ray_port_range_high",
)
_GROUP_KEYS = (
    "name",
    "nodes",
    "gpus_per_node",
    "gpu_type",
    "cpus_per_node",
    "memory",
    "partition",
    "sbatch_options",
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

# A group's name is a Ray label value, and all names become parts of file names.
_NAME = (
    r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?",
    "up to 63 letters, digits, '_', '.' or '-', with a letter or digit at each end",
)
_JOB_NAME = (r"[^/\\\x00-\x1f\x7f-\x9f]+", "one line with no slash or backslash")
_LONGEST_JOB_NAME_BYTES = 200
_WORD = (r"[\w.,:@+/-]+", "one word, with no space or quote")
_TIME = (
    r"(?=.*[1-9])(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)",
    'a time limit above zero, such as "04:00:00", "2-00:00:00" or 30 (minutes)',
)
_OPTION = re.compile(r"--([a-z][a-z-]*)(=.+)?")
_MEMORY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([mgt])(i?b|i)?\s*", re.IGNORECASE | re.ASCII)
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def read_job(path: str | os.PathLike[str]) -> Job:
    """Raises `ShardConfigError` with every problem and its key."""
    return parse_job(read_mapping(path))


def parse_job(values: Mapping[str, Any]) -> Job:
    problems: list[ConfigProblem] = []
    top = Section(values, "", problems)
    top.reject_unknown(_JOB_KEYS)
    top.require("job_name", "Name the job.")
    top.require("time", 'Give its time limit, such as "04:00:00".')
    top.require("groups", "List the nodes, as in [{name: train, nodes: 2, gpus_per_node: 8}].")
    workdir = paths.logical_workdir(top.text("workdir", None))
    log_dir = paths.under(workdir, top.text("log_dir", "logs"))
    for key, folder in (("workdir", workdir), ("log_dir", log_dir)):
        if not folder.isprintable() or "\\" in folder:
            top.note(key, f"Slurm cannot take {folder!r}: it has a backslash or a control character.")
        elif re.match(r"\$|.*\$\{|.*/\$[A-Z]", str(values.get(key))):
            top.note(key, "is taken as written, and no variable is expanded. Write the path out.")
    config = top.text("config", None)
    groups, services = top.sections("groups"), top.sections("services") if top.items("services") else []
    container = _container(top, workdir, log_dir)
    job = Job(
        name=_word(top, "job_name", _JOB_NAME) or "",
        time=_word(top, "time", _TIME) or "",
        workdir=workdir,
        log_dir=log_dir,
        python=_python(top, workdir, container),
        groups=tuple(_group(section, top) for section in groups),
        services=tuple(map(_service, services)),
        account=_word(top, "account", _WORD),
        container=container,
        required_env=_variables(top),
        config=config and paths.under(workdir, config),
        config_overrides=top.texts("config_overrides"),
        join_timeout=top.number("join_timeout", 600.0),
        ray_ports=_ray_ports(top),
        network_interface=_word(top, "network_interface", _WORD),
    )
    if len(job.name.encode()) > _LONGEST_JOB_NAME_BYTES:
        top.note(
            "job_name", f"names the log too, so it must be under {_LONGEST_JOB_NAME_BYTES} bytes. Shorten it."
        )
    _refuse_duplicates(groups)
    _refuse_duplicates(services)
    if job.config_overrides and not config:
        top.note("config_overrides", "has no config to change. Add config, or remove this key.")
    if problems:
        raise ShardConfigError(problems)
    return job


def _word(section: Section, key: str, form: tuple[str, str]) -> str | None:
    """Text of a given form. YAML reads an account such as 1234 as a number, which is as good."""
    value = section.values.get(key)
    if value is None:
        return None
    pattern, wanted = form
    if type(value) in (str, int) and re.fullmatch(pattern, str(value).strip(), re.ASCII):
        return str(value).strip()
    section.note(key, f"must be {wanted}, not {shown(value)}.")
    return None


def _memory_mib(section: Section) -> int | None:
    """In powers of 1024, as Slurm counts. It reads a bare number as megabytes, and Ray as bytes."""
    value = section.values.get("memory")
    match = _MEMORY.fullmatch(value) if isinstance(value, str) else None
    if match and float(match[1]) > 0:
        return math.ceil(float(match[1]) * (1 << 10 * "mgt".index(match[2].lower())))
    if value is not None:
        section.note("memory", f"must be a size with a unit, such as 512M or 16G, not {shown(value)}.")
    return None


def _group(section: Section, top: Section) -> SlurmGroup:
    section.reject_unknown(_GROUP_KEYS)
    section.require("name", "Name the group; shards select it by that name.")
    section.require("nodes", "Say how many nodes the group has.")
    shape = Shape(
        gpus=section.integer("gpus_per_node", 0, least=0),
        gpu_type=_word(section, "gpu_type", _NAME),
        cpus=section.integer("cpus_per_node", None),
        memory_mib=_memory_mib(section),
        partition=_word(section if "partition" in section else top, "partition", _WORD),
        sbatch_options=_sbatch_options(top) + _sbatch_options(section),
    )
    if shape.gpu_type and not section.values.get("gpus_per_node"):
        section.note("gpu_type", "has no effect without GPUs. Set gpus_per_node, or remove this key.")
    return SlurmGroup(_word(section, "name", _NAME) or "", section.integer("nodes", 1, most=100_000), shape)


def _sbatch_options(section: Section) -> tuple[str, ...]:
    options = _options(section, "sbatch_options", "--qos=high")
    for option in options:
        if (name := option[2:].partition("=")[0]) in _OUR_OPTIONS:
            remedy = f"Use {_OUR_OPTIONS[name]}" if _OUR_OPTIONS[name] else "Remove it"
            section.note("sbatch_options", f"--{name} would conflict with the script. {remedy}.")
    return options


def _options(section: Section, key: str, example: str) -> tuple[str, ...]:
    options = section.texts(key)
    for position, option in enumerate(options):
        if not (_OPTION.fullmatch(option) and option.isprintable()):
            section.note(f"{key}[{position}]", f"must be one long option, such as {example}.")
    return options


def _service(section: Section) -> Service:
    section.reject_unknown(("name", "command", "memory"))
    section.require("name", "Name the service.")
    section.require("command", "Give the shell command that runs it.")
    command = section.text("command", "").strip()
    if "\0" in command:
        section.note("command", "has a NUL character, which no command can hold. Remove it.")
    return Service(_word(section, "name", _NAME) or "", command, _memory_mib(section) or _SERVICE_MEMORY_MIB)


def _refuse_duplicates(sections: Sequence[Section]) -> None:
    seen: dict[str, str] = {}
    for section in sections:
        name = str(section.values.get("name")).strip()
        if "name" in section and seen.setdefault(name, section.path) != section.path:
            section.note("name", f"{name!r} is a duplicate of {seen[name]}. Rename one of them.")


def _container(top: Section, workdir: str, log_dir: str) -> Container | None:
    if "container" not in top:
        return None
    value = top.values["container"]
    section = Section(value if isinstance(value, Mapping) else {"image": value}, "container", top.problems)
    section.reject_unknown(("image", "mounts", "options"))
    section.require("image", "Give a .sqsh file or a registry image.")
    image = section.text("image", "")
    if image.startswith((".", "~")) or image.endswith((".sqsh", ".squashfs")):
        image = paths.under(workdir, image)
    mounts = {}
    for mount in section.texts("mounts"):
        source, _, rest = mount.partition(":")
        source = paths.under(workdir, source)
        mounts[rest.partition(":")[0] or source] = f"{source}:{rest or source}"
    # The steps meet in log_dir, and must see both folders where the batch script does.
    for folder in (workdir, log_dir):
        if not any(f"{folder}/".startswith(f"{at}/") and to == f"{at}:{at}" for at, to in mounts.items()):
            mounts.setdefault(folder, f"{folder}:{folder}")
        if ":" in folder:
            section.note("", f"pyxis cannot mount {folder}, which has a colon. Use another folder.")
    if any("," in mount for mount in mounts.values()):
        section.note("mounts", "pyxis cannot mount a path with a comma. List each mount by itself.")
    return Container(image, tuple(mounts.values()), _options(section, "options", "--container-writable"))


def _python(top: Section, workdir: str, container: Container | None) -> str:
    if (python := top.text("python", None)) is not None:
        return paths.under(workdir, python) if "/" in python else python
    return "python3" if container else paths.through(workdir, sys.executable)


def _variables(top: Section) -> tuple[str, ...]:
    names = top.texts("required_env")
    for position, name in enumerate(names):
        if not _VARIABLE.fullmatch(name):
            # Not shown: it may be NAME=secret.
            top.note(f"required_env[{position}]", "must be the bare name of a variable, with no $ or =.")
    return names


def _ray_ports(top: Section) -> range:
    low = top.integer("ray_port_range_low", DEFAULT_RAY_PORTS[0], least=1024, most=65535)
    high = top.integer("ray_port_range_high", DEFAULT_RAY_PORTS[-1], least=1024, most=65535)
    if high - low + 1 < _FEWEST_RAY_PORTS:
        top.note(
            "ray_port_range_high",
            f"{low}-{high} has under {_FEWEST_RAY_PORTS} ports, and each worker takes one. Widen it.",
        )
    return range(low, high + 1)
