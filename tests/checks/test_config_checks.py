import copy
import json
import logging
import resource
import sys

import pytest
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.checks import fatal, unregister_check
from shardgym.checks.rules import host
from shardgym.checks.startup import check_before_start
from tests.checks.configs import assert_finds, gym_shard, job, readiness, shard
from tests.support import python


@pytest.mark.parametrize("form", [copy.deepcopy, OmegaConf.create, sg.parse_shard_plan])
def test_a_sound_job_passes_in_every_form(form):
    report = sg.preflight(form(job(shard("math", replicas=2), shard("tools"))))
    assert report.ok and report and not report.fatal
    assert_finds(report, "plan", "ok", "2 shards, 3 replicas")
    for name in ("budget", "required_env", "keys", "imports", "ports"):
        assert_finds(report, name, "ok")
    assert_finds(report, "data", "skipped", "no --data")
    assert_finds(report, "nodes", "skipped", "no --nodes")
    assert "gym" not in report and "topology" not in report


def test_everything_that_is_wrong_is_reported_at_once(write):
    cfg = job(
        shard("math", replicas=0, options={"model": "???"}),
        shard("tools", actor_cpu=2, port_range_low=2000, port_range_high=2100),
        spinup_timeout=5,
        external_service_readiness=readiness(10),
        required_env=["UNSET_KEY"],
        max_restarts="${oc.env:UNSET_COUNT}",
    )
    report = sg.preflight(
        write("r.json", json.dumps(cfg)), data=[{"task_source": "chess"}], nodes=[{"cpus": 1}]
    )
    assert_finds(report, "recipe", "fatal", "r.json: env.nemo_gym.max_restarts: .*UNSET_COUNT")
    assert_finds(report, "plan", "fatal", r"shards\[0\].replicas: must be a whole number")
    assert_finds(report, "plan", "fatal", "Did you mean 'actor_cpus'")
    assert_finds(report, "plan", "fatal", r"shards\[0\].options.model is still")
    assert_finds(report, "budget", "fatal", "5 s is shorter.*at least 10")
    assert_finds(report, "required_env", "fatal", "UNSET_KEY")
    assert [problem.path for problem in report.fatal][-3:] == ["data", "nodes", "ports"]
    assert len(report.fatal) == 9
    with pytest.raises(sg.ShardConfigError, match="9 problems"):
        report.raise_if_fatal()


@pytest.mark.parametrize(
    "cfg", [{}, {"shards": 3}, {"shards": [{}, {}]}, {"nemo_gym": []}, 7, job(shard("a"), shard("a"))]
)
def test_a_hopeless_config_fails_without_breaking_a_check(cfg):
    report = sg.preflight(cfg, data=[{}], nodes=[{"cpus": 8}])
    assert report["plan"].status == "fatal"
    assert "the check itself failed" not in str(report)


def test_a_config_that_holds_itself_is_reported():
    cfg = {}
    cfg["nemo_gym"] = {"again": cfg}
    assert_finds(sg.preflight(cfg), "plan", "fatal", "holds itself")


def test_a_recipe_with_no_gym_block_fails_only_if_it_asks_for_gym():
    assert_finds(sg.preflight({"policy": {}, "env": {}}), "plan", "warn", "no Gym block")
    assert_finds(sg.preflight({"policy": {}, "env": {"should_use_nemo_gym": True}}), "plan", "fatal")


def test_a_budget_that_equals_readiness_is_a_warning():
    equal = sg.preflight(job(spinup_timeout=60, external_service_readiness=readiness(60)))
    assert_finds(equal, "budget", "warn", "'math'.*nothing is left for boot")
    assert equal.ok
    assert_finds(
        sg.preflight(job(spinup_timeout=61, external_service_readiness=readiness(60))), "budget", "ok"
    )


def test_a_variable_that_is_set_passes(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "k")
    assert_finds(sg.preflight(job(required_env=["JUDGE_KEY"])), "required_env", "ok", "JUDGE_KEY")


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (job(spinup_timout=9), "env.nemo_gym.spinup_timout .*Did you mean 'spinup_timeout'"),
        (job(**{"Placement-Strategy": "PACK"}), "'placement_strategy'"),
        (job(rollout_timeout_seconds=9), "'rollout_timeout'"),
        (job(common_overides={"a": 1}), "'common_overrides'"),
        (job(replicas=2), "env.nemo_gym.replicas has no effect there"),
        (job(shard("math", overrides={"max_restart": 1})), "shard 'math'.*'max_restarts'"),
    ],
)
def test_a_misspelt_key_of_ours_is_noticed(cfg, message):
    assert_finds(sg.preflight(cfg), "keys", "warn", message)


@pytest.mark.nemo
def test_no_setting_of_gyms_is_taken_for_a_misspelt_key():
    listing = "from nemo_gym.global_config import NEMO_GYM_RESERVED_TOP_LEVEL_KEYS as k; print(*k)"
    keys = set(python("-c", listing).stdout.split()) - {"config_paths"}
    assert len(keys) > 30
    assert_finds(
        sg.preflight(job(**dict.fromkeys([*keys, "num_gpu_nodes", "policy_base_url"], 1))), "keys", "ok"
    )


def test_a_module_is_looked_for_without_being_imported(write, tmp_path, monkeypatch):
    write("my_envs/__init__.py", "raise SystemExit('imported')")
    write("my_envs/maths.py", "")
    monkeypatch.chdir(tmp_path)
    assert_finds(sg.preflight(job(shard("a", entrypoint="my_envs.maths:Env"))), "imports", "ok")
    assert_finds(
        sg.preflight(job(shard("a", entrypoint="my_envs.math:Env"))), "imports", "warn", "'my_envs.math'"
    )
    assert "my_envs" not in sys.modules


@pytest.mark.parametrize(
    ("limits", "level", "message"),
    [
        ((65535, 65535), "ok", "65535"),
        ((1024, 20000), "warn", "is 1024.*ulimit -n 20000"),
        ((1024, 4096), "warn", "hard limit is 4096"),
    ],
)
def test_the_open_file_limit(monkeypatch, limits, level, message):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    assert_finds(sg.preflight(job()), "open_files", level, message)


@pytest.mark.parametrize(
    ("low", "high", "ray_ports", "level", "message"),
    [
        (3000, 5999, None, "ok", "3000-5999"),
        (2999, 3100, None, "fatal", "2999-3100 of shard 'math' overlap those of Ray.*1200-2999"),
        (6000, 6379, None, "warn", "Ray's default GCS"),
        (8900, 9000, None, "warn", r"ephemeral range \(9000-65000\)"),
        (5000, 5999, range(5999, 6100), "fatal", r"Ray \(5999-6099\)"),
        (2000, 2100, {"workers": range(3000, 4000)}, "ok", ""),
    ],
)
def test_ports_against_rays_and_the_ephemeral_range(write, monkeypatch, low, high, ray_ports, level, message):
    monkeypatch.setattr(host, "EPHEMERAL_RANGE_FILE", write("range", "9000\t65000\n"))
    report = sg.preflight(job(port_range_low=low, port_range_high=high), ray_ports=ray_ports)
    assert_finds(report, "ports", level, message)


def test_an_unknown_ephemeral_range_is_said_to_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "EPHEMERAL_RANGE_FILE", tmp_path / "absent")
    assert_finds(sg.preflight(job()), "ports", "skipped", "ephemeral range is not known")


def test_more_replicas_than_ports_is_fatal():
    report = sg.preflight(
        job(gym_shard("a", replicas=3, port_range_low=5000, port_range_high=5001)),
        skip=["gym", "overlays", "gpu_servers", "ray_tasks"],
    )
    assert_finds(report, "ports", "fatal", "too few ports")


def test_start_up_logs_warnings_and_raises_what_is_fatal(caplog):
    with caplog.at_level(logging.WARNING):
        check_before_start(
            sg.parse_shard_plan(
                job(spinup_timout=9, spinup_timeout=5, external_service_readiness=readiness(5))
            )
        )
    assert [record.getMessage().partition(":")[0] for record in caplog.records] == ["budget", "keys"]
    with pytest.raises(sg.ShardConfigError, match="options.model is still"):
        check_before_start(sg.parse_shard_plan(job(shard("a", options={"model": "???"}))))


def test_a_users_start_up_check_sees_the_whole_recipe(write):
    recipe = {**job(), "logger": {"wandb": True}}
    register = sg.register_check("wandb", applies=lambda job: job.select("logger.wandb"), at_start=True)
    register(lambda job: fatal("No project."))
    try:
        for cfg in (recipe, write("r.json", json.dumps(recipe))):
            with pytest.raises(sg.ShardConfigError, match="wandb: No project"):
                check_before_start(sg.parse_shard_plan(cfg), cfg)
    finally:
        unregister_check("wandb")


def test_start_up_checks_load_neither_gym_nor_ray_nor_the_other_checks():
    script = (
        "import sys, shardgym as sg; from shardgym.checks.startup import check_before_start as check\n"
        "check(sg.parse_shard_plan({'shards': [{'name': 'a', 'config_paths': ['absent.yaml'], 'replicas': 1000}]}))\n"
        "heavy = ('ray', 'nemo_gym', 'gymnasium', 'omegaconf', 'shardgym.checks.rules.gym')\n"
        "print([m for m in sys.modules if m.startswith(heavy) or m.endswith(('.backend', '.offline'))])"
    )
    done = python("-c", script)
    assert done.stdout == "[]\n", done.stderr
