"""What a recipe means before anything starts."""

import copy
import importlib.metadata
import sys
from types import SimpleNamespace

import pytest

import shardgym as sg
from shardgym.integrations.nemo_rl import recipe, spinup_nemo_gym_actor
from shardgym.testing import FakeCluster
from tests.support import python
from tests.trainers.nemo_rl_checkout import write_checkout
from tests.trainers.nemo_rl_trainer import ByteTokenizer

BLOCK = {"config_paths": ["quiz.yaml"]}
GUESS = {"name": "guess", "backend": "python", "entrypoint": "shardgym.demo:GuessTheNumber"}


@pytest.fixture(autouse=True)
def outside_an_image(monkeypatch):
    for name in ("NRL_CONTAINER", "NEMO_GYM_VENV_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    write_checkout(tmp_path, gym_venv="/venvs/gym")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "nemo_rl"]:
        del sys.modules[name]


def test_importing_the_adapter_imports_no_trainer_and_no_torch():
    code = "import sys, shardgym.integrations.nemo_rl; print({'torch', 'nemo_rl', 'nemo_gym'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_defaults_are_those_of_nemo_rl():
    (shard,) = recipe.plan_of(BLOCK).shards
    assert shard.max_in_flight == 16_384
    assert shard.config == {
        **BLOCK,
        "policy_api_key": "dummy_key",
        "global_aiohttp_connector_limit_per_host": 16_384,
        "global_aiohttp_connector_limit": 65_536,
        "model_endpoint_readiness_timeout_seconds": 1800,
        "port_range_low": 5000,
        "port_range_high": 5999,
    }


def test_an_image_has_its_folders_and_the_recipe_wins(monkeypatch, write):
    (uv := write("bin/uv", '#!/bin/sh\necho "/opt/$1-$2"\n')).chmod(0o755)
    for name, value in {"PATH": uv.parent, "NRL_CONTAINER": 1, "NEMO_GYM_VENV_DIR": "/opt/venvs"}.items():
        monkeypatch.setenv(name, str(value))
    config = recipe.plan_of(BLOCK).shards[0].config
    assert (config["uv_cache_dir"], config["uv_venv_dir"]) == ("/opt/cache-dir", "/opt/venvs")
    own = {"uv_venv_dir": "/mine", "uv_cache_dir": "/too", "global_aiohttp_connector_limit": 8}
    assert recipe.plan_of(BLOCK | own).shards[0].config.items() >= own.items()
    uv.unlink()
    with pytest.raises(sg.ShardConfigError, match="NRL_CONTAINER is set, but `uv cache dir` failed"):
        recipe.plan_of(BLOCK)


def test_the_env_file_lies_beneath_the_recipe_and_gives_the_policy_no_key(checkout):
    file = checkout / "nemo_gym_env.yaml"
    file.write_text("policy_api_key: real\nsearch_key: ${oc.env:KEY}\njudge: {a: 1, b: 1}\n")
    quiz, guess = {"name": "quiz", **BLOCK, "overrides": {"judge": {"b": 2}}}, GUESS
    quiz, guess = (shard.config for shard in recipe.plan_of({"shards": [quiz, guess]}).shards)
    assert (quiz["policy_api_key"], quiz["search_key"]) == ("dummy_key", "${oc.env:KEY}")
    assert quiz["judge"] == {"a": 1, "b": 2}
    assert "search_key" not in guess
    file.write_text("# Nothing yet.\n")
    assert "judge" not in recipe.plan_of(BLOCK).shards[0].config


@pytest.mark.parametrize(
    ("keys", "has_gym", "expected"),
    [
        ({}, False, ("per_server", "/venvs/gym")),
        ({"server_venv": "current"}, False, ("/venvs/gym", "current")),
        ({"server_venv": "/mine"}, False, ("/mine", "current")),
        ({"gym_venv": "/mine"}, False, ("per_server", "/mine")),
        ({}, True, ("per_server", "current")),
    ],
)
def test_a_trainer_without_gym_takes_the_venv_that_nemo_rl_has_for_it(
    checkout, monkeypatch, keys, has_gym, expected
):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name] * has_gym)
    (shard,) = recipe.with_gym_venv(recipe.plan_of(BLOCK | keys)).shards
    assert (shard.server_venv, shard.setting("gym_venv")) == expected


def test_a_dry_run_needs_one_small_machine_and_no_service():
    gate = {"services": [{"name": "judge", "url": "http://judge:8000/health"}]}
    big = [{"name": name, **BLOCK, "replicas": 4, "actor_gpus": 2} for name in ("a", "b")]
    plan = recipe.plan_of({"shards": [*big, GUESS], "dry_run": True, "external_service_readiness": gate})
    cluster = FakeCluster([{"CPU": 1}])
    for name in "ab":
        cluster.host(name, agents=[name])
    with sg.build_sharded_gym_actors(plan, cluster=cluster) as gym:
        assert [status.name for status in gym.status()] == ["a/0", "b/0"]
        assert gym.dry_run and cluster.is_empty()


@pytest.mark.parametrize(
    ("keys", "arguments", "words"),
    [
        (
            {"tokenizer_config": {"name": "vlm"}},
            {},
            r"env.nemo_gym.tokenizer_config: .*is_vlm.*NeMo RL's own",
        ),
        ({}, {"tokenizer": SimpleNamespace(image_processor=1)}, "multimodal processor.*NeMo RL's own"),
        ({}, {"tokenizer": None}, "tokenizer: must be"),
        ({"thinking_tags": "<think>"}, {}, "env.nemo_gym.thinking_tags: must be a list"),
        ({"rollout_timeout": -1}, {}, "env.nemo_gym.rollout_timeout"),
        ({}, {"on_failure": {"timout": 0}}, "Did you mean 'timeout'"),
        ({}, {"retries": -1, "deadline": "soon"}, "(?s)deadline: must be.*retries: must be"),
        ({}, {"enable_router_replay": True, "routed_experts_dtype": "int4"}, "routed_experts_dtype"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_is_touched(keys, arguments, words):
    env = {"nemo_gym": BLOCK | keys}
    before = copy.deepcopy(env)
    with pytest.raises(sg.ShardConfigError, match=words):
        spinup_nemo_gym_actor(
            env, ["http://127.0.0.1:9/v1"], "m", **{"tokenizer": ByteTokenizer(), **arguments}
        )
    assert env == before


def test_it_starts_no_ray_of_its_own(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(sg.ShardSetupError, match="init_ray"):
        spinup_nemo_gym_actor({"nemo_gym": BLOCK}, ["http://127.0.0.1:9/v1"], "m", tokenizer=ByteTokenizer())
