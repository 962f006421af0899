"""The stream that the trainer reads, on a fake cluster."""

import asyncio
import contextlib
import json
import math

import pytest

import shardgym as sg
from shardgym.integrations.masking import FailureStreak, MaskingRule
from shardgym.integrations.nemo_rl.conversion import Converter
from shardgym.integrations.nemo_rl.samples import Samples
from shardgym.integrations.nemo_rl.streaming import Streams, groups_of
from shardgym.testing import crash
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
    turn,
)

RIGHT, WRONG = result_of(reward=1), result_of(reward=0.0)
FLAGGED = result_of(reward=0.25, mask_sample=True, instance_config={"mask_sample": True, "id": 7})


async def run(row):
    if row["result"] == "hang":
        await asyncio.Event().wait()
    if row["result"] == "crash":
        crash()
    if row["result"] == "raise":
        raise OSError("no sandbox")
    return row["result"]


def rows_of(*groups):
    rows = [
        {"_ng_task_index": task, "result": result} for task, group in enumerate(groups) for result in group
    ]
    return repeated(rows, 1)


class Trainer:
    def __init__(self, gym, streams):
        self.gym, self.streams = gym, streams

    def items(self, rows):
        async def read():
            return [item async for item in self.streams.run(rows, PREFIX)]

        return asyncio.run(read())

    def step(self, *groups):
        rows = rows_of(*groups)
        results, self.metrics = gathered(self.items(rows), rows)
        json.dumps([result["full_result"] for result in results], allow_nan=False)
        return results


@pytest.fixture
def start(cluster):
    def start(on_failure=None, masks_flagged=True, experts_dtype=None, give_up_after=None, **keys):
        cluster.host("quiz", run=run)
        convert = Converter(ByteTokenizer(), experts_dtype=experts_dtype)
        cfg = {"shards": [{"name": "quiz", "config_paths": ["quiz.yaml"]}], **keys}
        gym = stack.enter_context(sg.build_sharded_gym_actors(cfg, cluster=cluster, postprocess=convert))
        samples = Samples(convert, MaskingRule(on_failure), masks_flagged)
        return Trainer(gym, Streams(gym, samples, FailureStreak(give_up_after), {"timeout": 5}))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        ("hang", "timeout"),
        ("raise", "error"),
        (FLAGGED, "masked"),
        (result_of(reward=math.nan, ratio=math.inf), "masked"),
        (result_of(reward="high"), "error"),
        (result_of(turn("Why so?", "a"), turn("Why?", "b")), "error"),
        (result_of(turn("Why so?", "a", generation_log_probs=[math.nan])), "error"),
        (result_of(turn("Why so?", "")), "error"),
    ],
)
def test_a_failed_row_is_masked_has_its_peers_mean_and_leaves_their_baseline(start, bad, kind):
    trainer = start()
    results = trainer.step([bad, RIGHT, WRONG, RIGHT, WRONG], [result_of(turn("Other?", "a"))] * 5)
    assert rewards(results) == [0.5, 1.0, 0.0, 1.0, 0.0] + [1.0] * 5
    assert {type(reward) for reward in rewards(results)} == {float}
    assert (masks(results), kinds(results)) == ([True] + [False] * 9, [kind] + [None] * 9)
    assert baseline_groups(results) == [[0], [1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert [message["role"] for message in results[0]["message_log"]] == ["user", "assistant"]
    assert trained_tokens(results[0]) == 0
    assert isinstance(results[0]["full_result"]["response"]["output"], list)
    assert trainer.metrics["shardgym/failures"] == trainer.metrics[f"shardgym/failures/{kind}"] == 0.1


def test_failed_rows_are_not_compared_with_each_other_nor_with_those_of_another_call(start):
    trainer = start()
    results = trainer.step(["raise"] * 2) + trainer.step(["raise", RIGHT])
    assert (baseline_groups(results), rewards(results)) == ([[0], [1], [2], [3]], [0.0, 0.0, 1.0, 1.0])


def test_the_mean_of_equal_rewards_is_that_very_number(start):
    assert rewards(start().step([result_of(reward=0.1)] * 3 + ["raise"])) == [0.1] * 4


def test_good_rows_come_at_once_and_a_failed_one_when_its_group_is_through(start):
    order = [index for index, _, _ in start().items(rows_of(["raise", "hang", RIGHT]))]
    assert order == [2, 0, 1]


def test_rows_that_are_sent_again_keep_their_numbers(start):
    rows = rows_of([RIGHT] * 6)[3::2]
    assert rewards(gathered(start().items(rows), rows)[0]) == [1.0, 1.0]


def test_on_failure_scores_a_kind_and_the_row_counts_in_its_group(start):
    trainer = start(on_failure={"timeout": -1.0, "masked": 0.0})
    results = trainer.step(["hang", "raise", RIGHT, RIGHT, FLAGGED])
    assert (rewards(results), masks(results)) == ([-1, 0.25, 1, 1, 0], [False, True, False, False, False])
    assert baseline_groups(results) == [[0, 2, 3, 4], [1]]
    assert list(map(trained_tokens, results)) == [0, 0, 3, 3, 3]
    assert results[4]["full_result"]["instance_config"]["id"] == 7
    assert trainer.metrics["shardgym/failures/timeout"] == 0.2


def test_reward_components_keep_their_means_and_add_up(start):
    both = result_of(reward=3.0, reward_components={"right": 1.0, "style": 2.0})
    one = result_of(reward=1.0, reward_components={"right": 1.0})
    stale = {**FLAGGED, "reward_components": {"style": 0.25}}
    results = start(on_failure={"timeout": -1.0}).step(
        [both, one, "hang", stale], [both, RIGHT, "raise", "raise"]
    )
    parts = [result["full_result"].get("reward_components") for result in results]
    assert parts[2:4] == [{"right": -0.5, "style": -0.5}, {"right": 0.5, "style": 0.5}]
    assert (rewards(results)[3], rewards(results)[6], parts[6]) == (1.0, 2.0, None)


def test_a_recipe_that_trains_on_flagged_samples_still_trains_on_no_failure(start):
    judge_failed = {**FLAGGED, "failure_kind": "judge_failed"}
    results = start(masks_flagged=False).step([FLAGGED, judge_failed, "raise", {**FLAGGED, "reward": None}])
    assert kinds(results) == [None, "masked", "error", "masked"]
    assert list(map(trained_tokens, results)) == [3, 0, 0, 0]
    assert (rewards(results), baseline_groups(results)) == ([0.25] * 4, [[0], [1], [2], [3]])


def test_under_router_replay_a_failed_row_has_unknown_experts(start):
    trainer = start(experts_dtype="int16")
    trainer.step([result_of(turn("Q", "a", routed_experts=[[[1, 2, 3]]] * 2))])
    prompt, answer = trainer.step(["raise"])[0]["message_log"]
    assert prompt["routed_experts"].tolist() == [[[-1] * 3]] * len(prompt["token_ids"])
    assert (answer["routed_experts"].shape, answer["routed_experts"].dtype.name) == ((0, 1, 3), "int16")


def test_groups_are_runs_of_one_task_or_of_equal_rows():
    assert groups_of(repeated([{"q": 1}, {"q": 1}, {"q": 2}, {"q": 1}], 2)) == [
        range(4),
        range(4, 6),
        range(6, 8),
    ]
    assert groups_of(repeated([{"_ng_task_index": task} for task in (0, 1)], 2)) == [range(2), range(2, 4)]


def test_the_repeats_of_a_prompt_go_to_one_replica(start, monkeypatch):
    trainer, asked = start(), []
    monkeypatch.setattr(
        trainer.gym,
        "arun_rollouts",
        lambda rows, real=trainer.gym.arun_rollouts, **options: (
            asked.append(options) or real(rows, **options)
        ),
    )
    trainer.items(repeated([{"result": RIGHT}, {"result": RIGHT}, {"result": WRONG}], 4))
    assert asked == [{"group_size": 4, "timeout": 5}]


def test_a_restart_is_healthy_and_a_shard_that_was_given_up_ends_the_training(start, cluster):
    trainer = start(max_restarts=1)
    cluster.delay_start("quiz", seconds=100)
    cluster.kill_worker("quiz")
    cluster.advance(20)
    assert trainer.gym.status()[0].state == "restarting"
    asyncio.run(trainer.streams.check())
    cluster.advance(100)
    assert rewards(trainer.step([RIGHT])) == [1.0]
    cluster.kill_worker("quiz")
    cluster.advance(20)
    with pytest.raises(RuntimeError, match="Shard 'quiz' has no replica left"):
        trainer.step([RIGHT])


def test_a_crashed_row_is_masked(start):
    assert kinds(start().step(["crash"])) == ["crashed"]


def test_a_job_in_which_no_row_has_ever_worked_is_ended(start):
    no_tokens = [result_of(turn("Q", ""))] * 256
    served, never = start(), start()
    served.step([RIGHT], no_tokens)
    assert rewards(served.step([RIGHT])) == [1.0]
    never.step(no_tokens)
    with pytest.raises(RuntimeError, match="All 256 rows so far have failed.*vllm_model_for_training"):
        never.step([RIGHT])


def test_a_job_whose_rows_have_stopped_working_is_ended(start):
    trainer = start(give_up_after=1e-9)
    for step in ([RIGHT], ["raise"] * 255, [RIGHT], ["raise"] * 256):
        trainer.step(step)
    with pytest.raises(RuntimeError, match="last 256 samples have failed.*give_up_after.*no sandbox"):
        trainer.step([RIGHT])


def with_part(kind):
    return [
        {"_rowidx": 0, "responses_create_params": {"input": [{"role": "user", "content": [{"type": kind}]}]}}
    ]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([], "no rows"),
        ([{}], "Row 0 has no _rowidx"),
        (with_part("input_image"), "'input_image'.*NeMo RL's own"),
        (with_part("video_url"), "'video_url'.*NeMo RL's own"),
    ],
)
def test_rows_that_cannot_be_taken_are_refused_before_any_runs(start, rows, words):
    trainer = start()
    with pytest.raises(ValueError, match=words):
        trainer.items(rows)
    assert trainer.gym.metrics()["quiz/rows"] == 0
