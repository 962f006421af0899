"""NeMo RL's protocol, on real Ray and real NeMo Gym."""

import json
import os
import pickletools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

import shardgym as sg
from shardgym.integrations.nemo_rl import spinup_nemo_gym_actor
from tests import forked_workers
from tests.docs.snippets import SNIPPETS
from tests.gym_support import POLICY_PATH, ScriptedPolicy, directed, gym_shard, server_path
from tests.support import ROOT, all_gone, eventually, family, live_groups
from tests.trainers import support
from tests.trainers.nemo_rl_checkout import write_checkout
from tests.trainers.nemo_rl_trainer import (
    PREFIX,
    ByteTokenizer,
    baseline_groups,
    gathered,
    kinds,
    masks,
    repeated,
    result_of,
    rewards,
    trained_tokens,
)
from tests.trainers.support import gym_from_test_venv

ANSWERS = {"name": "answers", "backend": "python", "entrypoint": "tests.trainers.nemo_rl_trainer:Answers"}


def gym_venv():
    return Path(gym_from_test_venv()["server_venv"])


def example(server):
    return support.example(server) | {"agent_ref": {"name": f"{server}_simple_agent"}}


@pytest.fixture(scope="module")
def ray_address():
    with forked_workers.local_cluster([{"CPU": 4}]) as cluster:
        yield cluster.address


@pytest.fixture(scope="module")
def policy():
    with ScriptedPolicy([example("mcqa"), example("example_multi_step")]) as policy:
        yield policy


def spin_up(block, policy, **options):
    """With the arguments that NeMo RL passes."""
    return spinup_nemo_gym_actor(
        env_configs={"should_use_nemo_gym": True, "nemo_gym": block},
        base_urls=[policy.url, None],
        model_name="scripted",
        tokenizer=ByteTokenizer(),
        enable_router_replay=False,
        routed_experts_dtype="int16",
        use_fastokens=False,
        **options,
    )


def stream(actor, rows):
    return actor.run_rollouts.options(num_returns="streaming").remote(rows, PREFIX, False)


def read(references, rows):
    return gathered([ray.get(reference) for reference in references], rows)


def processes(actor):
    return [pid for replica in ray.get(actor.status.remote()) for pid in family(replica["pid"])]


def as_one_group(*rows):
    return repeated([row | {"_ng_task_index": 0} for row in rows], 1)


class TestShardedRecipe:
    @pytest.fixture(scope="class")
    @staticmethod
    def actor(ray_address, policy):
        shards = gym_shard("quiz", "mcqa"), gym_shard("tools", "example_multi_step")
        block = gym_from_test_venv(*shards, placement_strategy="PACK", invalid_tool_call_patterns=["[CALL]"])
        actor = spin_up(block, policy, on_failure={"unroutable": -1.0})
        yield actor
        pids = processes(actor)
        for _ in range(2):
            ray.get(actor.shutdown.remote())
        assert not live_groups()
        all_gone(pids)
        with pytest.raises(RuntimeError, match="have been shut down"):
            ray.get(actor.health_check.remote())

    def test_results_have_what_the_trainer_reads(self, actor):
        quiz = example("mcqa")
        rows = repeated([quiz, example("example_multi_step"), directed(quiz, "say:[CALL]</think>")], 2)
        results, metrics = read(stream(actor, rows), rows)
        assert (rewards(results), masks(results)) == ([1.0] * 4 + [0.0] * 2, [False] * 6)
        log = results[2]["message_log"]
        assert [message["role"] for message in log] == ["user", "assistant"] * 3
        assert {message["token_ids"].dtype for message in log} == {torch.int64}
        for message in log[1::2]:
            assert message["generation_logprobs"].dtype == torch.float32
            assert message["generation_logprobs"].tolist() == [-0.5] * len(message["token_ids"])
        last = results[2]["full_result"]["response"]["output"][-1]
        whole = bytes(torch.cat([message["token_ids"] for message in log]).tolist()).decode()
        assert (last["prompt_str"] + last["generation_str"], last["generation_str"]) == (whole, "Done.")
        answers = [results[index]["message_log"][-1] for index in (0, 4)]
        assert [(a["is_invalid_tool_call"], a["has_malformed_thinking"]) for a in answers] == [
            (False, False),
            (True, True),
        ]
        assert metrics[f"{PREFIX}/await_results"] > 0 == metrics["shardgym/failures"]

    def test_failed_rows_arrive_masked_and_out_of_their_peers_baseline(self, actor):
        tools = example("example_multi_step")
        rows = as_one_group(
            tools, *(directed(tools, fault) for fault in ("status:400", "wrong", "retokenize"))
        )
        rows.append({**tools, "agent_ref": {"name": "nobody"}, "_rowidx": 4})
        results, metrics = read(stream(actor, rows), rows)
        assert kinds(results) == [None, "error", None, "error", "unroutable"]
        assert (rewards(results), masks(results)) == ([1, 0.5, 0, 0.5, -1], [False, True, False, True, False])
        assert baseline_groups(results) == [[0, 2], [1], [3], [4]]
        assert "tokenized anew" in results[3]["full_result"]["shardgym_failure"]["message"]
        assert [message["token_ids"].dtype for message in results[1]["message_log"]] == [torch.int64] * 2
        assert (trained_tokens(results[1]), metrics["shardgym/failures/error"]) == (0, 0.4)
        # The trainer's workers may run in venvs without shardgym.
        names = {
            word for _, word, _ in pickletools.genops(ray.cloudpickle.dumps(results)) if isinstance(word, str)
        }
        assert not [name for name in names if name.startswith("shardgym.")]

    def test_cancelling_the_stream_ends_the_generations(self, actor, policy):
        references = stream(actor, repeated([directed(example("mcqa"), "hang")], 2))
        eventually(lambda: policy.hanging == 2)
        ray.cancel(references)
        eventually(lambda: policy.hanging == 0)

    def test_a_killed_shard_masks_its_running_rows_stays_healthy_and_serves_again(self, actor, policy):
        quiz = example("mcqa")
        rows = as_one_group(quiz, directed(quiz, "hang"))
        references = stream(actor, rows)
        first = next(references)
        eventually(lambda: policy.hanging == 1)
        replica = ray.get(actor.status.remote())[0]
        pids = family(replica["pid"])
        os.kill(replica["pid"], signal.SIGKILL)
        results, metrics = read([first, *references], rows)
        assert (kinds(results), rewards(results)) == ([None, "crashed"], [1.0, 1.0])
        assert metrics["shardgym/failures/crashed"] == 0.5
        ray.get(actor.health_check.remote())
        rows = repeated([quiz], 2)
        assert kinds(read(stream(actor, rows), rows)[0]) == [None, None]
        assert ray.get(actor.metrics.remote())["quiz/restarts"] == 1
        all_gone(pids)


def test_a_late_call_is_masked_and_killing_the_actor_ends_the_shards(ray_address, policy):
    actor = spin_up({"shards": [ANSWERS]}, policy, deadline=1e-9)
    rows = repeated([{"result": result_of()}], 2)
    assert kinds(read(stream(actor, rows), rows)[0]) == ["timeout"] * 2
    pids = processes(actor)
    ray.kill(actor)
    all_gone(pids)
    eventually(lambda: not live_groups())


def test_a_row_that_its_env_masks_arrives_with_its_peers_mean(ray_address, policy):
    actor = spin_up({"shards": [ANSWERS]}, policy)
    flagged = result_of(reward=0.25, mask_sample=True, instance_config={"mask_sample": True})
    rows = as_one_group(*({"result": each} for each in (flagged, result_of(), result_of(reward=0.0))))
    results, _ = read(stream(actor, rows), rows)
    ray.get(actor.shutdown.remote())
    assert (kinds(results), masks(results)) == (["masked", None, None], [True, False, False])
    assert (rewards(results), baseline_groups(results)) == ([0.5, 1, 0], [[0], [1, 2]])
    assert [message["role"] for message in results[0]["message_log"]] == ["user", "assistant"]


def test_a_failed_start_raises_our_own_error_in_the_driver(ray_address, policy):
    with pytest.raises(sg.ShardSetupError, match="CPU") as caught:
        spin_up({"shards": [{**ANSWERS, "actor_cpus": 64}]}, policy)
    assert caught.value.failures[0].kind == "placement"
    assert not live_groups()


@pytest.fixture
def image(tmp_path):
    """A folder of venvs that were built beforehand."""
    for server in (
        "responses_api_models/vllm_model",
        "responses_api_agents/simple_agent",
        "resources_servers/mcqa",
    ):
        (tmp_path / "venvs" / server).mkdir(parents=True)
        (tmp_path / "venvs" / server / ".venv").symlink_to(gym_venv())
    return tmp_path / "venvs"


UNSHARDED = {"config_paths": [POLICY_PATH, server_path("mcqa")], "skip_venv_if_present": True}


def test_a_dry_run_needs_no_policy_and_leaves_nothing_running(ray_address, image, tmp_path):
    (site := tmp_path / "site.yaml").write_text("dry_run: true")
    paths = [*UNSHARDED["config_paths"], str(site)]
    block = UNSHARDED | {"config_paths": paths, "gym_venv": str(gym_venv()), "uv_venv_dir": str(image)}
    actor = spinup_nemo_gym_actor(
        {"nemo_gym": block}, ["http://127.0.0.1:9/v1"], "m", tokenizer=ByteTokenizer()
    )
    assert not live_groups()
    with pytest.raises(RuntimeError, match="dry_run only builds the venvs"):
        ray.get(next(stream(actor, repeated([example("mcqa")], 1))))


TRAINER = """
import json, sys, time
import ray
from nemo_rl.algorithms import grpo
from tests.support import family
from tests.trainers.nemo_rl_trainer import PREFIX, ByteTokenizer

address, env, url, rows = json.loads(sys.argv[1])
ray.init(address, _node_ip_address="127.0.0.1", log_to_driver=False)
actor = grpo.spinup_nemo_gym_actor(env, [url], "scripted", tokenizer=ByteTokenizer())
((_, result, _),) = map(ray.get, actor.run_rollouts.options(num_returns="streaming").remote(rows, PREFIX))
(replica,) = ray.get(actor.status.remote())
print(json.dumps([result["full_result"], family(replica["pid"])]), flush=True)
time.sleep(200)
"""


def test_the_launcher_runs_an_unsharded_recipe_and_the_shards_end_with_the_driver(
    ray_address, policy, image, tmp_path
):
    write_checkout(tmp_path, gym_venv(), TRAINER)
    (tmp_path / "launch.py").write_text(SNIPPETS["nemo-rl-python-1"].text)
    (tmp_path / "nemo_gym_env.yaml").write_text(
        "policy_model: {responses_api_models: {vllm_model: {model: from-the-file}}}\n"
        "absent_judge: {responses_api_models: {vllm_model: {api_key: for-another-recipe}}}\n"
    )
    given = [ray_address, {"nemo_gym": UNSHARDED}, policy.url, repeated([example("mcqa")], 1)]
    env = {**os.environ, "NEMO_GYM_VENV_DIR": str(image), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "launch.py", json.dumps(given)]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as driver:
        try:
            result, pids = json.loads(driver.stdout.readline())
        finally:
            driver.kill()
    assert (result["reward"], result["response"]["model"]) == (1.0, "from-the-file")
    all_gone(pids)
    eventually(lambda: not live_groups())
