import json
import os
import threading

import pytest
import yaml

import shardgym as sg
from shardgym.checks import fatal, passed, unregister_check, warn
from shardgym.checks.startup import check_before_start
from shardgym.cli.preflight_gate import preflight_gate
from tests.checks.configs import MCQA, assert_finds, gym_shard, job, readiness, shard
from tests.support import python


@pytest.fixture
def recipe(write):
    return write("r.json", json.dumps(job(spinup_timeout=60, external_service_readiness=readiness(30))))


@pytest.fixture
def register():
    names = []
    yield lambda name, **options: names.append(name) or sg.register_check(name, **options)
    for name in names:
        unregister_check(name)


@pytest.mark.parametrize(
    ("budget", "code", "line"), [(60, 0, "✓ budget"), (30, 0, "⚠ WARN budget"), (29, 1, "✗ FATAL budget")]
)
def test_check_prints_a_line_for_each_check_and_fails_on_fatal(cli, recipe, budget, code, line):
    done = cli("check", recipe, f"env.nemo_gym.spinup_timeout={budget}")
    assert done.code == code
    *checks, blank, tally = done.out.splitlines()
    assert checks[2].startswith(line) and "- skipped data: no --data was given." in checks
    assert len(checks) == len(sg.preflight(recipe).checks) and not blank and tally.startswith("Checks: ")


def test_check_prints_json_even_for_a_file_that_is_absent(cli, recipe, tmp_path):
    report = json.loads(cli("check", recipe, "--json", "~env.nemo_gym.external_service_readiness").out)
    assert report["ok"] is True
    assert report["checks"][2] == {
        "name": "budget",
        "status": "ok",
        "findings": [{"level": "ok", "message": "60 s to start"}],
    }
    done = cli("check", tmp_path / "absent.yaml", "--json")
    assert done.code == 2 and json.loads(done.out)["ok"] is False and "no such file" in done.out


def test_a_check_can_be_skipped_by_its_right_name(cli, recipe):
    done = cli("check", recipe, "--skip", "budget", "env.nemo_gym.spinup_timeout=1")
    assert done.code == 0 and "- skipped budget: on request." in done.out
    done = cli("check", recipe, "--skip", "budgte")
    assert done.code == 2 and "Did you mean 'budget'" in done.err


def test_check_takes_plugins_and_works_in_an_ascii_locale(recipe, write, tmp_path):
    plugin = (
        "import shardgym.checks as c\nprint('loading')\nc.register_check({0!r})(lambda job: c.warn('Größe.'))"
    )
    write("site/site_rules.py", plugin.format("installed"))
    write("site/rules-1.dist-info/METADATA", "Name: rules\nVersion: 1")
    write(
        "site/rules-1.dist-info/entry_points.txt", "[shardgym.checks]\ngood = site_rules\nbad = absent_rules"
    )
    env = {"PYTHONIOENCODING": "ascii", "PYTHONPATH": f"{tmp_path}/site:{os.environ['PYTHONPATH']}"}
    done = python(
        "-m", "shardgym", "check", recipe, "--plugin", write("mine.py", plugin.format("given")), env=env
    )
    assert done.returncode == 1 and done.stdout.startswith("ok recipe"), done.stdout + done.stderr
    for line in (
        "ok plan",
        "! WARN given: Gr",
        "! WARN installed",
        "x FATAL bad: importing absent_rules failed",
    ):
        assert f"\n{line}" in done.stdout


def test_a_users_check_sees_the_job_and_can_stop_a_start(register):
    @register("few_replicas", at_start=True)
    def few_replicas(job):
        for one in job.plan.shards:
            if one.replicas > 2:
                yield fatal(f"{one.name} has too many replicas.", "Use 2.")

    register("wandb", applies=lambda job: job.select("logger.wandb"))(lambda job: warn("No key."))
    report = sg.preflight(job())
    assert report["few_replicas"].status == "ok" and "wandb" not in report
    assert_finds(sg.preflight({**job(), "logger": {"wandb": True}}), "wandb", "warn", "No key")
    with pytest.raises(sg.ShardConfigError, match="few_replicas: math has too many replicas. Use 2."):
        check_before_start(sg.parse_shard_plan(job(shard("math", replicas=3))))


def test_a_users_check_replaces_ours_until_it_is_unregistered(register):
    register("budget")(lambda job: passed("mine"))
    assert_finds(sg.preflight(job()), "budget", "ok", "mine")
    unregister_check("budget")
    assert_finds(sg.preflight(job()), "budget", "ok", "1800 s")


def test_a_check_that_breaks_or_hangs_fails_alone(register):
    release = threading.Event()
    register("breaks")(lambda job: 1 / 0)
    register("hangs", timeout_seconds=0.05)(lambda job: release.wait(60) and None)
    register("returns_false")(lambda job: False)
    register("last")(lambda job: None)
    report = sg.preflight(job())
    release.set()
    assert_finds(report, "breaks", "fatal", "ZeroDivisionError")
    assert_finds(report, "hangs", "fatal", "did not finish in 0.05 s")
    assert_finds(report, "returns_false", "fatal", r"yields fatal\(")
    assert report["last"].status == "ok"


def test_a_report_shows_no_secret(register):
    register("leaky")(lambda job: warn(f"tried {job.recipe}"))
    assert "hunter2" not in str(sg.preflight(job(policy_api_key="hunter2", url="http://me:hunter2b@host")))


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_plan_shows_each_replica_with_secrets_masked(cli, write, monkeypatch, form):
    monkeypatch.setenv("JUDGE_TOKEN", "hunter2-from-env")
    gate = {
        "services": [{"name": "j", "url": "http://me:hunter2@h/", "headers": {"X-Auth": "hunter2-header"}}]
    }
    cfg = job(
        gym_shard(
            "quiz", MCQA, replicas=2, actor_memory="1GiB", overrides={"flags": "--with ${oc.env:JUDGE_TOKEN}"}
        ),
        shard(
            "tools",
            port_range_low=6000,
            port_range_high=6009,
            options={"api_key": "hunter2-option", "depth": 3},
        ),
        policy_api_key="hunter2-policy",
        nemo_gym_log_dir="logs",
        external_service_readiness=gate,
    )
    done = cli(
        "plan", write("r.json", json.dumps(cfg)), "+env.nemo_gym.cpu_pools={judge:{num_workers:2}}", *form
    )
    assert done.code == 0 and "hunter2" not in done.out
    shown = yaml.safe_load(done.out)
    first, second, tools = shown["replicas"]
    assert [one["ports"] for one in shown["replicas"]] == ["5000-5499", "5500-5999", "6000-6009"]
    assert first["bundle"] == {"CPU": 8, "memory": 2**30} and shown["cpu_pools"][0]["num_workers"] == 2
    assert second["config"] == {
        "policy_api_key": "***",
        "nemo_gym_log_dir": "logs/quiz/1",
        "flags": "--with ***",
        "port_range_low": 5500,
        "port_range_high": 5999,
        "config_paths": gym_shard("quiz", MCQA)["config_paths"],
    }
    assert tools["options"] == {"api_key": "***", "depth": 3}


def test_plan_refuses_a_bad_config(cli, recipe):
    done = cli("plan", recipe, "env.nemo_gym.spinup_timeout=1")
    assert done.code == 2 and "spinup_timeout" in done.err and not done.out


def test_the_gate_is_open_unless_a_variable_is_on(recipe, monkeypatch, capsys):
    monkeypatch.setenv("PREFLIGHT_ONLY", "0")
    monkeypatch.delenv("DRY_RUN", raising=False)
    assert preflight_gate(recipe) is None and capsys.readouterr().out == ""
    monkeypatch.setenv("DRY_RUN", "ture")
    with pytest.raises(sg.ShardConfigError, match="neither on nor off"):
        preflight_gate(recipe)


@pytest.mark.parametrize("variable", ["PREFLIGHT_ONLY", "DRY_RUN"])
def test_the_gate_stops_after_the_checks(recipe, monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, "1")
    assert preflight_gate(recipe, describe=lambda: "sbatch job.sh") == 0
    out = capsys.readouterr().out
    assert "✓ budget" in out and ("sbatch job.sh" in out) == ("replicas:" in out) == (variable == "DRY_RUN")
    assert preflight_gate(recipe, overrides=["env.nemo_gym.spinup_timeout=1"]) == 1
