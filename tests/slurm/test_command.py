"""`shardgym slurm` up to `sbatch`, which is a stand-in here that notes that it was called."""

import os
from types import SimpleNamespace

import pytest
import yaml

from shardgym.cli.app import main
from shardgym.slurm import preflight, submitting
from tests.process.disks import fill, small_disk

KEY = "nvapi-0123456789abcdef"
GROUPS = [{"name": "train", "nodes": 2, "gpus_per_node": 2}, {"name": "gym", "nodes": 1, "cpus_per_node": 4}]
SHARD = {
    "name": "s",
    "backend": "python",
    "entrypoint": "json:JSONDecoder",
    "nodes": {"shardgym/group": "gym"},
}


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(*arguments, recipe=None, **keys):
        if recipe:
            (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
            keys["config"] = "recipe.yaml"
        job = {"job_name": "demo", "time": "10", "groups": GROUPS, "workdir": str(tmp_path), **keys}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        command = [] if "--" in arguments else ["--", "true"]
        code = main(["slurm", str(tmp_path / "job.yaml"), *arguments, *command])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, submitted=(tmp_path / "submitted").exists())

    program("sbatch", "cat >submitted; env >environment; echo '41;cluster'")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    run.program = program
    return run


def test_the_script_alone_goes_to_stdout_and_is_what_submit_sends(launch, tmp_path):
    printed = launch(recipe={"shards": [SHARD]})
    assert (printed.code, printed.submitted) == (0, False)
    assert printed.out.startswith("#!/usr/bin/env bash\n")
    assert "✓ plan" in printed.err
    assert (tmp_path / "logs").is_dir()
    assert launch("--submit", recipe={"shards": [SHARD]}).out == "41\n"
    assert (tmp_path / "submitted").read_text() == printed.out


def test_a_full_log_disk_is_named_at_submission(launch):
    with small_disk() as disk:
        assert "is full" not in launch("--submit", log_dir=f"{disk}/logs").err
        assert (disk / "logs").stat().st_mode & 0o777 == 0o700
        fill(disk)
        assert f"The disk of {disk}/logs on " in launch("--submit", log_dir=f"{disk}/logs").err


def test_missing_variables_of_job_and_config_are_named_together_before_sbatch(launch, monkeypatch):
    for name, value in {"EMPTY": "", "BLANK": " ", "GIVEN": "x"}.items():
        monkeypatch.setenv(name, value)
    recipe = {"shards": [SHARD], "required_env": ["BLANK", "UNSET_TOO"]}
    done = launch("--submit", recipe=recipe, required_env=["UNSET", "EMPTY", "GIVEN"])
    assert (done.code, done.out, done.submitted) == (1, "", False)
    assert "✗ FATAL required_env: unset or empty: UNSET, EMPTY, BLANK, UNSET_TOO." in done.err


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"actor_cpus": 6}, "the shards do not fit"),
        ({"nodes": {"shardgym/group": "gyms"}}, "shardgym/group"),
        ({"port_range_low": 2900, "port_range_high": 3100}, "overlap those of Ray in this job (1200-2999)"),
    ],
)
def test_the_config_is_checked_against_the_jobs_nodes_and_ports(launch, changes, text):
    done = launch("--submit", recipe={"shards": [{**SHARD, **changes}]})
    assert (done.code, done.submitted) == (1, False)
    assert text in done.err


def test_the_config_is_checked_against_what_services_leave_to_ray(launch):
    def errors(gpus, where, *services):
        groups = [{"name": "judges", "nodes": 2, "gpus_per_node": 8, "ray": False}, {**GROUPS[0], "nodes": 1}]
        shard = {**SHARD, "actor_cpus": 1, "actor_gpus": gpus, "nodes": {"shardgym/group": where}}
        services = [{"name": f"s{n}", "command": "x", **keys} for n, keys in enumerate(services)]
        return launch(recipe={"shards": [shard]}, groups=groups, services=services).err

    fitting = errors(1, "train", {"gpus": 1}, {"group": "judges", "gpus": 8})
    assert "FATAL" not in fitting and "✓ groups: 1 of 3 nodes run Ray" in fitting
    assert "✗ FATAL nodes" in errors(2, "train", {"gpus": 1})
    assert "✗ FATAL nodes" in errors(2, "train", {"gpus": 1, "group": "train"})
    outside = errors(0, "judges")
    assert "✗ FATAL nodes" in outside and "⚠ WARN groups: nothing runs on group judges" in outside


def test_a_shard_must_fit_the_memory_that_the_heads_services_leave(launch):
    def errors(memory):
        return launch(
            recipe={"shards": [{**SHARD, "actor_cpus": 1, "actor_memory": "6GiB", "nodes": None}]},
            groups=[{"name": "solo", "nodes": 1, "memory": "20G"}],
            services=[{"name": "lb", "command": "x", "memory": memory}],
        ).err

    assert "FATAL" not in errors("1G")
    assert "✗ FATAL nodes" in errors("16G")


def test_services_must_fit_the_memory_of_their_own_group(launch):
    def errors(ray):
        groups = [{**GROUPS[0], "memory": "1G"}, {"name": "b", "nodes": 1, "memory": "8G", "ray": ray}]
        return launch(
            groups=groups, services=[{"name": "j", "command": "x", "group": "b", "memory": "8G"}]
        ).err

    assert "FATAL" not in errors(ray=False)
    assert "✗ FATAL groups: the services take 8G" in errors(ray=True)


def test_overrides_reach_the_checked_config(launch):
    assert launch(recipe={"shards": [SHARD]}, config_overrides=["+shards.0.replicas=2"]).code == 1


def test_rays_ports_may_not_overlap_gyms_and_should_not_the_ephemeral_range(launch, tmp_path, monkeypatch):
    refused = launch(ray_port_range_high=5000)
    assert refused.code == 1
    assert "✗ FATAL ray_ports: Ray's ports 1200-5000 overlap Gym's" in refused.err
    monkeypatch.setattr(preflight, "EPHEMERAL_RANGE_FILE", tmp_path / "range")
    (tmp_path / "range").write_text("9000\t65000\n")
    assert "✓ ray_ports" in launch().err
    doubted = launch(ray_port_range_low=10002, ray_port_range_high=19999)
    assert doubted.code == 0
    assert "⚠ WARN ray_ports: Ray's ports 10002-19999 overlap this machine's ephemeral" in doubted.err


@pytest.mark.parametrize(
    ("command", "service", "text"),
    [
        (
            ["curl", "-H", f"Authorization: Bearer {KEY}"],
            "true",
            "the command holds the value of JUDGE_API_KEY",
        ),
        (["true"], f"lb {KEY}", "service lb holds the value of JUDGE_API_KEY"),
        ([f"train {KEY}"], "true", "the command holds the value of JUDGE_API_KEY"),
        (["true", "++policy_api_key=other-0123456789abcdef"], "true", "seems to hold a key"),
        (["true"], "lb http://me:0123456789abcdef@judge/", "seems to hold a key"),
        (["env", "HF_TOKEN=hf_xyz0123456789abcdef", "true"], "true", "seems to hold a key"),
        (["true"], "lb -H 'Authorization: Bearer other-0123456789abcdef'", "seems to hold a key"),
    ],
    ids=["header", "service", "one word", "override", "url", "token", "bearer"],
)
def test_a_secret_in_a_command_is_refused_and_not_shown(launch, monkeypatch, command, service, text):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    done = launch("--submit", "--", *command, services=[{"name": "lb", "command": service}])
    assert (done.code, done.submitted) == (1, False)
    assert text in done.err
    assert "0123456789abcdef" not in done.out + done.err


def test_a_secret_that_is_only_named_passes(launch, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    service = {"name": "lb", "command": "lb http://me:$JUDGE_API_KEY@judge/"}
    done = launch(
        "--", "true", "api_key=${oc.env:JUDGE_API_KEY}", "prompt_key=instruction_text", services=[service]
    )
    assert done.code == 0
    assert KEY not in done.out + done.err


def test_services_must_leave_the_head_some_memory_unless_the_check_is_skipped(launch):
    job = {
        "groups": [{"name": "a", "nodes": 1, "memory": "8G"}],
        "services": [{"name": "lb", "command": "lb"}],
    }
    assert "✗ FATAL head_memory: the services take 16G" in launch(**job).err
    assert launch("--skip", "head_memory", **job).code == 0
    assert "Did you mean 'head_memory'?" in launch("--skip", "head-memory", **job).err


def test_services_beside_the_sites_default_memory_are_a_warning(launch):
    done = launch(groups=GROUPS[1:], services=[{"name": "lb", "command": "lb"}])
    assert done.code == 0 and "⚠ WARN head_memory" in done.err


def test_a_recipes_paths_are_looked_for_through_the_containers_mounts(launch, tmp_path):
    (tmp_path / "rows.jsonl").touch()
    container = {"image": "image", "mounts": [f"{tmp_path}:/mounted:ro"]}
    for path, line in {
        "/mounted/rows.jsonl": "✓ recipe_paths",
        "/mounted/absent.jsonl": "✗ FATAL recipe_paths",
        "/opt/image/rows.jsonl": "- skipped recipe_paths",
    }.items():
        recipe = {"data": {"data_path": path}, "nemo_gym": {"shards": [SHARD]}}
        assert line in launch(recipe=recipe, container=container).err


@pytest.mark.parametrize(
    "block", [{"config_paths": ["a.yaml"], "server_venv": "/opt/image"}, {"config_paths": ["/opt/image"]}]
)
def test_gym_is_skipped_where_its_files_are_in_the_container(launch, block):
    done = launch(recipe=block, container="image")
    assert done.code == 0 and "- skipped gym: /opt/image is a path in the container" in done.err


def test_a_workdir_that_is_missing_here_can_be_printed_but_not_submitted(launch, tmp_path):
    printed = launch(workdir=str(tmp_path / "absent"))
    assert (printed.code, "⚠ WARN workdir" in printed.err) == (0, True)
    assert launch("--submit", workdir=str(tmp_path / "absent")).code == 1
    assert not (tmp_path / "absent").exists()


def test_a_low_hard_file_limit_and_an_unknown_program_are_warnings(launch, monkeypatch):
    monkeypatch.setattr(preflight.resource, "getrlimit", lambda _: (1024, 1024))
    done = launch("--", "python train.py")
    assert done.code == 0
    assert "⚠ WARN open_files: the hard open-file limit is 1024" in done.err
    assert "⚠ WARN command: 'python ...' is no program" in done.err


@pytest.mark.parametrize(("variable", "shows_script"), [("PREFLIGHT_ONLY", False), ("DRY_RUN", True)])
def test_the_switches_launch_and_create_nothing(launch, tmp_path, monkeypatch, variable, shows_script):
    monkeypatch.setenv(variable, "1")
    done = launch("--wait", recipe={"shards": [SHARD]})
    assert (done.code, done.submitted) == (0, False)
    assert "✓ required_env" in done.out
    assert ("#SBATCH hetjob" in done.out) == ("replicas:" in done.out) == shows_script
    assert not (tmp_path / "logs").exists()


def test_bad_usage_is_exit_2(launch):
    assert "No command is given" in launch("--").err
    assert [launch("--").code, launch(time="soon").code, launch(config="absent.yaml").code] == [2, 2, 2]


def test_the_job_file_beats_the_shell_and_an_outer_job_is_left_behind(launch, tmp_path, monkeypatch):
    given = ["SBATCH_PARTITION", "SBATCH_ACCOUNT", "SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF"]
    for name in given:
        monkeypatch.setenv(name, "1")
    launch("--submit", partition="batch")
    passed = (tmp_path / "environment").read_text().splitlines()
    assert [name for name in given if f"{name}=1" in passed] == ["SBATCH_ACCOUNT", "SLURM_CONF"]


def test_wait_outlasts_a_short_outage_of_the_controller_but_not_a_long_one(launch, tmp_path, monkeypatch):
    outage = "echo 'Unable to contact slurm controller' >&2; exit 1"
    launch.program(
        "squeue", f"[ -e {tmp_path}/up ] || {{ touch {tmp_path}/up; {outage}; }}; echo '41|COMPLETED|None'"
    )
    assert launch("--wait").code == 0
    launch.program("squeue", outage)
    monkeypatch.setattr(submitting, "_OUTAGE_SECONDS", 0.1)
    done = launch("--wait")
    assert done.code == 1
    assert "Lost sight of job 41, which may still run" in done.err


def test_a_job_that_fails_without_a_log_points_at_the_folder(launch, tmp_path):
    launch.program("squeue", "echo '41|FAILED|JobLaunchFailure'")
    done = launch("--wait")
    assert done.code == 1
    assert f"Check that its nodes can write to {tmp_path}/logs" in done.err


def test_wait_asks_the_cluster_that_the_job_went_to(launch):
    launch.program("squeue", "case $* in *--clusters=far*) echo '41|COMPLETED|None';; esac")
    assert launch("--wait", sbatch_options=["--clusters=far"]).code == 0
