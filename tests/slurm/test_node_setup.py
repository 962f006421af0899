"""What a step settles before it starts anything: its GPUs' variable, and its node's custom resources."""

import json
import os
import subprocess
import sys
import uuid

import psutil
import pytest

from shardgym import ShardGymError
from shardgym.slurm.gpus import device_variable
from tests.support import ROOT

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
FROM_SLURM = dict.fromkeys((CUDA, ROCR, "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"), "4,5,6,7")


@pytest.mark.parametrize(
    ("drivers", "env", "share", "seen"),
    [
        (["dev/nvidiactl"], FROM_SLURM, range(4), {CUDA: "4,5,6,7"}),
        (["dev/nvidiactl", "dev/kfd"], FROM_SLURM, range(3, 4), {CUDA: "7"}),
        (["dev/kfd"], FROM_SLURM, range(2), {HIP: "4,5"}),
        (["dev/kfd"], {ROCR: "4,5", HIP: "0,1"}, range(2), {HIP: "4,5"}),
        (["dev/kfd"], {CUDA: "4,5"}, None, {HIP: "4,5"}),
        (["sys/module/xe"], FROM_SLURM, range(1), {"ZE_AFFINITY_MASK": "4"}),
        ([], {ROCR: "2"}, range(1), {HIP: "2"}),
        ([], {CUDA: "GPU-a1,MIG-b2"}, range(1, 2), {CUDA: "MIG-b2"}),
        ([], {}, range(2, 4), {CUDA: "2,3"}),
        (["dev/nvidiactl"], {}, range(4, 4), {CUDA: ""}),
        (["dev/nvidiactl"], {}, None, {}),
    ],
)
def test_a_step_sees_its_share_by_the_variable_of_its_nodes_vendor(tmp_path, drivers, env, share, seen):
    for driver in drivers:
        (tmp_path / driver).mkdir(parents=True)
    assert device_variable(env, share, tmp_path) == seen


def test_ray_takes_what_an_amd_node_is_left_with_and_not_what_slurm_sets(tmp_path, monkeypatch):
    from ray._private.accelerators import AMDGPUAcceleratorManager as Amd

    (tmp_path / "dev/kfd").mkdir(parents=True)
    monkeypatch.setattr(os, "environ", dict(FROM_SLURM))
    with pytest.raises(RuntimeError, match=ROCR):
        Amd.get_current_process_visible_accelerator_ids()
    monkeypatch.setattr(os, "environ", device_variable(FROM_SLURM, range(3), tmp_path))
    assert Amd.get_current_process_visible_accelerator_ids() == ["4", "5", "6"]


def test_too_few_gpus_are_an_error_and_not_a_smaller_share():
    with pytest.raises(ShardGymError, match=f"needs 4 GPUs of the node, and has {CUDA}=0,1"):
        device_variable({CUDA: "0,1"}, range(2, 4))


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("setsid sleep 999 & sleep 999", "did not end within 0.2 s, half of join_timeout"),
        ("echo no driver >&2; exit 9", "no driver\nshardgym on n7: resources_command exited with code 9"),
        ("setsid sleep 999 & echo rack_7", "printed the text 'rack_7'. It must print one JSON object"),
        ("yes", "printed over 32768 bytes"),
        (
            """echo '{"a": 0.5, "GPU": 8}'""",
            "a must be a whole number from 0 to 10^14, as Ray demands, not 0.5. GPU",
        ),
    ],
    ids=["hangs", "fails", "no JSON", "endless", "not for Ray"],
)
def test_a_bad_resources_command_is_named_and_reported_to_the_head_and_leaves_nothing(
    tmp_path, command, text
):
    (tmp_path / "run").mkdir()
    mark = uuid.uuid4().hex
    worker = [sys.executable, "-m", "shardgym.slurm.agent", "worker", f"--logs={tmp_path}", "--label=a=b"]
    worker += ["--ports=1200-2999", "--num-cpus=1", "--num-gpus=0", f"--resources-command={command}"]
    worker += [f"--join-timeout={0.4 if 'within' in text else 60}"]
    env = {**os.environ, "SLURMD_NODENAME": "n7", "MARK": mark}
    with subprocess.Popen(worker, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as agent:
        assert agent.wait(60) == 1
        marks = [(each.info["environ"] or {}).get("MARK") for each in psutil.process_iter(["environ"])]
        assert mark not in marks
        assert text in agent.stderr.read()
    assert (tmp_path / "run/n7.failed").exists()


@pytest.mark.parametrize(
    ("smi", "env", "resources"),
    [
        ("ClusterUUID : N/A", {}, {"topo_rank": 9}),
        (
            "  ClusterUUID   : 5f-01\n  ClusterUUID   : 5f-01",
            {"SLURM_TOPOLOGY_ADDR_PATTERN": "block.node", "SLURM_TOPOLOGY_ADDR": "b09.gpu-008"},
            {"nvlink_domain_5f-01": 1, "topo_rank": 9 * 10**10 + 9},
        ),
    ],
)
def test_the_nvlink_example_prints_what_nemo_rl_reads(tmp_path, smi, env, resources):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURMD_NODENAME": "gpu-008", **env}
    printed = subprocess.check_output(["bash", ROOT / "examples/slurm/nvlink_domain.sh"], env=env, timeout=60)
    assert json.loads(printed) == resources
