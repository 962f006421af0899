"""A node's custom resources in Ray: checking them, and getting them from a group's `resources_command`."""

import contextlib
import json
import os
import re
import time
from typing import Any

from shardgym.config.fields import Section, is_number, shown
from shardgym.errors import ConfigProblem, ShardGymError
from shardgym.process import tree
from shardgym.slurm.supervising import StopRequest, run

# Ray hands them to the raylet as one list, with commas between.
_NAME = re.compile(r"[\w.:/+-]+", re.ASCII)
_RAYS_OWN = {
    "CPU": "cpus_per_node",
    "GPU": "gpus_per_node",
    "memory": "memory",
    "object_store_memory": "memory",
}
_MOST = 10**14  # Ray's MAX_RESOURCE_QUANTITY.
_MOST_OUTPUT_BYTES = 2**15
_WANTED = 'It must print one JSON object, such as {"rack_7": 1}, or nothing. Send other output to stderr.'


def read_resources(section: Section) -> dict[str, int]:
    """Those that Ray would take. The others are noted."""
    found = {}
    for name, amount in section.values.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            section.note("", f"a name must be text of letters, digits and _.:/+-, not {shown(name)}.")
        elif name in _RAYS_OWN or name.startswith("node:"):
            remedy = f"Set the group's {_RAYS_OWN[name]}" if name in _RAYS_OWN else "Rename it"
            section.note(name, f"is one of Ray's own resources. {remedy}.")
        elif is_number(amount) and 0 <= amount <= _MOST and amount == int(amount):
            found[name] = int(amount)
        else:
            section.note(
                name, f"must be a whole number from 0 to 10^14, as Ray demands, not {shown(amount)}."
            )
    return found


def ask_resources(command: str, seconds: float, stop: StopRequest) -> dict[str, int]:
    """Raises `ShardGymError`. Call it before any other child is started, as it leaves none alive."""
    deadline = time.monotonic() + seconds
    printed = bytearray()
    source, output = os.pipe()
    os.set_blocking(source, False)

    def collect() -> None:
        with contextlib.suppress(BlockingIOError):
            printed.extend(os.read(source, _MOST_OUTPUT_BYTES + 1))
        if len(printed) > _MOST_OUTPUT_BYTES:
            raise ShardGymError(f"resources_command printed over {_MOST_OUTPUT_BYTES} bytes. {_WANTED}")

    def check() -> None:
        collect()
        if time.monotonic() > deadline:
            raise ShardGymError(
                f"resources_command did not end within {seconds:g} s, half of join_timeout. "
                "Try it on this node, or raise join_timeout."
            )

    try:
        code = run(["bash", "-c", command], os.environ, stop, check, stdout=output)
        collect()
    finally:
        tree.kill_children()
        os.close(source)
        os.close(output)
    if stop.made:
        return {}
    if code:
        raise ShardGymError(
            f"resources_command exited with code {code}. Its stderr is earlier in this log. Try it on this node."
        )
    return _parse(printed.decode("utf-8-sig", "replace").strip())


def _parse(text: str) -> dict[str, int]:
    values: Any = None
    with contextlib.suppress(ValueError, RecursionError):
        values = json.loads(text or "{}")
    if not isinstance(values, dict):
        raise ShardGymError(f"resources_command printed {shown(text)}. {_WANTED}")
    problems: list[ConfigProblem] = []
    found = read_resources(Section(values, "", problems))
    if problems:
        faults = " ".join(f"{problem.path} {problem.message}".strip() for problem in problems)
        raise ShardGymError(f"resources_command printed what Ray cannot take: {faults}")
    return found
