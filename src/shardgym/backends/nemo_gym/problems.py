"""What is wrong with a resolved shard, of the things that Gym's own parse lets through."""

import platform
from collections import Counter
from collections.abc import Collection, Mapping
from importlib.metadata import version

from shardgym.backends.nemo_gym.door import KEY_PREFIX
from shardgym.backends.nemo_gym.inventory import MOST_CONFIG_BYTES, Inventory
from shardgym.config.fields import did_you_mean


def find_problems(
    shard: str, inventory: Inventory, ports: range, peer_entries: Mapping[str, Collection[str]]
) -> list[str]:
    """Each problem with its remedy. `peer_entries` has the entry names of the other shards."""
    problems = []
    servers = inventory.servers.values()
    if not servers:
        problems.append(f"Shard {shard!r} has no server to run. Check its config_paths.")
    for server, reference in inventory.dangling():
        text = (
            f"Dangling reference: {server.name}.{reference.field} needs {reference.type}/{reference.name!r}, "
            f"which shard {shard!r} does not have."
        )
        if owners := [repr(peer) for peer, names in peer_entries.items() if reference.name in names]:
            problems.append(
                f"{text} Shard {', '.join(owners)} has it, and references cannot cross shards. Put both in one "
                "shard, or give each shard a model server of its own and list it in allowed_duplicate_entries."
            )
        else:
            alike = [other.name for other in servers if other.type == reference.type]
            problems.append(
                f"{text}{did_you_mean(reference.name, alike)} No other shard has it either: add the file "
                "that defines it to config_paths, or correct the name."
            )
    problems += [
        f"{server.name}: there is no {server.type}/{server.implementation}/{server.entrypoint} in the working "
        "directory, under NEMO_GYM_EXTRA_ROOTS or in NeMo Gym. Correct the name, or add its root."
        for server in servers
        if server.folder is None
    ]
    pinned = Counter(port for port in (inventory.head_port, *(server.port for server in servers)) if port)
    for port in (port for port, count in pinned.items() if count > 1):
        users = ["head_server"] * (port == inventory.head_port) + [s.name for s in servers if s.port == port]
        problems.append(
            f"{' and '.join(users)} both set port {port}. Remove `port`, and a free one is chosen."
        )
    needed = len(inventory.launched) + 1 - pinned.total()
    if needed > sum(port not in pinned for port in ports):
        own = f"{ports.start}-{ports.stop - 1}"
        problems.append(
            f"Too few ports: shard {shard!r} needs {needed} for each replica, and a replica's slice ({own}) "
            f"has {len(ports)}. Widen port_range_low to port_range_high."
        )
    if mismatch := ray_mismatch(inventory, declared=True):
        problems.append(mismatch)
    if (size := inventory.config_bytes) > MOST_CONFIG_BYTES:
        problems.append(
            f"The config of shard {shard!r} is {size / 1024:.0f} KiB. Gym passes it in one environment "
            "variable, which is limited to 128 KiB. Split the shard, or move long texts into files."
        )
    return problems


def keyless_urls(inventory: Inventory) -> list[str]:
    """A sandbox that is refused may score 0 without a sign, and a URL that is written out gets no key from us."""
    remedy = "Put" if inventory.server_key else "Set server_key, and put"
    return [
        f"{url.setting} has a URL with no key. If that leads to {url.server}, callers on other hosts will be "
        f"refused. {remedy} {KEY_PREFIX}<server_key> after the port in that URL."
        for url in inventory.keyless
        if url.server in inventory.launched
    ]


def ray_mismatch(inventory: Inventory, *, declared: bool) -> str | None:
    """Ray refuses a process whose Python or Ray differs from its own.

    This is about the servers that say that they join Ray, or else about those that say nothing.
    """
    names = [name for name, server in inventory.launched.items() if server.ray_enabled is (declared or None)]
    if not names or inventory.versions == (ours := (platform.python_version(), version("ray"))):
        return None
    why = "joins Ray" if declared else "does not set ray_enabled = False, and so joins Ray"
    return (
        "{}: {}, which needs the cluster's Python {} and Ray {}. Its server_venv has Python {} and Ray {}. "
        "Run the job on those, or take the server out."
    ).format(", ".join(names), why, *ours, *inventory.versions)
