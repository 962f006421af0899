"""Start-up on real NeMo Gym."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import shardgym as sg
from tests.backends.nemo_gym.test_run import listeners
from tests.envs import by_index
from tests.gym_support import POLICY_PATH, ScriptedPolicy, example_rows, gym_config, gym_shard, server_path
from tests.support import ROOT, eventually, family, live_groups

pytestmark = [pytest.mark.nemo, pytest.mark.usefixtures("ray_cluster")]

FAKE_UV = """#!/bin/bash
[ "$1" != cache ] || dirname "$0"
[ "$1" != venv ] || { mkdir -p "${@: -1}/bin" && touch "${@: -1}"/{built,bin/activate,bin/python}; }
"""
LOCAL_SERVER = """
import os, sys, time
from pathlib import Path
from nemo_gym.base_resources_server import SimpleResourcesServer

class Server(SimpleResourcesServer):
    ray_enabled = {ray}

    async def verify(self, body: dict):
        return body

{before}
Server.run_webserver()
"""


@pytest.fixture
def policy():
    with ScriptedPolicy(example_rows("mcqa")) as policy:
        yield {"base_urls": [policy.url], "model_name": "m"}


@pytest.fixture
def local_shard(tmp_path, monkeypatch):
    """Makes a shard of one server of the user's own, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def make(name, before="", ray=False, folder=None, **keys):
        home = tmp_path / "resources_servers" / (folder or name)
        home.mkdir(parents=True, exist_ok=True)
        (home / "app.py").write_text(LOCAL_SERVER.format(before=before, ray=ray))
        (home / "requirements.txt").write_text("pip\n")
        (home / f"{name}.yaml").write_text(
            f"{name}: {{resources_servers: {{{home.name}: {{entrypoint: app.py, domain: other}}}}}}"
        )
        return {
            "name": name,
            "config_paths": [f"resources_servers/{home.name}/{name}.yaml"],
            "actor_cpus": 1,
            **keys,
        }

    return make


def failed_start(cfg, **options):
    with pytest.raises(sg.ShardSetupError) as caught:
        sg.build_sharded_gym_actors(cfg, **options)
    assert not live_groups()
    return caught.value


def test_a_dangling_reference_names_the_entry_and_the_shard_that_has_it(policy):
    reference = {"type": "resources_servers", "name": "example_multi_step_resources_server"}
    overrides = {
        "mcqa_simple_agent": {"responses_api_agents": {"simple_agent": {"helpers": [reference]}}},
        "nowhere": {"resources_servers": {"no_such_folder": {"entrypoint": "app.py", "domain": "other"}}},
        "notes": "x" * 140_000,
    }
    broken = gym_shard("quiz", "mcqa", overrides=overrides, port_range_low=5000, port_range_high=5002)
    (failure,) = failed_start(gym_config(broken, gym_shard("tools", "example_multi_step")), **policy).failures
    assert (
        "mcqa_simple_agent.helpers[0] needs resources_servers/'example_multi_step_resources_server'"
        in failure.message
    )
    for text in ("Shard 'tools' has it", "no_such_folder", "Too few ports", "128 KiB"):
        assert text in failure.message
    assert "spinup_timeout" not in failure.message


def test_a_missing_model_name_and_a_missing_venv_say_what_to_pass(policy):
    nameless = failed_start(gym_config(gym_shard("quiz", "mcqa")), base_urls=policy["base_urls"])
    assert "Pass base_urls= and model_name=" in str(nameless)
    assert "/no/venv/bin/python" in str(
        failed_start(gym_config(gym_shard("quiz", "mcqa"), server_venv="/no/venv"))
    )


def test_a_dead_server_shows_its_exit_code_and_the_end_of_its_log(local_shard):
    shard = local_shard("dying", before="print('no licence'); sys.exit(9)", overrides={"empty": {}})
    (failure,) = failed_start(gym_config(shard)).failures
    assert failure.kind == "crashed"
    assert "Server dying exited with code 9" in failure.message and "no licence" in failure.message


def test_packed_replicas_get_disjoint_ports_and_a_stranger_never_counts_as_ready(
    local_shard, tmp_path, caplog
):
    # The servers wait before they bind, which gives the stranger its chance.
    before = f"Path('{tmp_path}', f'chosen-{{os.environ[\"SHARDGYM_REPLICA\"]}}').touch()\n"
    before += f"while not Path('{tmp_path}/go').exists(): time.sleep(0.05)"
    shard = local_shard("slow", before=before, replicas=2, port_range_low=5700, port_range_high=5719)
    strangers = []

    def intrude():
        eventually(lambda: len(list(tmp_path.glob("chosen-*"))) == 2, 100)
        strangers.extend(socket.create_server(("127.0.0.1", port)) for port in (5701, 5711))
        (tmp_path / "go").touch()

    threading.Thread(target=intrude).start()
    try:
        with (
            caplog.at_level(logging.WARNING),
            sg.build_sharded_gym_actors(gym_config(shard, placement_strategy="PACK")) as gym,
        ):
            first, second = gym.status()
            assert first.node_id == second.node_id
            assert [sorted(listeners(family(s.worker_pid))) for s in (first, second)] == [
                [5700, 5702],
                [5710, 5712],
            ]
    finally:
        for stranger in strangers:
            stranger.close()
    assert "another process took port" in caplog.text


def test_a_server_that_uses_ray_joins_our_cluster_and_must_be_left_a_cpu(local_shard, ray_cluster):
    shard = local_shard("tasks", ray=True)
    with sg.build_sharded_gym_actors(gym_config(shard)) as gym:
        assert f"address: {ray_cluster.address}" in Path(gym.status()[0].log_dir, "tasks.log").read_text()
    filler = {
        "name": "filler",
        "backend": "python",
        "entrypoint": "tests.envs:SyncEnv",
        "replicas": 2,
        "actor_cpus": 4,
    }
    assert "no CPU is left" in str(failed_start(gym_config({**shard, "actor_cpus": 4}, filler)))


def test_two_shards_build_one_venv_together_and_a_half_built_one_is_rebuilt(local_shard, tmp_path):
    cache = subprocess.check_output([sys.executable, "-m", "uv", "cache", "dir"], text=True).strip()
    runtime_env = {"env_vars": {"UV_OFFLINE": "1", "UV_CONSTRAINT": str(ROOT / "constraints.txt")}}
    shards = [local_shard(name, folder="both", runtime_env=runtime_env) for name in ("one", "two")]
    venv = tmp_path / "venvs/resources_servers/both/.venv"
    # What an interrupted build leaves: an interpreter and Gym's lock file, but no packages.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    venv.with_name(".venv.setup.lock").touch()
    keys = {"uv_venv_dir": str(tmp_path / "venvs"), "uv_cache_dir": cache, "skip_venv_if_present": True}
    with sg.build_sharded_gym_actors(gym_config(*shards, server_venv="per_server", **keys)) as gym:
        for status in gym.status():
            commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in family(status.worker_pid)]
            assert f"{venv}/bin/python\0app.py\0" in commands
        assert sum(os.path.exists(f"{s.log_dir}/{s.shard}.venv.log") for s in gym.status()) == 1


def test_a_dry_run_builds_the_venvs_from_the_gym_venv_and_says_so(local_shard, tmp_path, write, caplog):
    # A stand-in for uv: Gym's own command finds it beside the interpreter of `gym_venv`.
    (tools := tmp_path / "gym/bin").mkdir(parents=True)
    (tools / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (tools / "uv").write_text(FAKE_UV)
    for tool in tools.iterdir():
        tool.chmod(0o755)
    # Gym's users keep such settings in a file among the config paths, and an image's build has no policy.
    write("site.yaml", "dry_run: true\nserver_spinup_timeout_seconds: ${oc.env:UNSET_PATIENCE,7200}")
    paths = [POLICY_PATH, server_path("mcqa"), "site.yaml"]
    cfg = {"config_paths": paths, "gym_venv": str(tools.parent), "uv_venv_dir": str(tmp_path / "venvs")}
    seen = []
    with sg.build_sharded_gym_actors(cfg, on_progress=seen.append) as gym:
        assert gym.dry_run and not live_groups()
        assert {status.state for status in seen} == {"starting", "stopped"}
        assert "The dry run is done" in caplog.text and "3 venvs are built" in caplog.text
        for server in (
            "resources_servers/mcqa",
            "responses_api_agents/simple_agent",
            "responses_api_models/vllm_model",
        ):
            venv = tmp_path / "venvs" / server / ".venv"
            assert (venv / "built").exists() and str(venv) in caplog.text
        with pytest.raises(sg.ClosedError, match="dry_run only builds"):
            gym.run_rollouts(example_rows("mcqa"))
        assert gym.catalogs["nemo_gym"].start_limits == {"server_spinup_timeout_seconds": 7200}
    absent = gym_config(local_shard("two"), server_venv=None, gym_venv="/absent")
    assert "gym_venv: there is no /absent/bin/python" in str(failed_start(absent))


def test_a_dry_run_ends_a_command_with_success_and_leaves_its_output_alone(cli, write, tmp_path, caplog):
    gate = {"services": [{"name": "judge", "url": "http://127.0.0.1:9/health"}], "timeout_seconds": 60}
    block = gym_config(gym_shard("quiz", "mcqa", replicas=9, actor_gpus=8), external_service_readiness=gate)
    recipe = write("recipe.json", json.dumps({"env": {"nemo_gym": block}}))
    rows = write("rows.jsonl", json.dumps(example_rows("mcqa")[0]))
    output = write("out.jsonl", "of an earlier run\n")
    dry = "++env.nemo_gym.dry_run=true"
    done = cli("run", recipe, dry, "--data", rows, "--output", output, "--overwrite")
    assert done.code == 0 and not done.out and "ready" not in done.err and not live_groups()
    assert "No row was run, and no output was written." in done.err
    assert [file.read_text() for file in tmp_path.glob("out.*")] == ["of an earlier run\n"]
    assert "The dry run is done" in caplog.text and "no venv to build" in caplog.text


def test_gyms_limit_lets_a_slow_unsharded_server_start_and_the_error_names_it(local_shard, monkeypatch):
    for module in ("budget", "parsing"):
        monkeypatch.setattr(f"shardgym.config.{module}.DEFAULT_SPINUP_SECONDS", 0.5)
    paths = local_shard("judge", before="time.sleep(0.5)")["config_paths"]
    block = {"config_paths": paths, "server_venv": "current"}
    error = str(failed_start({"env": {"nemo_gym": block}}))
    assert "within the start-up budget (0.5 s)" in error
    assert "Set env.nemo_gym.server_spinup_timeout_seconds above 0.5" in error
    with sg.build_sharded_gym_actors({**block, "server_spinup_timeout_seconds": 180}) as gym:
        (status,) = gym.status()
        assert status.state == "ready" and status.start_seconds > 0.5


def test_a_package_that_the_shared_venv_lacks_is_named_with_the_remedy():
    shard = {**gym_shard("puzzles"), "config_paths": [POLICY_PATH, server_path("reasoning_gym")]}
    (failure,) = failed_start(gym_config(shard)).failures
    last = failure.message.splitlines()[-1]
    assert last.startswith(f"reasoning_gym needs reasoning_gym, which {sys.executable} lacks.")
    assert "reasoning_gym/requirements.txt" in last and "server_venv: per_server" in last


def test_an_invalid_server_beside_a_sound_one_is_named_with_each_fault():
    (failure,) = failed_start(gym_config(gym_shard("quiz", "mcqa", "spartqa"))).failures
    first, *faults, remedy = failure.message.splitlines()
    assert first.endswith("the config of spartqa_simple_agent invalid.") and "config_paths" in remedy
    assert all(fault.startswith("  spartqa_simple_agent: ") for fault in faults)
    assert "datasets -> 0 -> license: Must be one of: 'Apache 2.0'" in faults[0]


def test_a_server_that_forking_does_not_suit_is_launched_as_gym_does(policy, caplog):
    overrides = {"policy_model": {"responses_api_models": {"vllm_model": {"num_workers": 2}}}}
    cfg = gym_config(gym_shard("quiz", "mcqa", overrides=overrides), server_venv=sys.prefix)
    with caplog.at_level(logging.WARNING), sg.build_sharded_gym_actors(cfg, **policy) as gym:
        assert [out.value["reward"] for out in by_index(gym.run_rollouts(example_rows("mcqa")))] == [1.0] * 5
    assert caplog.text.count("launching policy_model as Gym does") == 1
