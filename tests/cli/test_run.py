import json
import subprocess
import sys

import pytest

import shardgym as sg
from shardgym.cli.app import main
from shardgym.cli.launching import Launch
from shardgym.cli.records import record_of
from shardgym.cli.tally import Tally
from tests.envs import config, numbered, shard
from tests.gym_support import gym_config, gym_shard
from tests.support import all_gone, eventually, family, live_groups, python


@pytest.fixture
def job(tmp_path):
    """Writes a config and rows, and gives the arguments of `shardgym run`."""

    def write(rows, **keys):
        (tmp_path / "gym.json").write_text(json.dumps(config(shard(), max_in_flight=8, **keys)))
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return [
            "run",
            *map(
                str,
                [
                    tmp_path / "gym.json",
                    "--data",
                    tmp_path / "rows.jsonl",
                    "--output",
                    tmp_path / "out.jsonl",
                ],
            ),
        ]

    return write


def records(tmp_path):
    return sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda r: r["index"]
    )


def test_run_writes_format_1_and_reports_by_route(ray_cluster, job, tmp_path, capsys):
    arguments = job([{"n": 1}, {"n": 3}, {"do": "raise"}, {"do": "mask"}, {"n": 1, "do": "large"}])
    assert main(arguments) == 1
    written = records(tmp_path)
    assert [(r["index"], r["ok"], r["route"], "value" in r) for r in written] == [
        (n, n < 2, "env", n < 2) for n in range(5)
    ]
    assert [r["failure"]["kind"] for r in written[2:]] == ["error", "masked", "error"]
    assert written[3]["failure"]["result"]["mask_sample"] and "not JSON" in written[4]["failure"]["message"]
    assert json.loads((tmp_path / "out.jsonl.meta.json").read_text())["format_version"] == 1
    table = capsys.readouterr().out
    assert "2.000" in table and "2 error, 1 masked" in table

    assert main(arguments) == 2 and "--overwrite" in capsys.readouterr().err
    assert main([*job([{"task_source": "chess"}]), "--overwrite"]) == 2
    assert "line 1: No shard hosts" in capsys.readouterr().err
    assert main([*arguments, "--resume"]) == 2 and "input has changed" in capsys.readouterr().err
    assert records(tmp_path) == written


def test_resume_after_a_sigkill_and_a_torn_line_ends_with_each_rollout_once(ray_cluster, job, tmp_path):
    import ray

    rows, more = numbered(80, sleep=0.05), tmp_path / "more.jsonl"
    more.write_text("".join(json.dumps(row) + "\n" for row in rows[40:]))
    arguments = [*job(rows[:40]), "--data", str(more), "--repeats", "4", "--limit", "30"]
    output = tmp_path / "out.jsonl"
    cluster_processes = set(family(ray_cluster._parent.process.pid))
    with subprocess.Popen(
        [sys.executable, "-m", "shardgym", *arguments, "--address", ray_cluster.address]
    ) as run:
        eventually(lambda: output.exists() and output.read_text().count("\n") >= 12, 60)
        assert main([*arguments, "--resume"]) == 2
        worker = records(tmp_path)[0]["value"]["pid"]
        run.kill()
    assert worker not in cluster_processes and all_gone([worker])
    eventually(lambda: ray.available_resources()["CPU"] == 12)
    kept = output.read_text().splitlines(keepends=True)[:10]
    output.write_text("".join(kept)[:-20])
    assert main([*arguments, "--resume"]) == 0
    assert [(r["index"], r["value"]["reward"]) for r in records(tmp_path)] == [
        (4 * n + repeat, n) for n in (*range(30), *range(40, 70)) for repeat in range(4)
    ]
    assert sum(r["value"]["pid"] == worker for r in records(tmp_path)) == 8


def test_a_stored_format_1_output_resumes(job, tmp_path, capsys):
    arguments = job([{"n": 0}, {"n": 1}])
    (tmp_path / "out.jsonl").write_text(
        '{"index": 1, "ok": true, "route": "env", "shard": "env", "value": {"reward": 0.25}}\n'
        '{"index": 0, "ok": false, "route": "env", "shard": "env", "failure": {"kind": "timeout", "message": "late"}}\n'
    )
    (tmp_path / "out.jsonl.meta.json").write_text(
        '{"format_version": 1, "group_size": 1, "route": null, "input": {"rows": 2,'
        ' "sha256": "92b97f1945d4ce8fb15bc6aa885a6f870f47866d58c09c9a6542bb4f4f7119c8"}}'
    )
    assert main([*arguments, "--resume"]) == 1
    table = capsys.readouterr().out
    assert "0.250" in table and "1 timeout" in table and len(records(tmp_path)) == 2


def test_odd_numbers_neither_end_a_run_nor_hide_in_its_mean():
    record, _ = record_of(0, sg.Outcome(0, {"reward": 10**5000}))
    assert not record["ok"] and "not JSON" in record["failure"]["message"]
    tally = Tally()
    for reward in (1.0, float("nan"), "-inf", 10**400):
        tally.add_value({"reward": reward})
    assert tally.cells() == ["4", "1.000 (and 3 not finite)", "0"]


def test_bad_input_stops_a_run_before_anything_starts(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("shardgym.cli.launching.build_sharded_gym_actors", None)
    arguments = job(numbered(2))
    assert main([*arguments[:-1], arguments[3], "--overwrite"]) == 2
    assert main(arguments[:2]) == 2
    assert main(["smoke", "--timeout", "0"]) == 2
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write("\n{broken\n")
    assert main(arguments) == 2
    assert "line 4" in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()


def test_smoke_on_an_existing_cluster_reaches_every_replica_and_leaves_it_as_it_was(ray_cluster, job):
    import ray

    _, path, _, rows, *_ = job([{"n": 1, "sleep": 0.2}])
    overrides = ["++shards.0.replicas=2"]
    done = python("-m", "shardgym.smoke", path, *overrides, "--data", rows, "--address", ray_cluster.address)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1.000") == 2 and all(
        node[:8] in done.stdout for node in ray_cluster.node_ids[:2]
    )
    assert not live_groups()
    assert {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"}


def test_importing_and_help_load_nothing_heavy():
    script = (
        "import sys, shardgym; print(sorted({'ray', 'pydantic', 'omegaconf', 'asyncio'} & set(sys.modules)));"
    )
    script += "from shardgym.cli.app import main; main(['--help']); print('ray' in sys.modules)"
    lines = python("-c", script).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("[]", "False")


@pytest.mark.nemo
def test_rows_that_need_a_policy_are_refused_before_anything_starts(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(Launch, "start", lambda *_: pytest.fail("the shards were started"))
    cfg = write("gym.json", json.dumps(gym_config(shard(), gym_shard("quiz", "mcqa"))))
    rows = write("rows.jsonl", '{"task_source": "env"}\n{"task_source": "mcqa"}\n')
    done = cli("run", cfg, "--data", rows, "--output", tmp_path / "out.jsonl")
    said = " ".join(done.err.split())
    assert done.code == 2 and "line 2 goes to mcqa_simple_agent" in said and "Pass --base-url" in said
    assert not (tmp_path / "out.jsonl").exists()
