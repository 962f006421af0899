import sys

import pytest

from shardgym import ShardConfigError
from shardgym.slurm.job_file import parse_job, read_job
from tests.docs.snippets import write_files
from tests.support import ROOT

JOB = {"job_name": "demo", "time": "00:10:00", "groups": [{"name": "train", "nodes": 2}]}


def group(**keys):
    return {"groups": [{"name": "train", "nodes": 2, **keys}]}


def judges(*services, **keys):
    return {
        "groups": [*JOB["groups"], {"name": "judges", "nodes": 2, "gpus_per_node": 4, "ray": False, **keys}],
        "services": [{"name": "j", "command": "x", "group": "judges", **service} for service in services],
    }


def problems(**changes):
    with pytest.raises(ShardConfigError) as caught:
        parse_job({**JOB, **changes})
    return {problem.path: problem.message for problem in caught.value.problems}


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """The logical path of the current folder, which lies behind a link."""
    (tmp_path / "disk/project").mkdir(parents=True)
    (tmp_path / "home").symlink_to(tmp_path / "disk")
    monkeypatch.chdir(tmp_path / "home/project")
    monkeypatch.setenv("PWD", str(tmp_path / "home/project"))
    monkeypatch.delenv("SLURM_WORKDIR", raising=False)
    return tmp_path / "home/project"


def test_the_workdir_is_the_key_else_slurm_workdir_else_pwd(linked, monkeypatch):
    assert parse_job(JOB).workdir == str(linked)
    monkeypatch.setenv("SLURM_WORKDIR", "/from/env/")
    assert parse_job(JOB).workdir == "/from/env"
    assert parse_job({**JOB, "workdir": "/from/key"}).workdir == "/from/key"
    assert parse_job({**JOB, "workdir": "../other"}).workdir == str(linked.parent / "other")


def test_a_stale_pwd_is_not_believed(linked, monkeypatch):
    monkeypatch.setenv("PWD", "/")
    assert parse_job(JOB).workdir == str(linked.resolve())


def test_every_path_is_logical_even_the_interpreter(linked, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(linked.resolve().parent / "venv/bin/python"))
    job = parse_job({**JOB, "log_dir": "out", "config": "recipe.yaml"})
    assert (job.log_dir, job.config) == (f"{linked}/out", f"{linked}/recipe.yaml")
    assert job.python == f"{linked.parent}/venv/bin/python"
    container = parse_job({**JOB, "container": {"image": "rl.sqsh", "mounts": ["data:/data"]}}).container
    assert container.image == f"{linked}/rl.sqsh"
    assert container.mounts == (f"{linked}/data:/data", f"{linked}:{linked}")


def test_a_container_mounts_the_workdir_and_the_logs_once():
    container = {"image": "ubuntu:24.04", "mounts": ["/shared"]}
    job = parse_job({**JOB, "workdir": "/shared/project", "log_dir": "/scratch/logs", "container": container})
    assert job.container.mounts == ("/shared:/shared", "/scratch/logs:/scratch/logs")
    assert (job.container.image, job.python) == ("ubuntu:24.04", "python3")


@pytest.mark.parametrize("written", ["00:10:00", "4:00:00", "10:00", "30", "2-12:00:00", "1-0"])
def test_an_unquoted_time_is_kept_as_written(tmp_path, written):
    (tmp_path / "job.yaml").write_text(
        f"job_name: 7\naccount: 0042\ntime: {written}\ngroups: [{{name: a, nodes: 1}}]"
    )
    job = read_job(tmp_path / "job.yaml")
    assert (job.time, job.name, job.account) == (written, "7", "0042")


@pytest.mark.parametrize(
    ("written", "mib"),
    [(None, 16384), ("1G", 1024), ("512m", 512), ("1.5 GiB", 1536), ("2GB", 2048), ("1T", 2**20)],
)
def test_memory_counts_as_slurm_does(written, mib):
    job = parse_job({**JOB, "services": [{"name": "lb", "command": "true", "memory": written}]})
    assert job.services[0].memory_mib == mib


@pytest.mark.parametrize(
    ("changes", "path", "text"),
    [
        ({"job_name": "a\n#SBATCH --uid=0"}, "job_name", "one line"),
        ({"job_name": "实验" * 40}, "job_name", "Shorten"),
        ({"time": "4h"}, "time", '"04:00:00"'),
        ({"time": "00:00:00"}, "time", "above zero"),
        ({"time": None}, "time", "is required"),
        ({"partion": "batch"}, "partion", "Did you mean 'partition'?"),
        ({"account": "a b"}, "account", "one word"),
        ({"groups": []}, "groups", "non-empty list"),
        ({"groups": JOB["groups"] * 2}, "groups[1].name", "duplicate of groups[0]"),
        (group(name="gym-"), "groups[0].name", "at each end"),
        (group(nodes=0), "groups[0].nodes", "from 1 to"),
        (group(nodes=True), "groups[0].nodes", "whole number"),
        (group(gpus_per_nodes=8), "groups[0].gpus_per_nodes", "Did you mean 'gpus_per_node'?"),
        (group(gpu_type="h100"), "groups[0].gpu_type", "Set gpus_per_node"),
        (group(memory=64), "groups[0].memory", "with a unit"),
        (group(sbatch_options=["--mem=1G"]), "groups[0].sbatch_options", "Use a group's memory"),
        ({"sbatch_options": ["-q high"]}, "sbatch_options[0]", "--qos=high"),
        ({"services": [{"name": "lb"}]}, "services[0].command", "is required"),
        ({"services": [{"name": "lb", "command": "x", "memory": "0G"}]}, "services[0].memory", "16G"),
        (group(ray="false"), "groups[0].ray", "true or false"),
        (group(ray=False), "groups", "Add a group for Ray"),
        (group(resources="bash probe.sh"), "groups[0].resources", "resources_command"),
        (group(resources=["a"]), "groups[0].resources", "a mapping"),
        (group(resources={"a,b": 1}), "groups[0].resources", "letters, digits"),
        (group(resources={"a": 0.5}), "groups[0].resources.a", "whole number"),
        (group(resources={"a": True}), "groups[0].resources.a", "whole number"),
        (group(resources={"GPU": 1}), "groups[0].resources.GPU", "gpus_per_node"),
        (judges(resources={"a": 1}), "groups[1].resources", "no effect with ray: false"),
        (judges({"group": "judge"}), "services[0].group", "Did you mean 'judges'?"),
        (judges({"gpus": 3}, {"name": "k", "gpus": 2}), "services[1].gpus", "has 1 of 4 left"),
        (judges({"gpus": 1, "group": None}), "services[0].gpus", "the head, in group train, has 0 of 0"),
        (judges({"name": "a-b"}, {"name": "a_b", "group": None}), "services[1].name", "_A_B_HOSTS"),
        ({"workdir": "/a\nb"}, "workdir", "control character"),
        ({"log_dir": "$SCRATCH/logs"}, "log_dir", "no variable"),
        ({"container": {"image": "x", "mounts": ["/a:/a,/b:/b"]}}, "container.mounts", "comma"),
        ({"config_overrides": ["a=1"]}, "config_overrides", "Add config"),
        ({"ray_port_range_low": 2990}, "ray_port_range_high", "Widen"),
    ],
)
def test_a_bad_value_is_named_with_its_remedy(changes, path, text):
    assert text in problems(**changes)[path]


def test_the_job_with_judges_in_the_docs_is_the_example(tmp_path):
    write_files(tmp_path)
    assert read_job(tmp_path / "judged_job.yaml") == read_job(ROOT / "examples/slurm/judges/job.yaml")


def test_all_problems_come_together_and_show_no_secret():
    found = problems(time="soon", required_env=["KEY=sk-0123456789"], **group(nodes=-1))
    assert set(found) == {"time", "required_env[0]", "groups[0].nodes"}
    assert "sk-0123456789" not in str(found)
