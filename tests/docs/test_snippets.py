"""Every snippet of the README and the docs runs as it is written. YAML is loaded as what it claims to be."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

import shardgym as sg
from shardgym.cli.app import main
from tests.docs.snippets import PAGES, SNIPPETS, bash, write_files
from tests.gym_support import POLICY_PATH, ScriptedPolicy, example_rows, server_path
from tests.support import ROOT, python

# What each program must print. Those with nothing here make their own assertions.
PROGRAMS = {
    "README-python-1": r"(\d+ [01]\.0\n){16}",
    "api-python-1": r"ShardSet.*\b32\n",
    "api-python-2": "",
    "episodes-python-1": r"\[0\.0, 1\.0, 0\.0, 1\.0\]\n",
    "episodes-python-2": r"1\.0\n1\n",
    "groups-python-1": r"16 \[([01]\.0(, )?){4}\]\n",
    "gymnasium-python-1": r"(\d+\.0\n){10}",
    "gymnasium-python-2": r"1\.0\n",
    "models-python-1": "",
    "cpu-actors-python-2": "",
}
PROGRAMS_WITH_NO_CLUSTER = {
    "api-python-3": "",
    "check-python-1": "✓ nodes",
    "math-python-1": r"\[0\.0, 'timeout'\]",
    "pools-python-1": r"0 1\.0\n1 0\.0\n",
    "pools-python-2": r"42\n",
    "recipes-python-1": "",
    "verify-python-2": "",
}
COMMANDS = {
    "check-bash-1": r"✓ data.*✓ nodes",
    "check-bash-2": "✓ topology",
    "check-bash-3": "✓ sequence_parallel.*✓ lr_scheduler",
    "recipes-bash-1": "replica: 3",
}
ON_SLURM = {"slurm-bash-1"}  # In tests/slurm/test_example.py.
# The set-up that make and pip would do needs a package index, and has been done for this very run.
SET_UP_ALREADY = """
make() { command make -o .venv/.ready -o .venv-test/.ready $([[ $1 == test ]] && echo --dry-run) "$@"; }
pip() { python -m pip "$@" --dry-run --no-index --no-build-isolation 2>&1; }
"""


def text(name):
    return SNIPPETS[name].text


def data(name):
    return yaml.safe_load(text(name))


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path)
    (tmp_path / "train.jsonl").write_text(
        '{"task_source": "mcqa", "responses_create_params": {"input": "2+2?"}}\n{"task_source": "guess"}\n'
    )
    return tmp_path


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "examples", "benchmarks"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    for name in (".venv", ".venv-test"):
        (tmp_path / name).symlink_to(sys.prefix)
    return tmp_path


def run_program(name, folder, expected, **env):
    (folder / "program.py").write_text(text(name))
    done = python("program.py", cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    assert re.search(expected, done.stdout, re.DOTALL), done.stdout


def test_no_snippet_is_left_out():
    """The trainers' pages are run beside their adapters' tests."""
    files = [Path(__file__), *ROOT.glob("tests/trainers/*.py"), *ROOT.glob("tests/integrations/*.py")]
    pattern = rf'"((?:{"|".join(page.stem for page in PAGES)})-[a-z]+-\d)"'
    named = {name for file in files for name in re.findall(pattern, file.read_text())}
    shown = {name for name, snippet in SNIPPETS.items() if snippet.language != "text"}
    assert {name for name in shown if not SNIPPETS[name].file_name} <= named <= shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_on_a_cluster(name, folder, ray_cluster):
    run_program(name, folder, PROGRAMS[name], RAY_ADDRESS=ray_cluster.address)


@pytest.mark.nemo
def test_verify_needs_no_policy(folder, ray_cluster):
    run_program("verify-python-1", folder, r"^1\.0\n0\.0\n$", RAY_ADDRESS=ray_cluster.address)


@pytest.mark.parametrize("name", PROGRAMS_WITH_NO_CLUSTER)
def test_a_program_runs(name, folder):
    run_program(name, folder, PROGRAMS_WITH_NO_CLUSTER[name])


@pytest.mark.ray
@pytest.mark.parametrize("name", ["pools-python-3", "cpu-actors-python-1"])
def test_a_program_starts_its_own_cluster(name, folder):
    run_program(name, folder, "")


@pytest.mark.nemo
@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_runs(name, folder):
    assert re.search(COMMANDS[name], bash(text(name), folder), re.DOTALL)


def test_smoke_and_test(checkout, ray_cluster):
    printed = bash(SET_UP_ALREADY + text("README-bash-1"), checkout, RAY_ADDRESS=ray_cluster.address)
    assert "fractions/0" in printed and "-m pytest" in printed


@pytest.mark.nemo
def test_the_install_names_real_extras():
    printed = bash(SET_UP_ALREADY + text("README-bash-2"), ROOT)
    assert "Would install shardgym" in printed and "does not provide" not in printed


@pytest.mark.nemo
def test_the_gym_example_with_its_own_policy_and_with_a_url(checkout, ray_cluster):
    with ScriptedPolicy(example_rows("mcqa") + example_rows("example_multi_step")) as policy:
        script = text("README-bash-3").replace("http://localhost:8000/v1", policy.url)
        printed = bash(SET_UP_ALREADY + script, checkout, RAY_ADDRESS=ray_cluster.address)
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", printed)]
    assert rewards == [float(number % 3 != 2) for number in range(10)] + [1.0] * 10


def test_the_benchmark_command(checkout):
    # A missed target fails the command, and speed is not for a test to judge. So one round will do.
    scale = checkout / "benchmarks/scale.py"
    scale.write_text(scale.read_text().replace("ROUNDS = 5", "ROUNDS = 1"))
    script = SET_UP_ALREADY + text("performance-bash-1").replace("make bench\n", "make bench ARGS=scale || :")
    printed = bash(script, checkout)
    assert "1,000 replicas" in printed and "Did not finish" not in printed


def test_run_and_show(folder, ray_cluster):
    printed = bash(text("run-bash-1"), folder, RAY_ADDRESS=ray_cluster.address)
    written = [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]
    assert sorted(record["index"] for record in written if record["ok"]) == list(range(28))
    assert printed.count("pass@4") == 2 and "Rollout 5: row 1" in printed and "gym eval profile" in printed


def test_a_failed_row_is_found_in_the_logs(folder, ray_cluster):
    shard = {"name": "math", "backend": "python", "entrypoint": "shardgym.demo:AddFractions"}
    with sg.build_sharded_gym_actors({"shards": [shard]}) as gym:
        [out] = gym.run_rollouts([{"no": "seed"}])
        script = re.sub(r"[0-9a-f]{16}", out.id, text("errors-bash-1")).replace("math/1", "math/0")
        # The log, and the job's notice of where it is, are written in the background.
        until_found = f"for _ in $(seq 20); do {script.strip()} && exit; sleep 0.5; done; exit 1"
        assert "KeyError" in bash(until_found, folder, RAY_ADDRESS=ray_cluster.address)


def test_scale_and_restart(cluster):
    cluster.host("math", run=lambda row: {"reward": 1.0})
    cfg = {"shards": [{"name": "math", "config_paths": ["math.yaml"]}], "placement_strategy": "PACK"}
    with sg.build_sharded_gym_actors(cfg, cluster=cluster) as gym:
        exec(text("scaling-python-1"), {"gym": gym})
        assert [replica.state for replica in gym.status()] == ["ready"] * 2


def test_a_shard_that_follows_its_load():
    (shard,) = sg.parse_shard_plan(data("scaling-yaml-1")).shards
    assert (shard.replicas, shard.max_replicas) == (1, 7)


def test_the_custom_check(folder):
    (folder / "checks.py").write_text(text("check-python-2"))
    (folder / "job.json").write_text('{"logger": {"wandb_enabled": true}}')
    done = python("-m", "shardgym", "check", "job.json", "--plugin", "checks.py", cwd=folder)
    assert done.returncode == 1 and "FATAL wandb: W&B is on" in done.stdout


@pytest.mark.nemo
def test_split_writes_what_is_shown(folder):
    block = {
        "config_paths": [POLICY_PATH, server_path("mcqa"), server_path("code_gen")],
        "policy_model": {"responses_api_models": {"vllm_model": {"uses_reasoning_parser": False}}},
        "code_gen": {"resources_servers": {"code_gen": {"num_processes": 4}}},
    }
    (folder / "unsharded.yaml").write_text(yaml.safe_dump({"env": {"nemo_gym": block}}))
    bash(text("recipes-bash-2"), folder)
    shown = yaml.safe_load(text("recipes-yaml-2").replace("/jobs", str(folder)))
    assert yaml.safe_load((folder / "sharded.yaml").read_text()) == shown


def test_the_readiness_block_shows_the_defaults():
    shown = data("config-yaml-2")
    bare = {
        **shown,
        "external_service_readiness": {"services": shown["external_service_readiness"]["services"]},
    }
    [shard], [default] = sg.parse_shard_plan(shown).shards, sg.parse_shard_plan(bare).shards
    assert shard.readiness == default.readiness and len(shard.readiness.services) == 2


def test_gyms_key_extends_the_budget():
    assert sg.parse_shard_plan(data("config-yaml-3")).spinup_timeout == 7200


def test_inheritance(tmp_path):
    (tmp_path / "base.yaml").write_text("data: {seed: 1}\nsteps: 1")
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "site.yaml").write_text("steps: 2")
    (jobs / "recipe.yaml").write_text(text("recipes-yaml-1"))
    assert sg.load_config(jobs / "recipe.yaml") == {
        "data": {"train": {"data_path": "train.jsonl"}},
        "steps": 2,
    }


def test_the_service_fragments(tmp_path, monkeypatch):
    variables = {
        "JUDGE_BASE_URL": "http://127.0.0.1:1/v1",
        "JUDGE_MODEL": "big",
        "JUDGE_API_KEY": "a-long-key",
    }
    variables |= {
        "NEMO_SKILLS_SANDBOX_HOST": "127.0.0.1",
        "NEMO_SKILLS_SANDBOX_PORT": "2",
        "NL2BASH_MODEL": "sh",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "base.yaml").write_text("steps: 1")
    (tmp_path / "recipe.yaml").write_text(text("services-yaml-1"))

    def with_more(more):
        (tmp_path / "more.yaml").write_text(yaml.safe_dump({"defaults": "recipe.yaml", **more}))
        return sg.load_config(tmp_path / "more.yaml")

    judged, tools, math = sg.parse_shard_plan(with_more(data("services-yaml-4"))).shards
    assert judged.readiness.services[0].url == "http://127.0.0.1:1/v1/models"
    assert tools.readiness.services[0].expected_backends == 16 and math.readiness is None
    block = with_more(data("services-yaml-3"))["env"]["nemo_gym"]
    assert block["safety_judge_model"] == judged.config["judge_model"] and block["judge_model"] is None
    assert block["nl2bash_judge_model"]["responses_api_models"]["local_vllm_model"]["model"] == "sh"
    example = yaml.safe_load((ROOT / "examples/slurm/hosted_judge.yaml").read_text())  # Runs on real Gym.
    assert data("services-yaml-2").items() <= example["env"]["nemo_gym"].items()


def test_the_job_file_with_a_container(folder, monkeypatch, capfd):
    shutil.copy(ROOT / "examples/slurm/shards.yaml", folder)
    assert data("slurm-yaml-2").items() <= sg.load_config(folder / "shards.yaml")["shards"][0].items()
    with (folder / "job.yaml").open("a") as job:
        job.write(text("slurm-yaml-3"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PWD", str(folder))
    assert main(["slurm", "job.yaml", "--", "true"]) == 0
    assert "/raid/data:/data:ro" in capfd.readouterr().out


def test_the_rayjob_labels_its_workers_as_the_example_selects_them():
    [workers] = data("slurm-yaml-4")["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    label, value = workers["rayStartParams"]["labels"].split("=")
    assert {label: value} == data("slurm-yaml-2")["nodes"]


def test_a_python_shards_judges():
    (shard,) = sg.parse_shard_plan(data("models-yaml-1")).shards
    assert len(shard.settings["judges"]["grader"]["base_urls"]) == 2
