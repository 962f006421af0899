"""What users stored with a release opens whole. `bfc5921/` was written by that commit: never edit it."""

import json
import shutil
from pathlib import Path

from shardgym.cli.app import main
from shardgym.slurm.job_file import read_job

STORED = Path(__file__).with_name("bfc5921")


def holds(new, old):
    """Whether `new` is `old`, but for keys that were added."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_config_with_every_key_gives_the_plan_that_it_gave(capsys):
    assert main(["plan", str(STORED / "every_key.yaml"), "--json"]) == 0
    assert holds(
        json.loads(capsys.readouterr().out), json.loads((STORED / "every_key.plan.json").read_text())
    )


def test_an_output_file_resumes_and_gets_lines_of_the_same_form(ray_cluster, tmp_path, capsys):
    stored = (STORED / "rollouts.jsonl").read_text().splitlines(keepends=True)
    output = tmp_path / "rollouts.jsonl"
    output.write_text("".join(stored[:4]))
    shutil.copy(STORED / "rollouts.jsonl.meta.json", tmp_path)
    files = [STORED / "run.yaml", "--data", STORED / "rows.jsonl", "--output", output]
    assert main(["run", *map(str, files), "--timeout", "1", "--group-size", "2", "--resume"]) == 1

    lines = output.read_text().splitlines(keepends=True)
    assert lines[:4] == stored[:4] and "3.750" in capsys.readouterr().out
    new, old = ([json.loads(line) for line in part[4:]] for part in (lines, stored))
    del old[0]["value"]["pid"], old[1]["failure"]["message"], old[1]["failure"]["traceback"]
    assert holds(sorted(new, key=lambda record: record["index"]), old)


def test_a_job_file_is_read():
    job = read_job(STORED / "job.yaml")
    assert [(group.name, group.nodes, group.shape.gpus) for group in job.groups] == [
        ("train", 2, 2),
        ("gym", 1, 0),
    ]
