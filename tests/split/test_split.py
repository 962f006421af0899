import json
import shutil
from collections import Counter

import pytest
import yaml

import shardgym as sg
from shardgym.backends.nemo_gym import offline
from shardgym.split import splitter
from tests.checks.configs import (
    MCQA,
    POLICY,
    agent,
    environment,
    gpu_judge,
    job,
    proxy,
    readiness,
    ref,
    resources,
)
from tests.config.real_recipes import MOPD, needs_real_recipes


@pytest.fixture
def recipe(write, tmp_path, monkeypatch):
    """Write Gym files, and an unsharded recipe that lists all whose names do not start with `_`."""
    monkeypatch.chdir(tmp_path)

    def recipe(files, **block):
        for name, entries in files.items():
            write(f"{name}.yaml", json.dumps(entries))
        paths = [POLICY, *(f"{name}.yaml" for name in files if name[0] != "_")]
        return write("recipe.yaml", json.dumps({"env": {"nemo_gym": {"config_paths": paths, **block}}}))

    return recipe


def shards_of(text):
    """Each shard's own files and overlays, and the block."""
    block = yaml.safe_load(text)["env"]["nemo_gym"]
    owned = [
        {*one["config_paths"], *one.get("inherited_overlays", ()), *one.get("overrides", ())} - {POLICY}
        for one in block["shards"]
    ]
    return sorted(map(sorted, owned)), block


def agents_of(path, overrides=()):
    resolved = offline.resolve_shards(sg.parse_shard_plan(sg.load_config(path, overrides)).shards)
    servers = [server for one in resolved.values() for server in one.inventory.servers.values()]
    return Counter(server.name for server in servers if server.type == "responses_api_agents")


@pytest.mark.nemo
def test_what_belongs_together_stays_together(cli, recipe, write):
    files = {
        "judged_a": environment("judged_a", judge=ref("judge")),
        "judged_b": environment("judged_b", judges=[ref("judge")]),
        "original": environment("original"),
        "copier": {"copy": {"_copy": "original"}, "copy_agent": agent("copy")},
        "setter": {**environment("setter"), "threshold": 3},
        "reader": environment("reader", least="${threshold}"),
        "renamed": {**environment("renamed"), "skip_verification": True},
        "boxed": {**environment("boxed"), "box": {"image": "small"}},
        "box_user": environment("box_user", sandbox="box"),
        "rewired": environment("rewired", judge=ref("judged_a", "resources_servers")),
        "_grader": {"grader": proxy()},
        "graded_a": {"config_paths": ["_grader.yaml"], **environment("graded_a", judge=ref("grader"))},
        "graded_b": environment("graded_b", judge=ref("grader")),
    }
    path = recipe(
        files,
        policy_model={"responses_api_models": {"vllm_model": {"num_workers": 2}}},
        judge=gpu_judge(),
        quiet_policy={"_copy": "policy_model"},
        new_name={"_inherit_from": "renamed_agent"},
        rewired=resources(judge=ref("quiet_policy")),
        twin="${copy:rewired_agent}",
        site={"region": "north"},
        external_service_readiness=readiness(2400),
        port_range_low=5000,
        port_range_high=5069,
    )
    done = cli("split", path, "--shards", 9)
    shards, block = shards_of(done.out)
    assert shards == [
        ["_grader.yaml", "graded_b.yaml"],
        ["box_user.yaml", "boxed.yaml"],
        ["copier.yaml", "original.yaml"],
        ["graded_a.yaml"],
        ["judge", "judged_a.yaml", "judged_b.yaml"],
        ["new_name", "renamed.yaml"],
        ["quiet_policy", "rewired", "rewired.yaml", "twin"],
        ["reader.yaml", "setter.yaml"],
    ]
    assert block["common_inherited_overlays"] == ["policy_model", "site"]
    assert sorted(block["allowed_duplicate_entries"]) == ["grader", "policy_model"]
    assert block["common_overrides"] == {"skip_verification": True}
    assert block["spinup_timeout"] == 4200
    assert done.code == 1 and "9 shards are out of reach: the most is 8" in done.err
    for tie in ("judge (claims GPUs)", "original", "threshold", "box"):
        assert f"tied by {tie}" in done.err
    report = sg.preflight(write("elsewhere/sharded.yaml", done.out))
    assert report.ok and report["overlays"].status == report["gpu_servers"].status == "ok", str(report)


@pytest.mark.nemo
def test_shards_are_balanced_by_servers_or_by_rows(cli, recipe, write):
    path = recipe({name: environment(name) for name in "abcd"})
    assert [len(files) for files in shards_of(cli("split", path, "--shards", 2).out)[0]] == [2, 2]
    rows = (
        ['{"task_source": "c"}'] * 7 + ['{"agent_ref": {"name": "a_agent"}}'] * 2 + ['{"task_source": "b"}']
    )
    done = cli("split", path, "--shards", 2, "--data", write("rows.jsonl", "\n".join(rows)))
    assert done.code == 0 and "70% of the rows" in done.out
    assert shards_of(done.out)[0] == [["a.yaml", "b.yaml"], ["c.yaml", "d.yaml"]]


@pytest.mark.nemo
def test_benchmarks_that_inherit_from_one_template_can_be_parted(cli, recipe):
    def heir(name):
        own = {"responses_api_agents": {"simple_agent": {"resources_server": {"name": name}}}}
        return {
            "config_paths": ["_base.yaml"],
            name: {"_inherit_from": "base"},
            f"{name}_agent": {"_inherit_from": "base_agent", **own},
        }

    done = cli("split", recipe({"_base": environment("base"), "a": heir("a"), "b": heir("b")}), "--shards", 2)
    assert done.code == 0 and shards_of(done.out)[0] == [["a.yaml"], ["b.yaml"]]


@pytest.mark.nemo
def test_a_template_that_would_come_back_as_a_server_stays_with_its_heirs(cli, recipe):
    files = {
        "base": {"one": resources(), "two": resources()},
        "a": {"a": {"_inherit_from": "one"}, "a_agent": agent("a")},
        "b": {"b": {"_inherit_from": "two"}, "b_agent": agent("b")},
        "c": environment("c"),
    }
    done = cli("split", recipe(files), "--shards", 3)
    assert shards_of(done.out)[0] == [["a.yaml", "b.yaml", "base.yaml"], ["c.yaml"]]
    assert done.code == 1 and "tied by one, two" in done.err


@pytest.mark.nemo
def test_the_file_that_ties_everything_to_the_policy_is_named(cli, recipe):
    tuning = {"policy_model": {"responses_api_models": {"vllm_model": {"num_workers": 2}}}}
    done = cli("split", recipe({"a": environment("a"), "b": {**environment("b"), **tuning}}), "--shards", 2)
    assert done.code == 1 and "policy_model cannot be shared, as b.yaml sets it" in done.err


@pytest.mark.nemo
def test_the_new_recipe_keeps_overrides_and_variables_and_can_be_moved(
    cli, recipe, write, tmp_path, monkeypatch
):
    monkeypatch.setenv("GYM_FILES", str(tmp_path))
    paths = [POLICY, "a.yaml", "${oc.env:GYM_FILES}/b.yaml"]
    path = recipe({"a": environment("a"), "b": environment("b")}, a=resources(x=1, y=2), config_paths=paths)
    path = write("jobs/whole.yaml", path.read_text())
    settings = "env.nemo_gym.a.resources_servers.mcqa"
    done = cli(
        "split", path, f"{settings}.x=5", f"~{settings}.y", "--shards=2", "--output", "jobs/sharded.yaml"
    )
    assert (done.code, done.out) == (0, "")
    assert "${oc.env:GYM_FILES}/b.yaml" in (tmp_path / "jobs/sharded.yaml").read_text()
    assert "exists already" in cli("split", path, "--shards=2", "--output", path).err
    shutil.move(tmp_path / "jobs", tmp_path / "moved")
    assert sg.parse_shard_plan(tmp_path / "moved/sharded.yaml").shards[0].config["a"] == resources(x=5)


@pytest.mark.nemo
def test_a_split_that_would_change_the_job_is_not_printed(cli, recipe, monkeypatch):
    find_pieces = splitter.find_pieces
    monkeypatch.setattr(
        splitter, "find_pieces", lambda *given: [p for p in find_pieces(*given) if p.name != "tuning.yaml"]
    )
    path = recipe({"a": environment("a"), "tuning": {"a": resources(strict=True)}, "b": environment("b")})
    done = cli("split", path, "--shards", 2)
    assert (done.code, done.out) == (1, "") and "a would get another strict" in done.err


@pytest.mark.nemo
def test_a_recipe_or_data_that_is_unsound_is_refused(cli, recipe, write):
    done = cli("split", recipe({"a": {"a_agent": agent("absent")}}), "--shards", 2)
    assert done.code == 2 and "a_agent.resources_server needs 'absent'" in done.err
    done = cli(
        "split",
        recipe({"a": environment("a")}),
        "--shards",
        1,
        "--data",
        write("rows.jsonl", '{"task_source": "z"}'),
    )
    assert done.code == 2 and "1 row has no home" in done.err


def test_what_cannot_be_split_is_refused(cli, write, monkeypatch):
    monkeypatch.setattr(offline, "missing_gym", lambda: "NeMo Gym is not installed.")
    monkeypatch.delenv("JUDGE_BASE_URL", raising=False)
    whole = write("whole.yaml", f"config_paths: [{MCQA}]")
    gated = """
        defaults: shardgym:hosted_judge
        env: {nemo_gym: {config_paths: [a], external_service_readiness: {services: ["${hosted_judge.service}"]}}}
    """
    for path, count, message in [
        (write("sharded.json", json.dumps(job())), 2, "env.nemo_gym.shards is set already"),
        (whole, 0, "1 or more"),
        (write("gated.yaml", gated), 2, "unset or empty: JUDGE_BASE_URL"),
        (write("odd.yaml", "{config_paths: [a], max_restarts: unset or empty}"), 2, "max_restarts: must be"),
        (whole, 2, "NeMo Gym is not installed"),
    ]:
        done = cli("split", path, "--shards", count)
        assert done.code == 2 and message in done.err


@pytest.mark.nemo
@needs_real_recipes
def test_the_largest_real_recipe_splits_into_four_that_pass_the_checks(cli, write):
    judges = {
        "safety_judge_model": "local_vllm_model",
        "nl2bash_judge_model": "local_vllm_model",
        "genrm_model": "genrm_model",
    }
    overrides = [
        f"env.nemo_gym.{name}.responses_api_models.{kind}.model=judge" for name, kind in judges.items()
    ]
    done = cli("split", MOPD, *overrides, "--shards", 4)
    sharded = write("sharded.yaml", done.out)
    report = sg.preflight(sharded, nodes=[{"count": 4, "cpus": 16}])
    assert done.code == 0 and report.ok and "4 shards" in str(report["plan"]), str(report)
    assert {
        report[name].status for name in ("gym", "overlays", "duplicates", "gpu_servers", "ray_tasks")
    } == {"ok"}
    before = agents_of(MOPD, overrides)
    assert len(before) == 42 and agents_of(sharded) == before
