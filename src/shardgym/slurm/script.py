"""The batch script of a job: one step for each service, one for the head, and one for each group."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from shardgym.cluster.embedded.slurm_node import GROUP_LABEL
from shardgym.slurm.job import OPEN_FILES, Job, Service, SlurmGroup, slurm_size
from shardgym.slurm.quoting import directive, quote

_WIDTH = 110


def render(job: Job, command: Sequence[str]) -> str:
    """The script that runs `command` on the head once Ray is up on every node."""
    sections = [
        _directives(job),
        _settings(job, command),
        [resources.files(__package__).joinpath("functions.bash").read_text("utf-8").strip()],
        _set_up(job),
        _allocation(job),
        *(_service_step(job, service) for service in job.services),
        _head_step(job),
        *(_group_step(job, group) for group in job.groups if _workers(job, group)),
        ["watch_steps"],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def component_options(job: Job, groups: Sequence[SlurmGroup]) -> list[str]:
    """The options of sbatch for one component. Each needs its own `--chdir`, or it gets the physical one."""
    shape = groups[0].shape
    options = [f"--job-name={job.name}", f"--time={job.time}", f"--chdir={job.workdir}"]
    options += [f"--account={job.account}"] if job.account else []
    options += [f"--partition={shape.partition}"] if shape.partition else []
    options += [f"--nodes={sum(group.nodes for group in groups)}", "--ntasks-per-node=1"]
    options += [f"--cpus-per-task={shape.cpus}" if shape.cpus else "--exclusive"]
    if shape.memory_mib:
        options.append(f"--mem={slurm_size(shape.memory_mib)}")
    elif not shape.cpus:
        options.append("--mem=0")
    options += [f"--gres={shape.gres}"] if shape.gpus else []
    if groups[0] is job.groups[0]:
        log = job.folder("\0").replace("%", "%%").replace("\0", "%j")
        options += [f"--output={log}.log", "--open-mode=append", "--export=ALL"]
    return [*options, *shape.sbatch_options]


def _directives(job: Job) -> Iterator[str]:
    yield "#!/usr/bin/env bash"
    yield "# Written by `shardgym slurm`. Submit it with sbatch."
    for position, groups in enumerate(job.components):
        if position:
            yield "#SBATCH hetjob"
        yield f"# Nodes for {' and '.join(f'{group.name} ({group.nodes})' for group in groups)}"
        yield from map(directive, component_options(job, groups))


def _settings(job: Job, command: Sequence[str]) -> Iterator[str]:
    yield "set -euo pipefail"
    yield _array("command", map(quote, command))
    yield f"workdir={quote(job.workdir)}"
    yield f'logs={quote(job.folder(""))}"${{SLURM_JOB_ID:?submit this script with sbatch}}"'
    yield _array("agent", [quote(job.python), "-P", "-m", "shardgym.slurm.agent"])
    ray = [
        '--logs="$logs"',
        f"--join-timeout={job.join_timeout:g}",
        f"--ports={job.ray_ports[0]}-{job.ray_ports[-1]}",
    ]
    yield _array("ray", [*ray, *([f"--interface={job.network_interface}"] if job.network_interface else [])])
    every_step = [f"--immediate={max(60, round(job.join_timeout))}"]
    if job.container:
        every_step += [
            f"--container-image={quote(job.container.image)}",
            f"--container-mounts={quote(','.join(job.container.mounts))}",
            '--container-workdir="$workdir"',
            *map(quote, job.container.options),
        ]
    yield _array("every_step", every_step)


def _set_up(job: Job) -> Iterator[str]:
    yield "trap finish EXIT"
    yield "trap 'exit 143' TERM INT"
    yield 'cd "$workdir"'
    yield "# A requeued job keeps its id, and must not meet what its last run left."
    yield 'rm -rf "$logs/run" "$logs/exit_code"'
    yield '(umask 077 && mkdir -p "$logs/run")'
    yield 'chmod 600 "$logs.log" 2>/dev/null || true'
    if job.required_env:
        yield _command(["require_env", *map(quote, job.required_env)])
    raise_limit = f'ulimit -Sn {OPEN_FILES} 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"'
    yield f"(($(ulimit -Sn) >= {OPEN_FILES})) || {raise_limit}"
    yield "unset RAY_ADDRESS"
    yield "# The token travels in the environment only."
    yield "RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}"
    yield 'export RAY_AUTH_TOKEN RAY_AUTH_MODE=token SHARDGYM_LOG_DIR="$logs"'


def _allocation(job: Job) -> Iterator[str]:
    yield "# What Slurm has allocated."
    for position, groups in enumerate(job.components):
        suffix = f"_HET_GROUP_{position}" if job.components[1:] else ""
        yield f'mapfile -t nodes{position} < <(scontrol show hostnames "$SLURM_JOB_NODELIST{suffix}")'
        yield f'cpus{position}=$(fewest "$SLURM_JOB_CPUS_PER_NODE{suffix}")'
        for group in groups:
            yield f"add_group {quote(group.name)} {_nodes(job, group, group.nodes)}"
    yield "head=${nodes0[0]}"
    yield 'SHARDGYM_HEAD_HOST=$(address_of "$head")'
    yield "export SHARDGYM_HEAD_HOST"
    yield "# Ray's head listens on the address by which it reaches this node."
    yield f'peer=$(address_of "${{nodes{len(job.components) - 1}[-1]}}")'


def _service_step(job: Job, service: Service) -> Iterator[str]:
    yield f"# Service {service.name}. With no --gres and --mem, it would take all of the head node's."
    name = f"service-{service.name}"
    yield _command(
        ["step", name, *_on_head(job), "--gres=none", f"--mem={slurm_size(service.memory_mib)}"],
        ['"${agent[@]}"', "service", f'--log="$logs/{name}.log"', quote(f"--shell={service.command}")],
    )


def _head_step(job: Job) -> Iterator[str]:
    group = job.groups[0]
    yield "# Ray's head, and then the command. The + keeps srun from reading an argument such as ':'."
    yield _command(
        ["step", "head", *_on_head(job), *_resources(job, group)],
        ['"${agent[@]}"', "head", *_ray_node(job, group, job.service_memory_mib)],
        ['--peer="$peer"', '"${command[@]/#/+}"'],
    )


def _group_step(job: Job, group: SlurmGroup) -> Iterator[str]:
    count = _workers(job, group)
    yield f"# Ray on {'the rest of ' if count < group.nodes else ''}group {group.name}."
    where = [*_het_group(job, group), f"--nodes={count}", f"--ntasks={count}"]
    yield _command(
        ["step", f"group-{group.name}", *where, f'--nodelist="$(commas {_nodes(job, group, count)})"'],
        _resources(job, group),
        ['"${agent[@]}"', "worker", *_ray_node(job, group, 0)],
    )


def _workers(job: Job, group: SlurmGroup) -> int:
    return group.nodes - (group is job.groups[0])


def _component(job: Job, group: SlurmGroup) -> int:
    return next(position for position, groups in enumerate(job.components) if group in groups)


def _het_group(job: Job, group: SlurmGroup) -> list[str]:
    return [f"--het-group={_component(job, group)}"] if job.components[1:] else []


def _nodes(job: Job, group: SlurmGroup, count: int) -> str:
    """The last `count` nodes of the group, as a slice of its component's."""
    position = _component(job, group)
    siblings = job.components[position]
    end = sum(sibling.nodes for sibling in siblings[: siblings.index(group) + 1])
    return f'"${{nodes{position}[@]:{end - count}:{count}}}"'


def _on_head(job: Job) -> list[str]:
    return [*_het_group(job, job.groups[0]), "--nodes=1", "--ntasks=1", '--nodelist="$head"']


def _resources(job: Job, group: SlurmGroup) -> list[str]:
    return [f'--cpus-per-task="$cpus{_component(job, group)}"', f"--gres={group.shape.gres}", "--mem=0"]


def _ray_node(job: Job, group: SlurmGroup, reserved_mib: int) -> list[str]:
    words = ['"${ray[@]}"', f"--label={GROUP_LABEL}={group.name}"]
    words += [f'--num-cpus="$cpus{_component(job, group)}"', f"--num-gpus={group.shape.gpus}"]
    words += [f"--memory-mib={group.shape.memory_mib - reserved_mib}"] if group.shape.memory_mib else []
    return words + (["--shared-host"] if group.shape.cpus else [])


def _array(name: str, words: Iterable[str]) -> str:
    lines = _filled(words, _WIDTH - len(name) - 3)
    return f"{name}=({lines[0]})" if len(lines) == 1 else "\n  ".join([f"{name}=(", *lines]) + "\n)"


def _command(*parts: Sequence[str]) -> str:
    """One command, each part beginning a line."""
    return " \\\n  ".join(line for part in parts for line in _filled(part, _WIDTH - 4))


def _filled(words: Iterable[str], width: int) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
