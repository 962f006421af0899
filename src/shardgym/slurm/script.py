"""The batch script of a job: one step for each service, one for the head, and one for each group in Ray."""

import json
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from shardgym.cluster.embedded.slurm_node import GROUP_LABEL
from shardgym.slurm.gpus import DEVICE_VARIABLES
from shardgym.slurm.job import OPEN_FILES, Container, Job, Service, SlurmGroup, slurm_size
from shardgym.slurm.quoting import directive, quote

_WIDTH = 110
_CONTAINER_ENV = "--container-env="


def render(job: Job, command: Sequence[str]) -> str:
    """The script that runs `command` on the head once Ray is up on every node."""
    sections = [
        _directives(job),
        _settings(job, command),
        [resources.files(__package__).joinpath("functions.bash").read_text("utf-8").strip()],
        _set_up(job),
        _allocation(job),
        *([_container_variables(job, job.container)] if job.container else []),
        *(_service_step(job, service) for service in job.services),
        _head_step(job),
        *(_group_step(job, group) for group in job.ray_groups if _workers(job, group)),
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
            *(quote(option) for option in job.container.options if not option.startswith(_CONTAINER_ENV)),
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
    if job.groups[0].shape.gpus:
        yield "# These are this node's, and a node without GPUs would inherit them. Slurm gives each step its own."
        yield _command(["unset", *DEVICE_VARIABLES])
    yield "# The token travels in the environment only."
    yield "RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}"
    yield 'export RAY_AUTH_TOKEN RAY_AUTH_MODE=token SHARDGYM_LOG_DIR="$logs"'


def _allocation(job: Job) -> Iterator[str]:
    yield "# What Slurm has allocated."
    for position in range(len(job.components)):
        suffix = f"_HET_GROUP_{position}" if job.components[1:] else ""
        yield f'mapfile -t nodes{position} < <(scontrol show hostnames "$SLURM_JOB_NODELIST{suffix}")'
        yield f'cpus{position}=$(fewest "$SLURM_JOB_CPUS_PER_NODE{suffix}")'
    for group in job.ray_groups:
        yield f"add_group {quote(group.name)} {_nodes(job, group, group.nodes)}"
    yield "head=${nodes0[0]}"
    yield 'SHARDGYM_HEAD_HOST=$(address_of "$head")'
    yield "export SHARDGYM_HEAD_HOST"
    yield "# Ray's head listens on the address by which it reaches this node."
    last = max(reversed(job.ray_groups), key=lambda group: _component(job, group))
    yield f"peer=$(address_of {_nodes(job, last, 1)})"
    for service in job.services:
        hosts = f"$(address_of {_node_list(job, service)})" if service.group else "$SHARDGYM_HEAD_HOST"
        yield f"{service.hosts_variable}={hosts}"
        yield f"export {service.hosts_variable}"


def _container_variables(job: Job, container: Container) -> Iterator[str]:
    """In one option: pyxis ignores PYXIS_CONTAINER_ENV beside it, and srun may pass on only the last."""
    asked = [option for option in container.options if option.startswith(_CONTAINER_ENV)]
    names = [name for option in asked for name in option.removeprefix(_CONTAINER_ENV).split(",") if name]
    yield "# The image's value of a variable beats the job's, but for these."
    yield _array(
        "kept",
        [
            *map(quote, dict.fromkeys([*job.required_env, *names, *DEVICE_VARIABLES])),
            *('"${!RAY_@}"', '"${!SHARDGYM_@}"', '${PYXIS_CONTAINER_ENV:+"$PYXIS_CONTAINER_ENV"}'),
        ],
    )
    yield f"if [[ $(srun --help) == *{_CONTAINER_ENV}* ]]; then"
    yield f'  every_step+=({_CONTAINER_ENV}"$(commas "${{kept[@]}}")")'
    yield "else"
    yield '  say "srun has no --container-env, which came with pyxis 0.15." \\'
    yield '    "So any variable that the image sets beats the job\'s, even one in required_env."'
    yield "fi"


def _service_step(job: Job, service: Service) -> Iterator[str]:
    name, group = f"service-{service.name}", job.group_of(service)
    if service.group:
        yield f"# Service {service.name}, on each node of group {group.name}. It fails if any of them does."
        where = [
            *_on_group(job, group, group.nodes),
            _cpus(job, group),
            "--no-kill=off",
            "--kill-on-bad-exit=1",
        ]
        log = f'--log-folder="$logs/{name}"'
    else:
        yield f"# Service {service.name}. With no --gres and --mem, it would take all of the head node's."
        where, log = _on_head(job), f'--log="$logs/{name}.log"'
    # Slurm gives all steps that overlap the same GPUs. So each asks for all, and shows only its share.
    gres = group.shape.gres if service.gpus else "none"
    yield _command(
        ["step", name, *where, f"--gres={gres}", f"--mem={slurm_size(service.memory_mib)}"],
        ['"${agent[@]}"', "service", log, *_gpu_share(group, job.gpus_of(service))],
        [f"--node-names={_node_list(job, service)}", f'--hosts="${service.hosts_variable}"'],
        [quote(f"--shell={service.command}")],
    )


def _head_step(job: Job) -> Iterator[str]:
    group = job.groups[0]
    yield "# Ray's head, and then the command. The + keeps srun from reading an argument such as ':'."
    yield _command(
        ["step", "head", *_on_head(job), *_resources(job, group)],
        ['"${agent[@]}"', "head", *_ray_node(job, group, on_head=True)],
        ['--peer="$peer"', '"${command[@]/#/+}"'],
    )


def _group_step(job: Job, group: SlurmGroup) -> Iterator[str]:
    count = _workers(job, group)
    yield f"# Ray on {'the rest of ' if count < group.nodes else ''}group {group.name}."
    yield _command(
        ["step", f"group-{group.name}", *_on_group(job, group, count)],
        _resources(job, group),
        ['"${agent[@]}"', "worker", *_ray_node(job, group, on_head=False)],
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


def _on_group(job: Job, group: SlurmGroup, count: int) -> list[str]:
    nodes = f'--nodelist="$(commas {_nodes(job, group, count)})"'
    return [*_het_group(job, group), f"--nodes={count}", f"--ntasks={count}", nodes]


def _node_list(job: Job, service: Service) -> str:
    group = job.group_of(service)
    return f'"$(commas {_nodes(job, group, group.nodes)})"' if service.group else '"$head"'


def _cpus(job: Job, group: SlurmGroup) -> str:
    return f'--cpus-per-task="$cpus{_component(job, group)}"'


def _gpu_share(group: SlurmGroup, share: range) -> list[str]:
    return [f"--gpu-share={share.start}:{share.stop}"] if group.shape.gpus else []


def _resources(job: Job, group: SlurmGroup) -> list[str]:
    return [_cpus(job, group), f"--gres={group.shape.gres}", "--mem=0"]


def _ray_node(job: Job, group: SlurmGroup, *, on_head: bool) -> list[str]:
    left = job.left_for_ray(group, first_node=on_head)
    words = ['"${ray[@]}"', f"--label={GROUP_LABEL}={group.name}"]
    words += [f'--num-cpus="$cpus{_component(job, group)}"', f"--num-gpus={left.gpus}"]
    words += _gpu_share(group, range(left.gpus))
    words += [f"--memory-mib={left.memory_mib}"] if group.shape.memory_mib else []
    words += [quote(f"--resources={json.dumps(dict(group.resources))}")] if group.resources else []
    words += [quote(f"--resources-command={group.resources_command}")] if group.resources_command else []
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
