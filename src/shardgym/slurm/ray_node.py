"""The agent's handle on the Ray node that it runs: its ports, its temp folder and its processes."""

import contextlib
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardgym.cluster.embedded.node_defaults import job_node_defaults
from shardgym.errors import ShardGymError
from shardgym.process.child import module_command, spawn
from shardgym.slurm.network import LOOPBACK, claim_ray_ports
from shardgym.slurm.temp_folders import make_temp_folder

_OWN_PORTS = (
    "gcs_server_port",
    "node_manager_port",
    "object_manager_port",
    "runtime_env_agent_port",
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
)
_FEWEST_PORTS = 20
# Ray's own default.
_OBJECT_STORE_SHARE = 0.3
_KEPT_LOGS = ("gcs_server.*", "raylet.*", "*agent*.log")
_KEPT_BYTES = 2**20
# By this, Open MPI would take each of Ray's workers for the task of this step. Its mpirun needs some of the others.
_STEP_VARIABLE = "SLURM_STEP_ID"


@dataclass(frozen=True)
class NodeSettings:
    name: str
    labels: dict[str, str]
    cpus: int
    gpus: int
    memory_mib: int | None
    ports: range
    shared_host: bool
    resources: dict[str, int]


class RayNode:
    """Starts a head if `head_address` is None. All of it is gone once `until` has closed."""

    def __init__(
        self,
        settings: NodeSettings,
        ip: str,
        head_address: str | None,
        expected: int,
        until: contextlib.ExitStack,
    ) -> None:
        self._folder = make_temp_folder(until)
        options: dict[str, Any] = {
            "node_ip_address": ip,
            "node_name": settings.name,
            "gcs_address": head_address,
            "labels": settings.labels,
            "num_cpus": settings.cpus,
            "num_gpus": settings.gpus,
            "resources": settings.resources,
            "temp_dir": str(self._folder),
            **_ports(settings, ip, until),
        }
        if settings.memory_mib:
            store = int(settings.memory_mib * 2**20 * _OBJECT_STORE_SHARE)
            store = min(store, int(shutil.disk_usage("/dev/shm").free * 0.95))
            options.update(object_store_memory=store, memory=settings.memory_mib * 2**20 - store)
        (self._folder / "options.json").write_text(json.dumps(options))
        defaults = job_node_defaults(settings.cpus, head=head_address is None)
        self.env = {**defaults, **os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
        if ip == LOOPBACK:
            # Otherwise Ray swaps a loopback address for the machine's own.
            self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        self._child = spawn(
            module_command(sys.executable, "shardgym.cluster.embedded.slurm_node", self._folder, expected),
            env={name: value for name, value in self.env.items() if name != _STEP_VARIABLE},
            log=self._folder / "node.log",
        )
        until.callback(self._child.wait, 10)
        until.callback(self._child.stop)

    def check(self) -> None:
        """Raises `ShardGymError` if the node has died."""
        if self._child.poll() is not None:
            raise ShardGymError(self._child.obituary("Ray"))

    def status(self) -> tuple[str | None, set[tuple[str, str]]]:
        """The cluster's address once this node is up, and the group and name of each node that has joined."""
        try:
            status = json.loads((self._folder / "status.json").read_text())
        except FileNotFoundError:
            return None, set()
        return status["address"], {(group, name) for group, name in status["joined"]}

    def save_logs(self, folder: Path) -> None:
        """Copy the end of Ray's own logs, which would go with the temp folder."""
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
            logs = [log for name in _KEPT_LOGS for log in self._folder.glob(f"session_latest/logs/{name}")]
            for log in (self._folder / "node.log", *logs):
                with log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - _KEPT_BYTES))
                    (folder / log.name).touch(0o600)
                    (folder / log.name).write_bytes(file.read(_KEPT_BYTES))


def _ports(settings: NodeSettings, ip: str, until: contextlib.ExitStack) -> dict[str, Any]:
    shared = settings.shared_host or ip == LOOPBACK
    wanted = max(400, 8 * settings.cpus) if shared else len(settings.ports)
    ports = claim_ray_ports(settings.ports, wanted, until)
    if len(ports) < _FEWEST_PORTS:
        raise ShardGymError(
            f"Only {len(ports)} of Ray's ports {settings.ports[0]}-{settings.ports[-1]} are free here. "
            "Widen ray_port_range_low and ray_port_range_high in the job file."
        )
    return {**dict(zip(_OWN_PORTS, ports, strict=False)), "worker_port_list": ports[len(_OWN_PORTS) :]}
