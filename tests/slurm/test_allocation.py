"""One job on the real scheduler, under hostile conditions, and all that its command could see."""

import json
import re
import resource
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import ROOT, eventually

pytestmark = pytest.mark.slurm

SHOW = "env | grep -E '_VISIBLE_DEV|^GPU_DEV|^ZE_AFF|SERVICE_HOST=' | sort"
JOB = {
    "job_name": "probe",
    "time": "00:10:00",
    "groups": [
        {
            "name": "train",
            "nodes": 2,
            "gpus_per_node": 2,
            "resources": {"worker_units": 2, "topo_rank": 99},
            "resources_command": 'PATH="$PWD:$PATH" bash nvlink_domain.sh',
        },
        {"name": "gym", "nodes": 1, "cpus_per_node": 4, "memory": "9G", "resources": {"sandbox": 40}},
    ],
    "services": [
        {
            "name": "balancer",
            "command": 'echo "gpus=${CUDA_VISIBLE_DEVICES:-} in $PWD"; setsid sleep 999 & wait',
            "memory": "1G",
        },
        {"name": "cache", "command": "trap 'echo stopped cleanly; exit' TERM; sleep 999 & wait"},
        {"name": "once", "command": "true", "memory": "64M"},
        {"name": "embedder", "gpus": 1, "command": SHOW},
        {
            "name": "gen-rm",
            "group": "train",
            "gpus": 1,
            "command": f"{SHOW}; [ $SLURMD_NODENAME = n1 ] || sleep 999",
        },
        {"name": "sandbox", "group": "gym", "memory": "1G", "command": f"{SHOW}; sleep 999"},
    ],
    "required_env": ["JUDGE_API_KEY"],
}
ARGUMENTS = [
    "two words",
    "it's",
    '"quoted"',
    "$HOME",
    "$(id) `id`",
    "",
    ":",
    "--",
    "--wait",
    "+x",
    "a\nb",
    "*",
    "é\\",
]
MPI_SETTINGS = {
    "MPI_HOME": "/opt/mpi",
    "OMPI_MCA_pml": "ucx",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_CC": "gcc",
    "MPICH_GPU_SUPPORT_ENABLED": "1",
}
KEY = "nvapi-0123456789abcdef"


@pytest.fixture(scope="module")
def run(private_slurm, request):
    slurm = private_slurm
    request.addfinalizer(slurm.clear)
    project = Path(tempfile.mkdtemp(prefix='100%j of $it\'s "odd" #', dir=slurm.shared))
    shutil.copy(Path(__file__).with_name("probe.py"), project)
    shutil.copy(ROOT / "examples/slurm/nvlink_domain.sh", project)
    (project / "nvidia-smi").write_text('#!/bin/sh\necho "   ClusterUUID   : 5f-$SLURMD_NODENAME"')
    (project / "nvidia-smi").chmod(0o755)
    long_tmp = slurm.root / "t".ljust(79 - len(str(slurm.root)), "t")
    long_tmp.mkdir()
    env = {
        "JUDGE_API_KEY": KEY,
        "TMPDIR": str(long_tmp),
        "RAY_ADDRESS": "127.0.0.1:9",
        **dict.fromkeys(("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"), "3"),
        **MPI_SETTINGS,
        "RAY_worker_register_timeout_seconds": "77",
        "SBATCH_JOB_NAME": "from-the-profile",
        "SBATCH_EXPORT": "NONE",
    }
    command = slurm.launcher(JOB, "--wait", "--", "python", "probe.py", *ARGUMENTS, cwd=project)
    done = slurm.run("prlimit", "--nofile=1024:", *command, cwd=project, env=env)
    assert (project / "report.json").exists(), done.stdout + done.stderr
    [logs] = (project / "logs").glob("probe-*/")
    report = json.loads((project / "report.json").read_text())
    return SimpleNamespace(slurm=slurm, project=project, done=done, logs=logs, long_tmp=long_tmp, **report)


def step(run, name):
    [line] = [line for line in run.steps.splitlines() if f" Name={name} " in line]
    return dict(re.findall(r"(\w+)=(\S+)", line))


def test_wait_shows_the_output_and_returns_the_exit_code(run):
    assert run.done.returncode == 7
    assert "the probe has reported" in run.done.stdout
    assert (run.logs / "ray-n1/raylet.out").stat().st_size


def test_the_command_runs_on_the_head_once_every_node_has_joined_with_its_label(run):
    groups = {name: node["Labels"]["shardgym/group"] for name, node in run.nodes.items()}
    assert groups == {"n1": "train", "n2": "train", "n3": "gym"}
    assert "node:__internal_head__" in run.nodes[run.node]["Resources"]
    assert sorted(worker["node"] for worker in run.workers) == ["n1", "n2", "n3"]


def test_arguments_arrive_as_typed(run):
    assert run.arguments == ARGUMENTS


def test_everything_runs_in_the_logical_folder_although_the_physical_one_is_missing_there(run):
    assert run.project.resolve() != run.project
    assert {run.pwd, *(worker[key] for worker in run.workers for key in ("pwd", "cwd"))} == {str(run.project)}
    ours = [line for line in run.jobs.splitlines() if "JobName=probe " in line]
    assert [f"WorkDir={run.project} " in line for line in ours] == [True, True]


def test_a_service_has_no_gpu_and_its_stated_memory(run):
    assert "mem=1G" in step(run, "service-balancer")["TRES"]
    assert "mem=16G" in step(run, "service-cache")["TRES"]
    assert (run.logs / "service-balancer.log").read_text() == f"gpus= in {run.project}\n"


def test_each_gpu_goes_to_one_service_or_to_ray_and_by_one_vendors_variable(run):
    logs = ["service-embedder", "service-gen-rm/n1", "service-gen-rm/n2", "service-sandbox/n3"]
    assert [(run.logs / f"{name}.log").read_text().split() for name in logs] == [
        ["CUDA_VISIBLE_DEVICES=0", "SHARDGYM_SERVICE_HOST=127.0.0.1"],
        ["CUDA_VISIBLE_DEVICES=1", "SHARDGYM_SERVICE_HOST=127.0.0.1"],
        ["CUDA_VISIBLE_DEVICES=1", "SHARDGYM_SERVICE_HOST=127.0.0.2"],
        ["SHARDGYM_SERVICE_HOST=127.0.0.3"],
    ]
    assert [run.nodes[name]["Resources"].get("GPU") for name in ("n1", "n2", "n3")] == [None, 1, None]
    assert run.gpu_worker == {"node": "n2", "CUDA_VISIBLE_DEVICES": "0"}
    assert {worker["node"]: worker["devices"] for worker in run.workers} == {
        "n1": {"CUDA_VISIBLE_DEVICES": ""},
        "n2": {"CUDA_VISIBLE_DEVICES": "0"},
        "n3": {},
    }


def test_the_command_and_rays_workers_know_each_services_hosts(run):
    assert run.hosts["SHARDGYM_SERVICE_GEN_RM_HOSTS"] == "127.0.0.1,127.0.0.2"
    assert run.hosts["SHARDGYM_SERVICE_SANDBOX_HOSTS"] == "127.0.0.3"
    assert run.hosts["SHARDGYM_SERVICE_BALANCER_HOSTS"] == "127.0.0.1"
    assert [worker["hosts"] for worker in run.workers] == [run.hosts] * 3


def test_each_node_has_its_groups_resources_and_over_them_those_of_the_command(run):
    custom = {
        name: {key: amount for key, amount in node["Resources"].items() if not re.search("PU|memory|:", key)}
        for name, node in run.nodes.items()
    }
    assert custom == {
        "n1": {"worker_units": 2, "nvlink_domain_5f-n1": 1, "topo_rank": 2},
        "n2": {"worker_units": 2, "nvlink_domain_5f-n2": 1, "topo_rank": 3},
        "n3": {"sandbox": 40},
    }


def test_steps_and_ray_are_sized_from_the_allocation_of_each_group(run):
    assert run.slurm.run("scontrol", "show", "nodes").stdout.count("CPUTot=8") == 3
    assert {name: node["Resources"]["CPU"] for name, node in run.nodes.items()} == {"n1": 6, "n2": 6, "n3": 4}
    assert [step(run, name)["CPUs"] for name in ("head", "group-train", "group-gym")] == ["6", "6", "4"]
    gym = run.nodes["n3"]["Resources"]
    assert "GPU" not in gym
    assert gym["memory"] + gym["object_store_memory"] == pytest.approx(8 * 2**30, rel=0.001)


def test_a_long_tmpdir_gives_way_to_a_short_folder_for_each_node(run):
    assert len(str(run.long_tmp)) == 80
    sockets = [Path(node["ObjectStoreSocketName"]) for node in run.nodes.values()]
    assert all(len(str(socket)) <= 107 for socket in sockets)
    folders = {socket.parents[2] for socket in sockets}
    assert len(folders) == 3
    assert not any(folder.exists() for folder in folders)


def test_ray_stays_on_loopback_and_inside_its_port_range(run):
    assert len(run.listeners) > 20
    assert [(ip, port) for ip, port in run.listeners if ip != "127.0.0.1" or not 1200 <= port <= 2999] == []
    assert run.slurm.outside_attempts() == 0


def test_workers_get_a_raised_file_limit_and_no_mpi_variables(run):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert all(worker["open_files"] >= min(hard, 65535) > 1024 for worker in run.workers)
    for worker in run.workers:
        assert MPI_SETTINGS.items() <= worker["mpi"].items()
        assert not [name for name in worker["mpi"] if "RANK" in name]
        # Open MPI's MPI_Init aborts with the first, and its mpirun without SLURM_TASKS_PER_NODE.
        assert "SLURM_STEP_ID" not in worker["slurm"]
        assert worker["slurm"].keys() >= {"SLURM_JOB_ID", "SLURM_NODEID", "SLURM_TASKS_PER_NODE"}
    assert run.slurm_step.isdecimal()


def test_ray_has_our_settings_for_large_clusters_unless_the_user_exported_one(run):
    for worker in run.workers:
        assert worker["timeline"] is False
        assert worker["settings"]["RAY_gcs_server_request_timeout_seconds"] == "120"
        assert worker["settings"]["RAY_worker_register_timeout_seconds"] == "77"
        assert ("RAY_grpc_keepalive_time_ms" in worker["settings"]) == (worker["node"] == "n1")
    assert sum(name.startswith("server.poll") for name in run.head_threads) == 6, run.head_threads


def test_ray_refuses_a_wrong_token(run):
    assert "Authentication" in run.stranger


def test_no_secret_is_on_a_command_line_or_in_a_log(run):
    assert any("raylet" in line for line in run.command_lines)
    logs = [log.read_text() for log in (run.project / "logs").rglob("*") if log.is_file()]
    everything = "\n".join([*run.command_lines, *logs, run.jobs, run.steps, run.done.stdout, run.done.stderr])
    assert len(run.token) == 64
    assert run.token not in everything
    assert KEY not in everything


def test_the_logs_are_private(run):
    for path in (
        run.logs,
        Path(f"{run.logs}.log"),
        *run.logs.glob("service-*"),
        *run.logs.glob("service-*/*"),
    ):
        assert path.stat().st_mode & 0o077 == 0, path


def test_services_are_asked_to_stop_and_nothing_is_left(run):
    assert "stopped cleanly" in (run.logs / "service-cache.log").read_text()
    eventually(lambda: not run.slurm.job_processes())
    assert run.slurm.job_ids("pending,running") == []
