import json
import os
import sys
import venv

import psutil
import pytest

import shardgym as sg
from shardgym.backends.nemo_gym import offline
from shardgym.checks import NodeGroup
from tests.checks.configs import (
    CODE_GEN,
    MCQA,
    MULTI_STEP,
    agent,
    assert_finds,
    environment,
    gpu_judge,
    gym_shard,
    job,
    proxy,
    ref,
    resources,
)
from tests.support import python

SHARED = {"allowed_duplicate_entries": ["policy_model"]}


@pytest.mark.nemo
def test_a_sound_job_passes_and_leaves_no_trace(write, tmp_path):
    tuned = {
        "policy_model": {"responses_api_models": {"vllm_model": {"num_workers": 2}}},
        "mcqa": {"resources_servers": {"mcqa": {"grading_mode": "strict_single_letter_boxed"}}},
    }
    shards = gym_shard("quiz", MCQA), gym_shard("code", CODE_GEN, overrides={"judge": gpu_judge()})
    write("r.json", json.dumps(job(*shards, **SHARED, **tuned, common_inherited_overlays=list(tuned))))
    rows = [{"agent_ref": {"name": "mcqa_simple_agent"}}, {"task_source": "code_gen"}]
    write(
        "rows.jsonl",
        "\n".join(json.dumps(row | {"responses_create_params": {"input": "Hi"}}) for row in rows),
    )
    write("nodes.yaml", "- {count: 2, cpus: 9}")
    # Every Python process of the check loads this, and fails if it touches the network or loads Ray.
    write(
        "site/sitecustomize.py",
        """
        import os, sys
        def audit(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
                os._exit(70)
            if event == "import" and arguments[0] == "ray":
                os._exit(71)
        sys.addaudithook(audit)
        """,
    )
    env = {
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": "site",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    before = set(tmp_path.rglob("*"))
    done = python(
        "-m", "shardgym", "check", "r.json", "--data=rows.jsonl", "--nodes=nodes.yaml", cwd=tmp_path, env=env
    )
    assert done.returncode == 0 and done.stderr == "", done.stdout + done.stderr
    for line in (
        "gym: quiz has 3 servers",
        "overlays",
        "duplicates",
        "gpu_servers: one copy each of judge",
        "data: 2 rows",
        "ray_tasks: 2 CPUs left",
    ):
        assert f"\n✓ {line}" in done.stdout
    assert set(tmp_path.rglob("*")) == before


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """One report on many shards, each with a fault of its own."""
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "outer.yaml").write_text("config_paths: [inner_absent.yaml]")
    (folder / "broken.yaml").write_text("a: [1")
    absent = {"resources_servers": {"no_such_server": {"entrypoint": "app.py", "domain": "other"}}}
    faults = {
        "across": {"across_agent": agent("mcqa")},
        "in_list": environment("in_list", judges=[ref("policy_model"), ref("nobody")]),
        "no_folder": {"no_folder": absent},
        "same_port": {"one": resources(port=5901), "two": resources(port=5901)},
        "huge": environment("huge", prompt="x" * 130 * 1024),
        "no_model": {"unset_judge": gpu_judge(None)},
        "almost": {"almost": {"resources_servers": {"mcqa": {"entrypoint": "app.py", "domain": "nowhere"}}}},
        "open_value": environment("open_value", threshold="???"),
        "bad_copy": {"twin": {"_copy": "absent_original"}},
        "open_key": environment("open_key", engine="${search_engine}"),
        "open_variable": environment("open_variable", engine="${oc.env:UNSET_ENGINE}"),
    }
    paths = [
        MCQA.replace("mcqa.yaml", "mcqq.yaml"),
        "absent.yaml",
        str(folder / "outer.yaml"),
        str(folder / "broken.yaml"),
    ]
    shards = [gym_shard(name, overrides=overrides) for name, overrides in faults.items()]
    shards += [
        gym_shard("quiz", MCQA),
        gym_shard("paths", *paths),
        gym_shard("narrow", MULTI_STEP, replicas=2, port_range_low=7000, port_range_high=7005),
    ]
    return sg.preflight(job(*shards, **SHARED), data=[{"task_source": "mcqa"}])


@pytest.mark.nemo
@pytest.mark.parametrize(
    "message",
    [
        "shard 'paths': config path .*mcqq.yaml is not found.*Did you mean '.*/mcqa.yaml'",
        "shard 'paths': config path absent.yaml is not found",
        "outer.yaml pulls in a file that is missing.*inner_absent.yaml",
        "broken.yaml cannot be loaded: Malformed YAML",
        "across_agent.resources_server needs resources_servers/'mcqa'.*Shard 'quiz' has it",
        r"in_list.judges\[1\] needs responses_api_models/'nobody'",
        "there is no resources_servers/no_such_server/app.py",
        "one and two both set port 5901",
        "Too few ports: shard 'narrow' needs 4.*has 3",
        "shard 'huge' is 13. KiB.*128 KiB",
        r"unset_judge has model: null.*\+\+env.nemo_gym.unset_judge.responses_api_models.local_vllm_model.model=",
        "shard 'almost'.*domain",
        "shard 'open_value'.*open_value.resources_servers.mcqa.threshold",
        "shard 'bad_copy'.*absent_original",
        "shard 'open_key'.*Set search_engine in the Gym block",
        "shard 'open_variable'.*Export UNSET_ENGINE",
    ],
)
def test_each_fault_of_a_shard_is_found(faulty, message):
    assert_finds(faulty, "gym", "fatal", message)


@pytest.mark.nemo
def test_checks_that_need_every_shard_say_that_they_were_skipped(faulty):
    for name in ("data", "duplicates", "overlays", "ray_tasks"):
        assert_finds(faulty, name, "skipped", "'paths'.* not resolve")


@pytest.fixture(scope="module")
def clashing():
    both = {"judge": gpu_judge(), "grader": proxy()}
    tuning = {"resources_servers": {"code_gen": {"num_processes": 4}}}
    cfg = job(
        gym_shard("a", MCQA, overrides=both, inherited_overlays=["code_gen", "code_genn", "foo"]),
        gym_shard("b", MCQA, CODE_GEN, overrides=both),
        allowed_duplicate_entries=["policy_model", "judge", "mcqa"],
        code_gen=tuning,
        code_genn=tuning,
        foo={},
    )
    rows = [{"task_source": "code_gen"}, {"agent_ref": {"name": "math_agent"}}]
    return sg.preflight(cfg, nodes=[NodeGroup("n", 2, 8.5)], data=rows)


@pytest.mark.nemo
@pytest.mark.parametrize(
    ("name", "level", "message"),
    [
        ("duplicates", "fatal", "'mcqa' is hosted by shards 'a' and 'b'.*exactly one shard"),
        ("duplicates", "fatal", "'grader' is hosted .*allowed_duplicate_entries"),
        ("gpu_servers", "warn", "judge claims GPUs, and 2 replicas"),
        ("overlays", "fatal", "'code_gen' goes to shard 'a', but that server runs in shard 'b'"),
        ("overlays", "fatal", "env.nemo_gym.foo is an empty mapping"),
        ("ray_tasks", "fatal", "code_gen submits Ray tasks.*would hang"),
        ("data", "fatal", "1 row has no home, first at index 1.*'math_agent'"),
    ],
)
def test_each_fault_between_shards_is_found(clashing, name, level, message):
    assert_finds(clashing, name, level, message)


@pytest.mark.nemo
def test_an_overlay_for_no_server_is_a_warning(clashing):
    (warning,) = [found.message for found in clashing.warnings if found.path == "overlays"]
    assert "code_genn has no effect" in warning and "Did you mean 'code_gen'" in warning


@pytest.mark.nemo
def test_gym_is_still_asked_when_a_variable_is_unset(write):
    cfg = job(
        gym_shard("a", "${oc.env:UNSET_ROOT}/a.yaml", "absent.yaml"), uv_venv_dir="${oc.env:UNSET_CACHE}"
    )
    report = sg.preflight(write("r.json", json.dumps(cfg)))
    assert [problem.path for problem in report.fatal] == ["recipe", "recipe", "gym"]
    assert_finds(report, "gym", "fatal", "absent.yaml")


@pytest.mark.nemo
def test_a_shard_is_resolved_in_its_own_venv_and_environment(write, tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "missing_gym", lambda: "NeMo Gym is not installed.")
    write("root/mine.yaml", json.dumps(environment("mine")))
    own = gym_shard(
        "a", "mine.yaml", runtime_env={"env_vars": {"NEMO_GYM_EXTRA_ROOTS": str(tmp_path / "root")}}
    )
    assert_finds(sg.preflight(job(own, server_venv=sys.prefix)), "gym", "ok", "3 servers")


def test_a_venv_with_no_packages_at_all_is_told_to_lack_gym(tmp_path):
    venv.create(tmp_path, symlinks=True)
    report = sg.preflight(job(gym_shard("a"), server_venv=str(tmp_path)))
    assert_finds(report, "gym", "fatal", f"NeMo Gym is not installed for {tmp_path}")


def test_without_gym_its_checks_are_skipped_and_say_why(monkeypatch):
    monkeypatch.setattr(offline, "missing_gym", lambda: "NeMo Gym is not installed.")
    report = sg.preflight(
        job(gym_shard("a", MCQA), gym_shard("b")),
        data=[{"task_source": "mcqa"}],
        nodes=[{"cpus": 8, "count": 2}],
    )
    assert report.ok and report["nodes"].status == "ok"
    for name in ("gym", "overlays", "duplicates", "gpu_servers", "data", "ray_tasks"):
        assert_finds(report, name, "skipped", "NeMo Gym is not installed")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "server_venv: there is no"),
        ("echo no Gym here; exit 1", "no Gym here"),
        ("exec sleep 600", "did not resolve the config in"),
    ],
)
def test_a_bad_venv_is_fatal_and_leaves_no_process(write, tmp_path, monkeypatch, script, message):
    if script:
        write("venv/bin/python", f"#!/bin/sh\n{script}").chmod(0o755)
    if script and "sleep" in script:
        monkeypatch.setattr(offline, "IMPORT_SECONDS", 0.3)
        monkeypatch.setattr(offline, "_SECONDS_PER_SHARD", 0)
    before = set(psutil.Process(os.getpid()).children(recursive=True))
    assert_finds(
        sg.preflight(job(gym_shard("a"), server_venv=str(tmp_path / "venv"))), "gym", "fatal", message
    )
    assert set(psutil.Process(os.getpid()).children(recursive=True)) <= before


@pytest.mark.nemo
def test_a_server_that_submits_tasks_without_declaring_it_is_found(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("resources_servers/own/app.py", "import verify")
    write("resources_servers/own/verify.py", "score.remote(1)")
    write("resources_servers/own/requirements.txt", "")
    server = {"resources_servers": {"own": {"entrypoint": "app.py", "domain": "other"}}}
    report = sg.preflight(
        job(gym_shard("a", MCQA, overrides={"own": server})), nodes=[{"count": 1, "cpus": 8}]
    )
    assert_finds(report, "ray_tasks", "fatal", "own submits Ray tasks")


@pytest.mark.nemo
def test_settings_that_are_ignored_and_rows_that_would_be_unroutable_are_named():
    shard = gym_shard("quiz", MCQA, overrides=environment("picky", allowed_agents=["other"]))
    cfg = job(shard, num_repeats=4, interleave_repeats=False, agent_map={"old": "mcqa_simple_agnt"})
    report = sg.preflight(cfg, data=[{"agent_ref": {"name": "picky_agent"}}])
    for pattern in ("setting num_repeats has no effect", "rows for 'old'", "rows for 'picky_agent'"):
        assert_finds(report, "gym_settings", "warn", pattern)
    assert len(report["gym_settings"].findings) == 3
    assert_finds(report, "data", "fatal", "allowed_agents of 'picky' are")


@pytest.mark.nemo
def test_a_shard_with_no_policy_passes_and_one_whose_files_name_it_is_told_apart(write):
    named = str(write("policy.yaml", "policy_base_url: http://127.0.0.1:9/v1"))
    report = sg.preflight(job(gym_shard("quiz", MCQA), gym_shard("tools", MULTI_STEP, named), **SHARED))
    assert report.ok, str(report)
    assert_finds(
        report, "policy", "ok", "rollouts on quiz need base_urls at the start; verify and episodes do not"
    )
