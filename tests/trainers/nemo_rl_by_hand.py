"""NeMo RL's own rollout code on our actor. It is not on PyPI, so this runs by hand: see docs/nemo-rl.md."""

import asyncio
import copy
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import nemo_rl
import pytest
import ray
import torch
from nemo_rl.algorithms import grpo
from nemo_rl.algorithms.advantage_estimator import AdvEstimatorConfig, GRPOAdvantageEstimator
from nemo_rl.algorithms.single_controller_utils import setup
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.environments.nemo_gym import NemoGym
from nemo_rl.experience import payload, rollout_manager, rollouts
from nemo_rl.utils.config import load_config, register_omegaconf_resolvers
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.integrations.nemo_rl.conversion import Converter
from tests.docs.snippets import SNIPPETS
from tests.gym_support import ScriptedPolicy, directed, gym_shard
from tests.support import all_gone, family, live_groups
from tests.trainers.nemo_rl_trainer import ByteTokenizer, result_of, turn
from tests.trainers.support import gym_from_test_venv
from tests.trainers.test_nemo_rl import example

RECIPE = (
    Path(nemo_rl.__file__).resolve().parents[1]
    / "examples/nemo_gym/grpo_workplace_assistant_nemotron_nano_v2_9b.yaml"
)
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": None, "max_new_tokens": 512}
GENERATION = {**SAMPLING, "stop_strings": None, "stop_token_ids": None, "model_name": "scripted"}
QUIZ, TOOLS, OFFICE = map(example, ("mcqa", "example_multi_step", "workplace_assistant"))


class Tokenizer(ByteTokenizer):
    pad_token_id = 0


@pytest.fixture(scope="module")
def policy():
    with sg.local_cluster([{"CPU": 10}]), ScriptedPolicy([QUIZ, TOOLS]) as policy:
        yield policy


@pytest.fixture
def start(policy, monkeypatch):
    """Through the documented launcher and the single controller's set-up. The trainer's own shutdown ends it."""
    monkeypatch.setattr("runpy.run_path", lambda *given, **named: None)
    exec(SNIPPETS["nemo-rl-python-1"].text, {})
    assert grpo.spinup_nemo_gym_actor.func is setup.spinup_nemo_gym_actor.func
    envs = {}

    def start(env):
        config = SimpleNamespace(env=env, policy={"generation": GENERATION, "tokenizer": {}})
        envs["nemo_gym"], _ = setup._spinup_gym(config, [policy.url], Tokenizer())
        return envs

    yield start
    pids = [pid for replica in ray.get(envs["nemo_gym"].status.remote()) for pid in family(replica["pid"])]
    grpo.shutdown_environments(envs, envs)
    all_gone(pids)
    assert not live_groups()


def sharded():
    shards = gym_shard("quiz", "mcqa"), gym_shard("tools", "example_multi_step")
    return {"nemo_gym": gym_from_test_venv(*shards, rollout_timeout=8, placement_strategy="PACK")}


def arguments(envs, *groups):
    rows = [
        copy.deepcopy(row) | {"_ng_task_index": task} for task, group in enumerate(groups) for row in group
    ]
    return {
        "policy_generation": SimpleNamespace(cfg={"vllm_cfg": {"max_model_len": 100_000}}),
        "input_batch": BatchedDataDict(extra_env_info=rows, loss_multiplier=torch.ones(len(rows))),
        "tokenizer": Tokenizer(),
        "task_to_env": envs,
        "generation_config": GENERATION,
        "log_full_result_tables": True,
    }


def advantages(prompt_ids, rewards):
    estimator = GRPOAdvantageEstimator(AdvEstimatorConfig(), None)
    return estimator.compute_advantage(prompt_ids, rewards, torch.ones(len(rewards), 1)).flatten().tolist()


def alone(rewards):
    return advantages(torch.zeros(len(rewards), 1), torch.tensor(rewards))


def test_its_own_recipe_runs_as_it_is(start):
    register_omegaconf_resolvers()
    env = OmegaConf.to_container(load_config(str(RECIPE)), resolve=True)["env"]
    env["nemo_gym"]["server_venv"] = gym_from_test_venv()["server_venv"]
    result = rollouts.run_nemo_gym_rollout_sync(**arguments(start(env), [directed(OFFICE, "say:No.")] * 2))
    assert result.final_batch["mask_sample"].tolist() == [False] * 2
    assert result.rollout_metrics["gen_tokens_per_sample/mean"] == len("No.")


def test_each_loop_takes_failed_rows_and_a_killed_shard(start, policy):
    envs = start(sharded())
    faults = [directed(TOOLS, fault) for fault in ("hang", "status:400", "retokenize")]
    result = rollouts.run_nemo_gym_rollout_sync(**arguments(envs, [TOOLS] * 3 + faults + [QUIZ] * 6))
    assert result.final_batch["mask_sample"].tolist() == [False] * 3 + [True] * 3 + [False] * 6
    assert result.rollout_metrics["total_reward/mean"] == 1.0
    assert result.rollout_metrics["shardgym/failures"] == 0.25
    logs = result.final_batch["message_log"]
    grpo.add_grpo_token_loss_masks_and_generation_logprobs(logs)
    assert [sum(m["token_loss_mask"].sum() for m in log) > 0 for log in logs[2:4]] == [True, False]

    async def groups():
        given = arguments(envs, [QUIZ] * 2, [faults[1]] * 2, [TOOLS] * 2)
        stream = rollouts.run_async_nemo_gym_rollout(**given, num_generations=2)
        return {each.task_index: each.final_batch["mask_sample"].tolist() async for each in stream}

    os.kill(ray.get(envs["nemo_gym"].status.remote())[0]["pid"], signal.SIGKILL)
    assert asyncio.run(groups()) == {0: [False] * 2, 1: [True] * 2, 2: [False] * 2}
    assert ray.get(envs["nemo_gym"].metrics.remote())["quiz/restarts"] == 1

    controller = rollout_manager.AsyncNemoGymRolloutImpl(Tokenizer(), envs, 2, 100_000, 1, GENERATION)
    for row, is_trained in ((TOOLS, True), (faults[1], False)):
        record = asyncio.run(controller.run_rollout({"extra_env_info": row, "message_log": [], "idx": 0}))
        batch = payload.record_to_train_batch(record, pad_value_dict={"token_ids": 0})
        assert batch["token_mask"].any(dim=1).tolist() == [is_trained] * 2


def test_a_failed_row_does_not_move_its_peers_advantages(start):
    answers = {"name": "a", "backend": "python", "entrypoint": "tests.trainers.nemo_rl_trainer:Answers"}
    peers = [1.0] + [0.0] * 14
    results = [result_of(turn("Why so?", "")), *(result_of(reward=reward) for reward in peers)]
    rows = [{"responses_create_params": {}, "agent_ref": {"name": "a"}, "result": each} for each in results]
    result = rollouts.run_nemo_gym_rollout_sync(**arguments(start({"nemo_gym": {"shards": [answers]}}), rows))
    rewards = result.final_batch["total_reward"]
    assert advantages(result.input_ids, rewards) == pytest.approx([0.0, *alone(peers)])
    # With the peers' mean and their prompt, the right answer would count for far more.
    assert (round(alone(peers)[0]), round(alone(rewards.tolist())[1])) == (1, 58)


def test_the_messages_are_those_of_its_own_conversion(policy):
    cfg = gym_from_test_venv(gym_shard("gym", "mcqa", "example_multi_step"))
    rows = [TOOLS, QUIZ, directed(QUIZ, "say:<tool_call></think>")]
    with sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="scripted") as gym:
        results = {outcome.index: outcome.value for outcome in gym.run_rollouts(rows)}
    convert = NemoGym.__ray_actor_class__._postprocess_nemo_gym_to_nemo_rl_result

    def plain(messages):
        return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in m.items()} for m in messages]

    for index, row in enumerate(rows):
        ours = Converter(Tokenizer())(row, copy.deepcopy(results[index]))
        theirs = convert(SimpleNamespace(cfg={}), row, results[index], Tokenizer())
        assert plain(ours.messages) == plain(theirs["message_log"])
        assert ours.result["response"] == theirs["full_result"]["response"]
