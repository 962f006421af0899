"""What each step of the batch script runs: a service, a Ray worker, or Ray's head and then the command.

It uses argparse and imports no Ray, so that it handles signals from its first moments.
"""

import argparse
import contextlib
import json
import logging
import os
import re
import resource
import socket
import sys
import time
from pathlib import Path

from shardgym.disks import full_disk_hint
from shardgym.errors import ShardGymError
from shardgym.process import tree
from shardgym.process.scribe import Scribe
from shardgym.process.spool import open_output
from shardgym.slurm.gpus import DEVICE_VARIABLES, device_variable
from shardgym.slurm.job import OPEN_FILES
from shardgym.slurm.meeting import MeetingPlace, by_group
from shardgym.slurm.network import own_address
from shardgym.slurm.ray_node import NodeSettings, RayNode
from shardgym.slurm.resources import ask_resources
from shardgym.slurm.supervising import StopRequest, run

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 10.0
# An MPI library would take itself for a rank of whatever set these. Paths are the user's.
_MPI_VARIABLE = re.compile(r"(?!.*(HOME|ROOT|DIR)$)(PMI|PMIX|MPI|OMPI_COMM_WORLD)_")


class Agent:
    def __init__(self, options: argparse.Namespace) -> None:
        self.name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self._stop = StopRequest()
        self._options = options
        self._started = time.monotonic()

    def service(self, until: contextlib.ExitStack) -> int:
        options, output = self._options, None
        log = options.log_folder / f"{self.name}.log" if options.log_folder else options.log
        if options.hosts:
            hosts = dict(zip(options.node_names.split(","), options.hosts.split(","), strict=True))
            os.environ["SHARDGYM_SERVICE_HOST"] = hosts[self.name]
        with contextlib.ExitStack() as logging_until:
            if log:  # Older scripts have srun write the log.
                source, output = open_output()
                logging_until.callback(Scribe(source, os.path.abspath(log), logger.warning).close)
            code = run(["bash", "-c", options.shell], os.environ, self._stop, stdout=output, stderr=output)
            tree.kill_children()
        if code and options.log_folder and not self._stop.made:
            self._report_failure(log, code)
            return code
        return 0 if self._stop.made else code

    def _report_failure(self, log: Path, code: int) -> None:
        """Gives the script time to show this log, and to stop all steps in order, before Slurm ends this one."""
        logger.error("%s ended with exit code %d.", log.parent.name, code)
        MeetingPlace(log.parents[1]).report_failed_service(str(log))
        deadline = time.monotonic() + _REPORT_SECONDS
        while not self._stop.made and time.monotonic() < deadline:
            self._stop.sleep(_POLL_SECONDS)

    def worker(self, until: contextlib.ExitStack) -> int:
        place = MeetingPlace(self._options.logs)
        resources = self._resources()
        while (address := place.address()) is None:
            if self._stop.made:
                return 0
            if self._late():
                raise ShardGymError(f"Ray's head did not start within {self._limit}.")
            self._stop.sleep(5 * _POLL_SECONDS)
        node = self._start_ray(address.rpartition(":")[0], address, 0, resources, until)
        while not self._stop.made:
            self._check(node)
            self._stop.sleep(_POLL_SECONDS)
        return 0

    def head(self, until: contextlib.ExitStack) -> int:
        place = MeetingPlace(self._options.logs)
        expected = place.expected()
        node = self._start_ray(self._options.peer, None, len(expected), self._resources(), until)
        code = 1
        try:
            address = self._gather(node, place, expected)
            logger.info(
                "Ray is up at %s, on %d of %d nodes after %.0f s. Starting the command.",
                *(address, len(expected), len(expected), time.monotonic() - self._started),
            )
            command = [word.removeprefix("+") for word in self._options.command]
            # Under `uv run`, Ray would upload the working directory, which every node already sees.
            defaults = {"PYTHONUNBUFFERED": "1", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
            env = {**defaults, **node.env, "RAY_ADDRESS": address}
            code = run(command, env, self._stop, lambda: self._check(node))
            return code
        finally:
            if code:
                node.save_logs(self._options.logs / f"ray-{self.name}")

    def _resources(self) -> dict[str, int]:
        command, seconds = self._options.resources_command, self._options.join_timeout / 2
        return {**self._options.resources, **(ask_resources(command, seconds, self._stop) if command else {})}

    def _start_ray(
        self,
        peer: str,
        head: str | None,
        expected: int,
        resources: dict[str, int],
        until: contextlib.ExitStack,
    ) -> RayNode:
        options = self._options
        low, high = map(int, options.ports.split("-"))
        settings = NodeSettings(
            name=self.name,
            labels=dict([options.label.split("=")]),
            cpus=options.num_cpus,
            gpus=options.num_gpus,
            memory_mib=options.memory_mib,
            ports=range(low, high + 1),
            shared_host=options.shared_host,
            resources=resources,
        )
        return RayNode(settings, own_address(peer, options.interface), head, expected, until)

    def _check(self, node: RayNode) -> None:
        try:
            node.check()
        except ShardGymError:
            # Slurm signals all processes of a step, and Ray may get it a moment before we do.
            time.sleep(2 * _POLL_SECONDS)
            if not self._stop.made:
                node.save_logs(self._options.logs / f"ray-{self.name}")
                raise

    def _gather(self, node: RayNode, place: MeetingPlace, expected: list[tuple[str, str]]) -> str:
        """The cluster's address, once every node has joined."""
        announced = False
        while True:
            self._check(node)
            address, joined = node.status()
            if address and not announced:
                place.announce(address)
                announced = True
            missing = [entry for entry in expected if entry not in joined]
            if failed := place.failed():
                culprits = by_group(entry for entry in expected if entry[1] in failed)
                raise ShardGymError(f"Ray could not start on {culprits}. The cause is earlier in this log.")
            share = f"{len(missing)} of {len(expected)} nodes"
            if self._stop.made:
                raise ShardGymError(f"Stopped while waiting for {share}: {by_group(missing)}.")
            if address and not missing:
                return address
            if self._late():
                raise ShardGymError(
                    f"{share} did not join Ray within {self._limit}: {by_group(missing)}. "
                    "Check those nodes, or raise join_timeout in the job file."
                )
            self._stop.sleep(_POLL_SECONDS)

    def _late(self) -> bool:
        return bool(time.monotonic() - self._started > self._options.join_timeout)

    @property
    def _limit(self) -> str:
        return f"join_timeout ({self._options.join_timeout:g} s)"


def _prepare_process(gpus: range | None) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    devices = device_variable(os.environ, gpus)
    # The script has unset RAY_ADDRESS, but a container's image may have its own.
    for name in [*filter(_MPI_VARIABLE.match, os.environ), *DEVICE_VARIABLES, "RAY_ADDRESS"]:
        os.environ.pop(name, None)
    os.environ.update(devices)
    # A driver must run the very Python and Ray that the nodes run.
    programs = os.path.dirname(sys.executable)
    if sys.prefix != sys.base_prefix or programs not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])
    tree.adopt_orphans()


def _share(text: str) -> range:
    return range(*map(int, text.split(":")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs in the steps of a script from `shardgym slurm`.")
    roles = parser.add_subparsers(dest="role", required=True)
    service = roles.add_parser("service")
    service.add_argument("--shell", required=True)
    service.add_argument("--log")
    service.add_argument("--log-folder", type=Path, help="in the job's folder, for a log from each node")
    service.add_argument("--node-names")
    service.add_argument("--hosts", help="the address of each of those nodes")
    head, worker = roles.add_parser("head"), roles.add_parser("worker")
    for role in (service, head, worker):
        role.add_argument("--gpu-share", type=_share, help="START:STOP among the step's GPUs")
    for role in (head, worker):
        role.add_argument("--logs", type=Path, required=True)
        role.add_argument("--join-timeout", type=float, required=True)
        role.add_argument("--ports", required=True)
        role.add_argument("--label", required=True)
        role.add_argument("--num-cpus", type=int, required=True)
        role.add_argument("--num-gpus", type=int, required=True)
        role.add_argument("--memory-mib", type=int)
        role.add_argument("--interface")
        role.add_argument("--shared-host", action="store_true")
        role.add_argument("--resources", type=json.loads, default={})
        role.add_argument("--resources-command")
    head.add_argument("--peer", required=True)
    head.add_argument("command", nargs="+")
    return parser


def main() -> int:
    options = _parser().parse_args()
    agent = Agent(options)
    logging.basicConfig(level=logging.INFO, format=f"shardgym on {agent.name}: %(message)s")
    with contextlib.ExitStack() as until:
        until.callback(tree.kill_children)
        try:
            _prepare_process(options.gpu_share)
            return int(getattr(agent, options.role)(until))
        except (ShardGymError, OSError) as error:
            hint = full_disk_hint(str(error)) if isinstance(error, OSError) else ""
            logger.error("%s%s", error, hint and f".{hint}")
            if options.role == "worker":
                MeetingPlace(options.logs).report_failure(agent.name)
            return 1


if __name__ == "__main__":
    sys.exit(main())
