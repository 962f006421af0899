"""The checks before `sbatch`: those of the job file, and then those of its config on the job's nodes."""

import contextlib
import os
import re
import resource
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from shardgym.checks import job as config_job
from shardgym.checks.nodes import NodeGroup
from shardgym.checks.report import CheckResult, Finding, Report, fatal, passed, skipped, warn
from shardgym.checks.rules.host import EPHEMERAL_RANGE_FILE
from shardgym.checks.running import check_job
from shardgym.cluster.embedded.slurm_node import GROUP_LABEL
from shardgym.config.fields import did_you_mean
from shardgym.config.parsing import missing_variables
from shardgym.errors import ShardConfigError
from shardgym.redaction import find_secrets, redact
from shardgym.slurm.job import OPEN_FILES, Job, SlurmGroup, slurm_size

_GYM_PORTS = range(5000, 6000)
# Ray warns below this.
_FEWEST_OPEN_FILES = 8192
# A shorter value is a placeholder, and could be part of any word.
_SHORTEST_KEY = 10
_WRITTEN_KEY = re.compile(
    rf"(api[_-]?key|secret|password)[= ]['\"]?[\w.+-]{{{_SHORTEST_KEY},}}"
    # A token may also be a tokenizer's, or part of a name, so it takes more to pass for a key.
    rf"|(token[= ]|bearer )['\"]?[\w+-]{{{2 * _SHORTEST_KEY},}}",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Checked:
    """`job` also requires the variables that its config does."""

    job: Job
    config: config_job.Job | None
    report: Report


def check_launch(
    job: Job, command: Sequence[str], *, submitting: bool, skip: Collection[str] = ()
) -> Checked:
    """Reads only. Raises `ShardConfigError` if `skip` names no check."""
    # The config's own relative paths count from where the job will run.
    with contextlib.chdir(job.workdir if os.path.isdir(job.workdir) else os.curdir):
        config = config_job.load_job(job.config, job.config_overrides) if job.config else None
        if config and config.plan:
            job = job.requiring(config.plan.required_env)
        ours = {
            "workdir": _workdir(job, submitting),
            "command": _command(job, command),
            "required_env": _variables(job),
            "secrets": _secrets(job, command),
            "head_memory": _service_memory(job, job.groups[0]),
            "groups": _groups(job),
            "ray_ports": _ray_ports(job),
            "open_files": _open_files(),
        }
        secrets = config.secrets if config else find_secrets(dict(os.environ))
        results = [
            CheckResult.of(
                name,
                [skipped("on request.")]
                if name in skip
                else [Finding(found.level, redact(found.message, secrets)) for found in findings],
            )
            for name, findings in ours.items()
        ]
        others = [name for name in skip if name not in ours]
        if config:
            config.nodes, config.ray_ports = list(_node_groups(job)), {"Ray in this job": job.ray_ports}
            if job.container:
                config.mounts = {mount.split(":")[1]: mount.split(":")[0] for mount in job.container.mounts}
            results += [result for result in check_job(config, others).checks if result.name not in ours]
        elif others:
            hint = did_you_mean(others[0], ours) or f" The checks: {', '.join(ours)}."
            raise ShardConfigError(f"There is no check {others[0]!r} to skip.{hint}")
        else:
            results.append(CheckResult("config", (skipped("the job file names none."),)))
    return Checked(job, config, Report(tuple(results)))


def _node_groups(job: Job) -> Iterator[NodeGroup]:
    """What Ray will offer. The head stands apart if its own services take GPUs or memory."""
    for group in job.ray_groups:
        first, other = (job.left_for_ray(group, first_node=is_first) for is_first in (True, False))
        apart = int(first != other)
        for name, count, shape in [
            (f"{group.name}-head", apart, first),
            (group.name, group.nodes - apart, other),
        ]:
            if count:
                memory = shape.memory_mib and max(shape.memory_mib, 0) * 2**20
                yield NodeGroup(name, count, shape.cpus, shape.gpus, memory, {GROUP_LABEL: group.name})


def _workdir(job: Job, submitting: bool) -> Iterator[Finding]:
    if not os.path.isdir(job.workdir):
        remedy = "Create it, or correct workdir or SLURM_WORKDIR."
        yield (fatal if submitting else warn)(f"{job.workdir} is no folder on this machine.", remedy)
    yield passed(job.workdir)


def _command(job: Job, command: Sequence[str]) -> Iterator[Finding]:
    if job.container:
        if job.container.image.startswith("/") and not os.path.exists(job.container.image):
            yield warn(f"there is no image {job.container.image} on this machine.", "Correct container.")
        yield skipped("it runs in a container.")
        return
    path = os.pathsep.join([os.path.dirname(job.python), *os.get_exec_path()])
    for program in (job.python, command[0]):
        if not shutil.which(program, path=path):
            # A whole command line in one word may hold anything.
            name, *rest = program.split() or [program]
            remedy = "Give each word as an argument of its own." if rest else "The nodes must have it."
            yield warn(f"{name + ' ...' * bool(rest)!r} is no program on this machine.", remedy)
    yield passed(f"{command[0]} is found")


def _variables(job: Job) -> Iterator[Finding]:
    yield from map(fatal, missing_variables(job.required_env, ""))
    yield passed(f"{', '.join(job.required_env)} set" if job.required_env else "none listed")


def _secrets(job: Job, command: Sequence[str]) -> Iterator[Finding]:
    """Slurm stores the script, and everyone on a node can read a command line."""
    texts = {"the command": " ".join(command)}
    texts |= {f"the command of service {service.name}": service.command for service in job.services}
    texts |= {
        f"the resources_command of group {each.name}": each.resources_command or "" for each in job.groups
    }
    texts["sbatch_options"] = " ".join(" ".join(group.shape.sbatch_options) for group in job.groups)
    texts["container"] = " ".join([job.container.image, *job.container.options]) if job.container else ""
    keys = [
        (name, secret)
        for name, value in os.environ.items()
        for secret in find_secrets({name: value})
        if len(secret) >= _SHORTEST_KEY and not os.path.exists(secret)
    ]
    remedy = "Have the program read it from the environment; a recipe can, with ${oc.env:NAME}."
    for where, text in texts.items():
        if names := dict.fromkeys(name for name, secret in keys if secret in text):
            yield fatal(f"{where} holds the value of {', '.join(names)}, which others could read.", remedy)
        elif _WRITTEN_KEY.search(text) or redact(literal := re.sub(r"\$\{?\w+\}?", "", text)) != literal:
            yield fatal(
                f"{where} seems to hold a key or password, which others could read.",
                f"{remedy} If it is no secret, pass --skip secrets.",
            )
    yield passed("none is in the script")


def _service_memory(job: Job, group: SlurmGroup) -> Iterator[Finding]:
    mib = sum(service.memory_mib for service in job.services_on(group, first_node=True))
    taken = f"the services take {slurm_size(mib)}{' (16G each unless given)' * group.ray}"
    node = (
        f"the head node, in group {group.name},"
        if group is job.groups[0]
        else f"a node of group {group.name}"
    )
    if group.shape.memory_mib and mib + group.ray > group.shape.memory_mib:
        yield fatal(
            f"{taken}, and {node} has {slurm_size(group.shape.memory_mib)} for them{' and Ray' * group.ray}.",
            "Lower their memory, or raise the group's.",
        )
    elif mib and group.shape.cpus and not group.shape.memory_mib:
        yield warn(
            f"{taken}, and group {group.name} shares its nodes "
            "and gets the site's default memory. If a service asks for more, Slurm refuses its step.",
            "Give the group a memory.",
        )
    elif group is job.groups[0]:
        yield passed(f"the services take {slurm_size(mib)}" if mib else "no service takes any")


def _groups(job: Job) -> Iterator[Finding]:
    for group in job.groups[1:]:
        yield from _service_memory(job, group)
        if not group.ray and not job.services_on(group, first_node=True):
            yield warn(f"nothing runs on group {group.name}.", "Name it as a service's group, or remove it.")
    in_ray, in_all = (sum(group.nodes for group in groups) for groups in (job.ray_groups, job.groups))
    yield passed(f"{in_ray} of {in_all} nodes run Ray")


def _ray_ports(job: Job) -> Iterator[Finding]:
    low, high = job.ray_ports[0], job.ray_ports[-1]
    move = "ray_port_range_low and ray_port_range_high"
    # With a config, its own check compares the shards' real ranges.
    if not job.config and low <= _GYM_PORTS[-1] and _GYM_PORTS[0] <= high:
        yield fatal(
            f"Ray's ports {low}-{high} overlap Gym's default {_GYM_PORTS[0]}-{_GYM_PORTS[-1]}.",
            f"Move {move}, or name a config that moves Gym's.",
        )
    try:
        first, last = map(int, EPHEMERAL_RANGE_FILE.read_text().split())
    except (OSError, ValueError):
        yield skipped("the ephemeral range is not known.")
        return
    if low <= last and first <= high:
        yield warn(
            f"Ray's ports {low}-{high} overlap this machine's ephemeral range ({first}-{last}).",
            f"An outgoing connection can take one of them. Move {move} below {first}.",
        )
    yield passed(f"{low}-{high}")


def _open_files() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < _FEWEST_OPEN_FILES:
        yield warn(
            f"the hard open-file limit is {hard} here, and a busy job needs {_FEWEST_OPEN_FILES} or more.",
            f"Each node raises its limit as far as it may; have the nodes' hard limit set to {OPEN_FILES}.",
        )
    yield passed(f"the limit is {soft} here; each node raises its own to {OPEN_FILES}, or as far as it may")
