"""A job's command: writes what it sees to report.json, and exits with code 7."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

DEVICES = "^(CUDA|ROCR|HIP)_VISIBLE|^GPU_DEVICE|^ZE_AFFINITY"


def variables(pattern):
    return {name: value for name, value in os.environ.items() if re.search(pattern, name)}


@ray.remote(num_cpus=0, num_gpus=1)
def gpu_worker():
    return {"node": os.environ["SLURMD_NODENAME"], **variables(DEVICES)}


@ray.remote(num_cpus=0)
def surroundings():
    return {
        "devices": variables(DEVICES),
        "hosts": variables("^SHARDGYM_SERVICE_"),
        "slurm": variables("^SLURM_"),
        "node": os.environ["SLURMD_NODENAME"],
        "pwd": os.environ["PWD"],
        "cwd": os.getcwd(),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "mpi": variables("^(PMI|O?MPI)"),
        "settings": {
            name: value
            for name, value in os.environ.items()
            if name.startswith("RAY_") and not name.isupper()
        },
        "timeline": ray._config.enable_timeline(),
    }


def listening_sockets():
    return [entry for entry in psutil.net_connections("tcp") if entry.status == psutil.CONN_LISTEN]


def listeners():
    """The sockets of this network namespace, but for Slurm's own."""
    found = []
    for entry in listening_sockets():
        if not psutil.Process(entry.pid).name().startswith(("slurm", "srun")):
            found.append([entry.laddr.ip.removeprefix("::ffff:"), entry.laddr.port])
    return found


def head_threads():
    """The names of the threads of this job's `gcs_server`."""
    port = int(os.environ["RAY_ADDRESS"].rpartition(":")[2])
    [pid] = {entry.pid for entry in listening_sockets() if entry.laddr.port == port}
    return [name.read_text().strip() for name in Path(f"/proc/{pid}/task").glob("*/comm")]


def admits(token):
    code = "import os,ray;ray._raylet.GcsClient(os.environ['RAY_ADDRESS']).get_all_node_info(timeout=5)"
    env = {**os.environ, "RAY_AUTH_TOKEN": token, "RAY_py_gcs_connect_timeout_s": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=60)
    return done.returncode == 0 or done.stderr


ray.init()
places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
token = os.environ["RAY_AUTH_TOKEN"]
report = {
    "arguments": sys.argv[1:],
    "pwd": os.environ["PWD"],
    "node": os.environ["SLURMD_NODENAME"],
    "nodes": {node["NodeName"]: node for node in ray.nodes()},
    "workers": ray.get(
        [surroundings.options(scheduling_strategy=place).remote() for place in places], timeout=90
    ),
    "gpu_worker": ray.get(gpu_worker.options(resources={"nvlink_domain_5f-n2": 0.1}).remote(), timeout=90),
    "hosts": variables("^SHARDGYM_SERVICE_"),
    "slurm_step": os.environ["SLURM_STEP_ID"],
    "listeners": listeners(),
    "head_threads": head_threads(),
    "token": token,
    "command_lines": [
        " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])
    ],
    "stranger": admits("0" * 64),
    "steps": subprocess.check_output(["scontrol", "--oneliner", "show", "step"], text=True),
    "jobs": subprocess.check_output(["scontrol", "--oneliner", "show", "job"], text=True),
}
with open("report.json", "w") as file:
    json.dump(report, file)
print("the probe has reported")
sys.exit(7)
