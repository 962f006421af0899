import copy
import dataclasses
import json
import pickle

import pytest
import yaml
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.redaction import find_secrets

GATE = {
    "services": [{"name": "GENRM", "url": "http://judge/health", "expected_backends": 2}],
    "timeout_seconds": 10,
}
OVERLAY = {"resources_servers": {"math": {"limit": 1, "judge": {"name": "a", "keep": None}}}}


def shard(name="a", **keys):
    return {"name": name, "config_paths": [f"{name}.yaml"], **keys}


def problems(block):
    with pytest.raises(sg.ShardConfigError) as caught:
        sg.parse_shard_plan({"env": {"nemo_gym": block}})
    return {problem.path.removeprefix("env.nemo_gym."): problem.message for problem in caught.value.problems}


def test_defaults():
    plan = sg.parse_shard_plan({"shards": [shard(), {"name": "p", "backend": "python", "entrypoint": "m:C"}]})
    gym, python = plan.shards
    assert (plan.placement_strategy, plan.spinup_timeout, plan.placement_timeout) == (
        "STRICT_SPREAD",
        1800,
        180,
    )
    assert (gym.actor_cpus, gym.replicas, gym.nodes, gym.max_restarts, gym.rollout_timeout) == (
        8,
        1,
        "prefer_cpu",
        3,
        3600,
    )
    assert gym.config == {"config_paths": ["a.yaml"], "port_range_low": 5000, "port_range_high": 5999}
    assert (python.actor_cpus, python.routes) == (1, ("p",))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.spinup_timeout = 1


def test_an_unsharded_block_is_one_shard_with_one_cpu_and_a_budget_that_includes_its_gate():
    plan = sg.parse_shard_plan(
        {"config_paths": ["a.yaml"], "math": OVERLAY, "external_service_readiness": GATE}
    )
    (only,) = plan.shards
    assert (only.name, only.actor_cpus, plan.spinup_timeout) == ("nemo_gym", 1, 1810)
    assert only.config["math"] == OVERLAY


def test_every_form_of_config_gives_the_same_shards_and_is_left_unchanged(tmp_path):
    block = {"shards": [shard(overrides={"math": {"x": [1]}})], "math": OVERLAY}
    before = copy.deepcopy(block)
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"env": {"nemo_gym": block}}))
    (tmp_path / "a.json").write_text(json.dumps({"nemo_gym": block}))
    plan = sg.parse_shard_plan(block)
    for form in (
        {"nemo_gym": block},
        OmegaConf.create({"env": {"nemo_gym": block}}),
        tmp_path / "a.yaml",
        str(tmp_path / "a.json"),
        plan,
    ):
        assert sg.parse_shard_plan(form).shards[0].config == plan.shards[0].config
    plan.shards[0].config["math"]["x"].append(2)
    assert block == before


def test_omegaconf_resolves_the_block_against_the_recipe_and_nothing_else():
    recipe = {"n": 3, "broken": "${nowhere}", "env": {"nemo_gym": {"shards": [shard(replicas="${n}")]}}}
    assert sg.parse_shard_plan(OmegaConf.create(recipe)).shards[0].replicas == 3
    recipe["env"]["nemo_gym"]["x"] = "${nowhere}"
    with pytest.raises(sg.ShardConfigError, match="env.nemo_gym.x.*nowhere"):
        sg.parse_shard_plan(OmegaConf.create(recipe))


def test_layers_merge_in_order_and_only_gyms_keys_reach_gym():
    plan = sg.parse_shard_plan(
        {
            "shards": [
                shard(
                    "a",
                    inherited_overlays=["math"],
                    overrides={"math": {"resources_servers": {"math": {"limit": 3}}}, "debug": None},
                ),
                shard(
                    "b", replicas=2, overrides={"max_restarts": 9}, port_range_low=6000, port_range_high=6099
                ),
            ],
            "math": OVERLAY,
            "policy_model": {"responses_api_models": {}},
            "retracted": None,
            "config_paths": None,
            "common_inherited_overlays": ["policy_model"],
            "common_overrides": {"level": 2},
            "level": 1,
            "debug": True,
            "head_server": {"port": 1},
            "effort_levels": {"low": 1},
            "thinking_tags": ["<think>"],
            "max_restarts": 5,
            "nemo_gym_log_dir": "logs/",
        }
    )
    a, b = plan.shards
    shared = {"policy_model": {"responses_api_models": {}}, "level": 2, "head_server": {"port": 1}}
    math = {"resources_servers": {"math": {"limit": 3, "judge": {"name": "a", "keep": None}}}}
    ports = {"port_range_low": 5000, "port_range_high": 5999}
    assert a.config == {
        **shared,
        **ports,
        "math": math,
        "config_paths": ["a.yaml"],
        "nemo_gym_log_dir": "logs/a",
    }
    assert set(b.config) == {*shared, *ports, "debug", "config_paths", "nemo_gym_log_dir"}
    assert (a.max_restarts, b.max_restarts, b.config["port_range_low"]) == (5, 9, 6000)
    assert (a.log_dir(0), b.log_dir(1)) == ("logs/a", "logs/b/1")


def test_overlay_claims_are_exact_and_errors_list_the_inventory():
    block = {"math": OVERLAY, "code": OVERLAY, "idle": OVERLAY}
    block["shards"] = [
        shard("a", inherited_overlays=["math", "cod"]),
        shard("b", inherited_overlays=["math", "code"]),
    ]
    found = problems(block)
    assert "Did you mean 'code'" in found["shards[0].inherited_overlays"]
    assert "shards[0].inherited_overlays has already claimed" in found["shards[1].inherited_overlays"]
    assert "unclaimed" in found["idle"]
    assert all("math, code, idle" in message for message in found.values())


@pytest.mark.parametrize("value", [True, "5", float("inf"), float("nan"), 0, -1, [], 10**400])
def test_only_a_positive_number_is_one(value):
    keys = dict.fromkeys(["spinup_timeout", "placement_timeout", "rollout_timeout", "max_in_flight"], value)
    block = {"shards": [shard(actor_cpus=value, replicas=value)], **keys}
    assert set(problems(block)) == {*keys, "shards[0].actor_cpus", "shards[0].replicas"}


@pytest.mark.parametrize(
    ("block", "path", "text"),
    [
        ({"shards": []}, "shards", "non-empty list"),
        ({"shards": ["a"]}, "shards[0]", "mapping"),
        ({"shards": [shard()], "config_paths": []}, "config_paths", "beside shards"),
        ({"shards": [shard()], "placement_strategy": "pack"}, "placement_strategy", "STRICT_PACK"),
        ({"config_paths": ["a"], "spinup_timeout": 5}, "spinup_timeout", "together with shards"),
        ({"shard": [shard()]}, "config_paths", "'shard' misspelt"),
        ({"config_paths": "a.yaml"}, "config_paths", "list"),
        ({"shards": [shard()], "common_overrides": {"shards": [1]}}, "common_overrides.shards", "whole job"),
        (
            {"shards": [shard(overrides={"spinup_timeout": 1})]},
            "shards[0].overrides.spinup_timeout",
            "whole job",
        ),
        (
            {"shards": [shard(overrides={"max_restarts": -1})]},
            "shards[0].overrides.max_restarts",
            "0 or more",
        ),
        ({"shards": [shard(), shard()]}, "shards[1].name", "duplicate"),
        ({"shards": [shard("_a")]}, "shards[0].name", "letter or digit"),
        ({"shards": [shard("a\n")]}, "shards[0].name", "letter or digit"),
        ({"shards": [{"config_paths": ["a"]}]}, "shards[0].name", "required"),
        ({"shards": [{"name": "a"}]}, "shards[0].config_paths", "required"),
        ({"shards": [shard(replica=2)]}, "shards[0].replica", "Did you mean 'replicas'"),
        ({"shards": [shard(port_range_low=5000)]}, "shards[0].port_range_low", "both"),
        ({"shards": [shard(port_range_low=9, port_range_high=8)]}, "shards[0].port_range_low", "above"),
        ({"shards": [shard(port_range_low=9, port_range_high=70000)]}, "shards[0].port_range_high", "65535"),
        ({"shards": [shard(nodes="cpus")]}, "shards[0].nodes", "Did you mean 'cpu'"),
        ({"shards": [shard(nodes="cpu", actor_gpus=1)]}, "shards[0].nodes", "without a GPU"),
        ({"shards": [shard(actor_gpus=1.5)]}, "shards[0].actor_gpus", "whole number"),
        ({"shards": [shard(actor_memory="lots")]}, "shards[0].actor_memory", "4GiB"),
        ({"shards": [shard(backend="pyton")]}, "shards[0].backend", "Did you mean 'python'"),
        ({"shards": [shard(entrypoint="m:C")]}, "shards[0].entrypoint", "backend: python"),
        (
            {"shards": [{"name": "a", "backend": "python", "entrypoint": "m.C"}]},
            "shards[0].entrypoint",
            "pkg.mod:Class",
        ),
        (
            {"shards": [shard()], "cpu_pools": {"judge": {"num_workers": "two"}}},
            "cpu_pools.judge.num_workers",
            "integer",
        ),
        (
            {"shards": [shard()], "required_env": ["NO_SUCH_A", "NO_SUCH_B"]},
            "required_env",
            "NO_SUCH_A, NO_SUCH_B",
        ),
    ],
)
def test_each_rule_names_its_key(block, path, text):
    found = problems(block)
    assert list(found) == [path]
    assert text in found[path]


def test_a_budget_below_a_shards_merged_readiness_timeout_names_the_shard_and_the_minimum():
    slow = shard("slow", overrides={"external_service_readiness": {"timeout_seconds": 10}})
    block = {
        "shards": [shard(), slow],
        "spinup_timeout": 5,
        "external_service_readiness": {**GATE, "timeout_seconds": 5},
    }
    message = problems(block)["spinup_timeout"]
    assert "'slow'" in message and "'a'" not in message and "at least 10" in message
    assert (
        sg.parse_shard_plan({**block, "spinup_timeout": 10}).shards[1].readiness.services[0].name == "GENRM"
    )


def test_a_shard_can_drop_the_gate():
    shards = [shard("a"), shard("b", overrides={"external_service_readiness": None})]
    a, b = sg.parse_shard_plan({"shards": shards, "external_service_readiness": GATE}).shards
    assert a.readiness.timeout_seconds == 10 and b.readiness is None


def test_a_bad_gate_is_reported_once_however_many_shards_share_it():
    services = [{"name": "x", "url": "ftp://h"}, {"name": "x", "url": "http://h", "expected_backends": 0}]
    with pytest.raises(sg.ShardConfigError) as caught:
        sg.parse_shard_plan(
            {"shards": [shard("a"), shard("b")], "external_service_readiness": {"services": services}}
        )
    paths = [
        problem.path.removeprefix("external_service_readiness.services") for problem in caught.value.problems
    ]
    assert paths == ["[0].url", "[1].expected_backends", "[1].name"]


def test_errors_have_their_standard_bases_and_survive_pickling():
    with pytest.raises(ValueError) as caught:
        sg.parse_shard_plan({"shards": [shard(replicas=0, actor_cpus=0)]})
    again = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(again, sg.ShardGymError)
    assert (str(again), again.problems) == (str(caught.value), caught.value.problems)


def test_a_plans_repr_holds_no_secret():
    gate = {
        "services": [
            {"name": "x", "url": "http://u:hunter22@h", "headers": {"Authorization": "Bearer hunter22"}}
        ]
    }
    block = {"shards": [shard()], "policy_api_key": "hunter22", "external_service_readiness": gate}
    assert "hunter22" not in repr(sg.parse_shard_plan(block))


@pytest.mark.parametrize("key", ["sk-abcdefgh", "sk-abcdefgh" * 9])
def test_a_secret_in_the_wrong_place_is_not_shown(key, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key)
    service = {"name": "judge", "url": "http://judge/health", "headers": f"Bearer {key}"}
    with pytest.raises(sg.ShardConfigError, match="headers") as raised:
        sg.parse_shard_plan(
            {
                "config_paths": ["a.yaml"],
                "rollout_timeout": key,
                "external_service_readiness": {"services": [service]},
            }
        )
    assert "sk-abc" not in str(raised.value)


def test_the_name_of_a_column_is_no_secret():
    assert find_secrets({"PROMPT_KEY": "prompt", "input_key": "question", "judge_key": "sk-abcdefgh"}) == (
        "sk-abcdefgh",
    )


def test_numpy_numbers_are_numbers():
    import numpy as np

    block = {"config_paths": ["a.yaml"], "max_restarts": np.int64(2), "rollout_timeout": np.float32(1.5)}
    [spec] = sg.parse_shard_plan(block).shards
    assert json.dumps([spec.max_restarts, spec.rollout_timeout]) == "[2, 1.5]"
    with pytest.raises(sg.ShardConfigError):
        sg.parse_shard_plan({**block, "max_restarts": np.True_})
