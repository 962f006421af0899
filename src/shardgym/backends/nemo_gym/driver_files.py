"""What a shard takes from the driver's disk, for a node that does not see it.

Gym looks in the working directory before its own folder. On such a node it would miss the user's files, or
without a sign take a built-in one of the same name. So config files travel, and a server's code is compared.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from shardgym.backends.nemo_gym.inventory import Server
from shardgym.config.plan import ShardSpec

_SERVER_TYPES = ("resources_servers", "responses_api_agents", "responses_api_models", "environment_servers")


@dataclass(frozen=True)
class DriverFiles:
    #: For each entry of `config_paths`, nested ones too: the driver's path and what it holds.
    configs: dict[str, tuple[str, bytes]] = field(default_factory=dict, repr=False)
    #: For each server's `type/implementation`: the driver's folder, and a digest of each Python file in it.
    servers: dict[str, tuple[str, dict[str, bytes]]] = field(default_factory=dict, repr=False)

    def unseen_configs(self) -> dict[str, bytes]:
        return {entry: text for entry, (path, text) in self.configs.items() if not os.path.isfile(path)}

    def problems(self, servers: Iterable[Server]) -> list[str]:
        """One for each server that this node would run from other code than the driver has for it."""
        found = []
        for server in servers:
            folder, digests = self.servers.get(f"{server.type}/{server.implementation}", ("", {}))
            if not digests or os.path.isfile(os.path.join(folder, server.entrypoint)):
                continue
            here = _digests(Path(server.folder)) if server.folder else {}
            # A wheel may lack some files of a checkout, so only those that both have count.
            changed = [name for name in here if digests.get(name, here[name]) != here[name]]
            if changed or not here:
                differs = f", and {server.folder}/{min(changed)} differs" if changed else ""
                found.append(
                    f"{server.name}: the driver has its code in {folder}, which this node does not see{differs}. "
                    "Put that folder where every node sees it, or ship it as the job's runtime_env working_dir."
                )
        return found


def read_driver_files(shard: ShardSpec) -> DriverFiles:
    """Those under `NEMO_GYM_EXTRA_ROOTS` or the working directory, and configs with an absolute path."""
    extra = filter(None, os.environ.get("NEMO_GYM_EXTRA_ROOTS", "").split(os.pathsep))
    roots = [Path(root).absolute() for root in (*extra, ".")]
    files = DriverFiles()
    entries = list(shard.config_paths)
    for entry in entries:
        path = next((root / entry for root in roots if os.path.isfile(root / entry)), None)
        # Gym reports a file that cannot be read or parsed.
        with contextlib.suppress(OSError, yaml.YAMLError, AttributeError, TypeError):
            if path and entry not in files.configs:
                files.configs[entry] = str(path), (text := path.read_bytes())
                if b"config_paths" in text:
                    entries += map(str, yaml.safe_load(text).get("config_paths") or ())
    for root in reversed(roots):
        for folder in (folder for kind in _SERVER_TYPES for folder in root.glob(f"{kind}/*/")):
            if digests := _digests(folder):
                files.servers[str(folder.relative_to(root))] = str(folder), digests
    return files


def _digests(folder: Path) -> dict[str, bytes]:
    digests = {}
    for script in folder.glob("*.py"):
        with contextlib.suppress(OSError):
            digests[script.name] = hashlib.sha256(script.read_bytes()).digest()
    return digests
