import contextlib
import os
import re
import socket
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardgym import ShardGymError
from shardgym.slurm import network
from shardgym.slurm.job_file import DEFAULT_RAY_PORTS, parse_job
from shardgym.slurm.network import claim_ports, claim_ray_ports, own_address
from shardgym.slurm.quoting import quote
from shardgym.slurm.script import render
from shardgym.slurm.submitting import exit_code

SMALL = {
    "job_name": "demo",
    "time": "10",
    "workdir": "/shared/project",
    "groups": [{"name": "solo", "nodes": 1}],
}
LARGE = {
    **SMALL,
    "account": "research",
    "partition": "gpu",
    "groups": [
        {"name": "train", "nodes": 256, "gpus_per_node": 4},
        {"name": "gym", "nodes": 8, "partition": "cpu"},
        {"name": "rollout", "nodes": 488, "gpus_per_node": 4},
    ],
    "services": [{"name": "balancer", "command": "python lb.py --host $SHARDGYM_HEAD_HOST"}],
}
EVERYTHING = {
    **LARGE,
    "workdir": "/it's a $path",
    "groups": [
        {
            "name": "done",
            "nodes": 2,
            "gpus_per_node": 1,
            "gpu_type": "h100",
            "cpus_per_node": 4,
            "memory": "99G",
            "resources": {"rack": 1},
            "resources_command": 'echo "{\\"$(hostname)\\": 1}" # it\'s',
        },
        {"name": "judges", "nodes": 2, "gpus_per_node": 8, "ray": False},
    ],
    "services": [*LARGE["services"], {"name": "gen.rm", "group": "judges", "gpus": 8, "command": "x $Y"}],
    "sbatch_options": ["--comment=two words", "--requeue"],
    "container": {"image": "nvcr.io#nvidia/nemo-rl:v1", "options": ["--container-writable"]},
    "required_env": ["JUDGE_API_KEY"],
    "network_interface": "ib0",
}
ODD_WORDS = [
    "",
    "a b",
    "$x",
    "`x`",
    "it's",
    "~/x",
    "a,b",
    "done",
    "x\\",
    "\u201cx\u201d",
    "\u2013x",
    "a\r\n#SBATCH",
    "=",
    "[1]=x",
    "\udcff",
]


@pytest.mark.parametrize("job", [SMALL, LARGE, EVERYTHING], ids=["small", "large", "everything"])
def test_the_script_passes_shellcheck(shellcheck, job):
    script = render(parse_job(job), ["python", *ODD_WORDS])
    done = subprocess.run(["shellcheck", "-"], input=script.encode(), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout.decode()
    assert "shellcheck disable" not in script


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
@example(ODD_WORDS)
def test_bash_reads_a_quoted_word_back(words):
    script = f"words=({' '.join(map(quote, words))}); printf '%s\\0' \"${{words[@]}}\""
    printed = subprocess.run(["bash"], input=script.encode(), capture_output=True, timeout=60).stdout
    assert printed.split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_752_nodes_are_one_step_a_group_and_two_components():
    script = render(parse_job(LARGE), ["true"])
    steps = re.findall(r"^step (\S+) --het-group=(\d) --nodes=(\d+)", script, re.MULTILINE)
    assert steps == [
        ("service-balancer", "0", "1"),
        ("head", "0", "1"),
        ("group-train", "0", "255"),
        ("group-gym", "1", "8"),
        ("group-rollout", "0", "488"),
    ]
    assert re.findall(r"commas \"\$\{(.*?)\}", script) == [
        "nodes0[@]:1:255",
        "nodes1[@]:0:8",
        "nodes0[@]:256:488",
    ]
    gpu, cpu = (set(re.findall("#SBATCH (.*)", part)) for part in script.split("#SBATCH hetjob"))
    shared = {"--chdir=/shared/project", "--account=research", "--time=10", "--exclusive", "--mem=0"}
    assert gpu >= shared | {"--nodes=744", "--gres=gpu:4", "--partition=gpu"}
    assert cpu >= shared | {"--nodes=8", "--partition=cpu"}
    assert not any("gres" in option for option in cpu)
    assert len(script.splitlines()) < 190


def test_running_the_752_node_script_gives_each_node_to_exactly_one_step(tmp_path):
    """With stand-ins for srun and scontrol. The head's step waits until the others have been seen."""
    programs = {
        "scontrol": 'if [ "$2" = node ]; then echo "NodeAddr=$3 x"; else seq -f "${3%:*}%g" "${3#*:}"; fi',
        "srun": 'echo "$*" >"${1#*=}.step"; [ "$1" = --job-name=head ] || exec cat\n'
        "until [ $(ls *.step | wc -l) = 5 ]; do sleep 0.05; done",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "9"}
    for position, (nodes, cpus) in enumerate([("gpu:744", "140(x744)"), ("cpu:8", "96(x7),94")]):
        env[f"SLURM_JOB_NODELIST_HET_GROUP_{position}"] = nodes
        env[f"SLURM_JOB_CPUS_PER_NODE_HET_GROUP_{position}"] = cpus
    script = render(parse_job({**LARGE, "workdir": str(tmp_path)}), ["true"])
    subprocess.run(["bash", "-c", script], env=env, check=True, timeout=60)

    started = []
    for step in ("head", "group-train", "group-rollout", "group-gym"):
        options = dict(re.findall(r"--([\w-]+)=(\S+)", (tmp_path / f"{step}.step").read_text()))
        assert options["cpus-per-task"] == options["num-cpus"] == ("94" if step == "group-gym" else "140")
        started += [f"{options['label'].partition('=')[2]} {node}" for node in options["nodelist"].split(",")]
    assert len({entry.split()[1] for entry in started}) == len(started) == 752
    assert sorted(started) == sorted((tmp_path / "logs/demo-9/run/nodes").read_text().splitlines())


@pytest.mark.parametrize("listed", ["--container-entrypoint", "--container-env=NAME[,NAME...]"])
def test_a_pyxis_without_container_env_gets_a_warning_and_not_the_option(tmp_path, listed):
    """srun's help lists the options of its plugins, and it refuses any other."""
    programs = {
        "scontrol": "echo NodeAddr=n1",
        "srun": f'if [ "$1" = --help ]; then echo "  {listed}"; else echo "$*"; fi',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "KEY": "1"}
    env |= dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE"), "9")
    job = parse_job({**SMALL, "workdir": str(tmp_path), "container": "image", "required_env": ["KEY"]})
    done = subprocess.run(
        ["bash", "-c", render(job, ["true"])], env=env, check=True, capture_output=True, text=True, timeout=60
    )

    is_old = listed == "--container-entrypoint"
    assert "--container-image=image" in done.stdout
    assert re.findall(r"--container-env=(\w*)", done.stdout) == ([] if is_old else ["KEY"])
    assert ("pyxis 0.15" in done.stderr) == is_old


def test_like_groups_are_no_heterogeneous_job():
    script = render(parse_job({**LARGE, "groups": LARGE["groups"][::2]}), ["true"])
    assert "#SBATCH --nodes=744" in script
    assert not re.search("hetjob|het.group", script, re.IGNORECASE)


@pytest.mark.parametrize(("allocation", "cpus"), [("8", "8"), ("6(x2)", "6"), ("128(x255),96,112(x3)", "96")])
def test_a_step_fits_the_smallest_node_of_its_group(allocation, cpus):
    [function] = re.findall(r"^fewest\(\).*", render(parse_job(SMALL), ["true"]), re.MULTILINE)
    assert (
        subprocess.check_output(["bash", "-c", f"{function}; fewest '{allocation}'"], text=True)
        == f"{cpus}\n"
    )


def test_nodes_on_one_host_get_ports_apart_and_never_a_strangers():
    with contextlib.ExitStack() as stack:
        taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        ports = range(taken - 150, taken + 150)
        with contextlib.ExitStack() as first_node:
            first = claim_ports(ports, 100, first_node)
            second = claim_ports(ports, 1000, stack)
            assert min(len(first), len(second)) >= 100
            assert not set(first) & set(second)
            assert taken not in first + second
            assert claim_ports(ports, 1, stack) == []
        assert claim_ports(ports, 1, stack)[0] == first[0]


@pytest.mark.parametrize(
    ("ports", "wanted", "claimed"),
    [
        (DEFAULT_RAY_PORTS, 1800, [*range(1200, 1300), *range(2000, 3000)]),
        (DEFAULT_RAY_PORTS, 8 * 224, [*range(1200, 1300), *range(2000, 3000)]),
        (DEFAULT_RAY_PORTS, 400, [*range(1200, 1300), *range(2000, 2300)]),
        (range(1200, 2000), 800, [*range(1200, 2000)]),
        (range(1500, 2300), 400, [*range(2000, 2300), *range(1500, 1600)]),
    ],
)
def test_ray_keeps_off_nemo_rls_ports_unless_the_others_are_too_few(monkeypatch, ports, wanted, claimed):
    monkeypatch.setattr(network, "claim", contextlib.nullcontext)
    monkeypatch.setattr(network, "is_free", lambda port: True)
    assert claim_ray_ports(ports, wanted, contextlib.ExitStack()) == claimed


def test_the_address_comes_from_the_route_or_the_named_interface():
    assert own_address("127.0.1.1", None) == own_address("", "lo") == "127.0.0.1"
    with pytest.raises(
        ShardGymError, match="network_interface ib7 has no IPv4 address here. These have: .*lo"
    ):
        own_address("", "ib7")


@pytest.mark.parametrize(
    ("state", "recorded", "code"),
    [
        ("COMPLETED", None, 0),
        ("FAILED", 7, 7),
        ("FAILED", None, 1),
        ("TIMEOUT", 143, 143),
        ("NODE_FAIL", 0, 1),
        ("FORGOTTEN", 0, 0),
        ("FORGOTTEN", None, 1),
    ],
)
def test_only_a_command_that_succeeded_gives_zero(state, recorded, code):
    assert exit_code(state, recorded) == code
