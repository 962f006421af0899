"""From a job file to a `Job`, reporting every problem at once."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from shardgym.config.fields import Section
from shardgym.config.loading import read_mapping
from shardgym.errors import ConfigProblem, ShardConfigError
from shardgym.slurm import paths
from shardgym.slurm.job import Container, Job
from shardgym.slurm.job_nodes import read_groups, read_services
from shardgym.slurm.job_values import WORD, long_options, word

# Below Gym's, a sandbox's and vLLM's usual ports, and below 9000, where some ephemeral ranges begin.
DEFAULT_RAY_PORTS = range(1200, 3000)
_FEWEST_RAY_PORTS = 100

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
_JOB_NAME = (r"[^/\\\x00-\x1f\x7f-\x9f]+", "one line with no slash or backslash")
_LONGEST_JOB_NAME_BYTES = 200
_TIME = (
    r"(?=.*[1-9])(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)",
    'a time limit above zero, such as "04:00:00", "2-00:00:00" or 30 (minutes)',
)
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
    groups = read_groups(top)
    container = _container(top, workdir, log_dir)
    job = Job(
        name=word(top, "job_name", _JOB_NAME) or "",
        time=word(top, "time", _TIME) or "",
        workdir=workdir,
        log_dir=log_dir,
        python=_python(top, workdir, container),
        groups=groups,
        services=read_services(top, groups),
        account=word(top, "account", WORD),
        container=container,
        required_env=_variables(top),
        config=config and paths.under(workdir, config),
        config_overrides=top.texts("config_overrides"),
        join_timeout=top.number("join_timeout", 600.0),
        ray_ports=_ray_ports(top),
        network_interface=word(top, "network_interface", WORD),
    )
    if len(job.name.encode()) > _LONGEST_JOB_NAME_BYTES:
        top.note(
            "job_name", f"names the log too, so it must be under {_LONGEST_JOB_NAME_BYTES} bytes. Shorten it."
        )
    if job.config_overrides and not config:
        top.note("config_overrides", "has no config to change. Add config, or remove this key.")
    if problems:
        raise ShardConfigError(problems)
    return job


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
    return Container(image, tuple(mounts.values()), long_options(section, "options", "--container-writable"))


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
