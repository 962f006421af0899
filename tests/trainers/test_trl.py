"""TRL's own GRPOTrainer, on real Ray and real NeMo Gym."""

import json
import os
import runpy
import statistics

import pytest
import torch
from transformers.utils import get_json_schema

import shardgym as sg
from shardgym.integrations import trl
from tests import forked_workers
from tests.docs.snippets import SNIPPETS
from tests.gym_support import ScriptedPolicy, directed, gym_shard
from tests.support import ROOT, all_gone, eventually, family, footprint, live_groups
from tests.trainers.support import example, gym_from_test_venv
from tests.trainers.trl_envs import sleepy_item
from tests.trainers.trl_support import (
    LivePolicy,
    Watched,
    character_tokenizer,
    config,
    quiz_rows,
    random_model,
    teach,
    tokenizer_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are using '(rollout_func|environment_factory)'")
ENVS = ("Sleeper", "Guess")
NOWHERE = "http://127.0.0.1:1/v1"


def gym_row(server):
    return example(server) | {"task_source": f"{server}_simple_agent"}


@pytest.fixture(scope="module")
def gym():
    """At its end, no process is left."""
    before = set(family(os.getpid()))
    shards = [
        gym_shard("gym", "mcqa", "example_multi_step", "example_session_state_mgmt"),
        *(
            {"name": each, "backend": "python", "entrypoint": f"tests.trainers.trl_envs:{each}"}
            for each in ENVS
        ),
    ]
    cfg = gym_from_test_venv(*shards, placement_strategy="PACK", model_endpoint_readiness_timeout_seconds=0)
    with forked_workers.local_cluster([{"CPU": 6}]):
        with sg.build_sharded_gym_actors(cfg, base_urls=[NOWHERE], model_name="tiny") as gym:
            yield gym
            processes = footprint(gym)
        all_gone(processes)
        eventually(lambda: not live_groups())
    eventually(lambda: set(family(os.getpid())) <= before)


@pytest.fixture
def tokenizer():
    return character_tokenizer()


@pytest.fixture
def model(tokenizer):
    return random_model(tokenizer)


def assert_learns(trainer):
    trainer.train()
    rewards = trainer.logged("reward")
    assert statistics.mean(rewards[:3]) < 0.4 and statistics.mean(rewards[-3:]) > 0.6, rewards
    assert set(trainer.logged("shardgym/failures")) == {0}


def test_the_reward_rises_through_verify(gym, model, tokenizer, tmp_path):
    rows = trl.dataset(quiz_rows())
    args = config(tmp_path, max_steps=30)
    assert_learns(Watched(model, trl.reward_funcs(gym), args, rows, processing_class=tokenizer))


def test_the_reward_rises_through_rollouts(gym, model, tokenizer, tmp_path):
    with LivePolicy(model, tokenizer) as policy:
        gym.set_policy([policy.url])
        args = config(tmp_path, max_steps=30, temperature=0.9)
        rows = trl.dataset(quiz_rows())
        assert_learns(
            Watched(model, **trl.rollouts(gym), args=args, train_dataset=rows, processing_class=tokenizer)
        )
    assert {(body["temperature"], body["max_tokens"]) for body in policy.bodies} == {(0.9, 1)}


def one_group(rows):
    """A trainer whose batch is one group of these rows, so that its samples can differ."""

    class OneGroup(Watched):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(list(trl.dataset(rows)))

    def make(model, tokenizer, folder, length=1, **given):
        size = len(rows)
        args = config(
            folder, per_device_train_batch_size=size, num_generations=size, max_completion_length=length
        )
        trainer = OneGroup(
            model, args=args, train_dataset=trl.dataset(rows), processing_class=tokenizer, **given
        )
        trainer.train()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return trainer

    return make


def advantages_of(rewards):
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


def style(number, **others):
    return [each / 10 for each in number]


SLEEPY = [{"prompt": "a?", "number": number, "task_source": "Sleeper"} for number in range(5)]


@pytest.mark.parametrize("scorer", ["shard", "pool"])
def test_a_hung_sample_has_no_advantage_and_its_peers_do_not_notice(scorer, gym, model, tokenizer, tmp_path):
    with sg.WorkerPool(sleepy_item, timeout=60) as pool:
        functions = trl.reward_funcs(gym if scorer == "shard" else pool, style, timeout=2)
        trainer = one_group(SLEEPY)(model, tokenizer, tmp_path, reward_funcs=functions)
    advantages = trainer.batches[0]["advantages"].tolist()
    assert advantages.pop(3) == 0
    assert advantages == pytest.approx(advantages_of([0.0, 1.1, 0.2, 0.4]), abs=1e-5)
    assert trainer.logged("shardgym/failures/timeout") == [pytest.approx(0.2)]


def test_on_failure_scores_the_timeout(gym, model, tokenizer, tmp_path):
    functions = trl.reward_funcs(gym, style, timeout=2, on_failure={"timeout": -1})
    trainer = one_group(SLEEPY)(model, tokenizer, tmp_path, reward_funcs=functions)
    expected = advantages_of([0.0, 1.1, 0.2, -0.7, 0.4])
    assert trainer.batches[0]["advantages"].tolist() == pytest.approx(expected, abs=1e-5)


def get_reward(completions, **others):
    """Named as the function that TRL adds for environments."""
    return [0.5] * len(completions)


def test_a_reward_function_beside_ours_is_refused(gym, model, tokenizer, tmp_path):
    with pytest.raises(sg.ShardConfigError, match="Pass all through one call"):
        one_group(SLEEPY)(model, tokenizer, tmp_path, reward_funcs=[*trl.reward_funcs(gym), get_reward])


def test_a_reward_function_beside_episodes_is_refused(gym, tmp_path):
    tokenizer, factory = tokenizer_for([""]), trl.environment_factory(gym)
    with pytest.raises(sg.ShardConfigError, match="Pass all through one call"):
        one_group([{"hint": "a?", "task_source": "Guess"}] * 2)(
            random_model(tokenizer),
            tokenizer,
            tmp_path,
            reward_funcs=[get_reward],
            environment_factory=factory,
        )


def test_rollouts_with_tools_keep_their_tokens_and_a_retokenized_one_is_masked(gym, tmp_path, caplog):
    row = gym_row("example_multi_step")
    rows = [row, directed(row, "wrong"), directed(row, "retokenize"), directed(row, "status:400"), row]
    tokenizer = tokenizer_for([""])
    scored = []
    with ScriptedPolicy([row]) as policy:
        gym.set_policy([policy.url])
        arguments = trl.rollouts(gym, lambda completions, **others: scored.extend(completions) or [0.5] * 5)
        trainer = one_group(rows)(random_model(tokenizer), tokenizer, tmp_path, 999, **arguments)
    [batch] = trainer.batches
    right, wrong, _ = advantages_of([1, 0, 1])
    assert batch["advantages"].tolist() == pytest.approx([right, wrong, 0, 0, right], abs=1e-5)
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    written = bytes(batch["completion_ids"][0][trained[0]].tolist()).decode()
    read = bytes(batch["completion_ids"][0][batch["tool_mask"][0] == 0].tolist()).decode()
    assert written.count("extract_synonym_values-0") == 1 and written.endswith("Done.")
    assert '"synonym_value"' in read and '"synonym_value"' not in written
    assert [message["role"] for message in scored[0]] == ["assistant", "tool"] * 2 + ["assistant"]
    assert scored[0][-1]["content"] == tokenizer.decode(list(b"Done."))
    assert caplog.text.count("Set use_vllm=True") == 1
    assert not trained[2:4].any() and trainer.logged("shardgym/failures/error") == [pytest.approx(0.4)]


def test_a_batch_of_failures_changes_no_weight(gym, model, tokenizer, tmp_path):
    before = [parameter.clone() for parameter in model.parameters()]
    one_group([{"prompt": [{"role": "user", "content": "a?"}], "task_source": "nobody"}] * 2)(
        model, tokenizer, tmp_path, **trl.rollouts(gym)
    )
    assert all(map(torch.equal, before, model.parameters()))


def test_a_run_that_scores_nothing_is_ended(gym, model, tokenizer, tmp_path):
    rows = trl.dataset([row | {"task_source": "mcq"} for row in quiz_rows()])
    trainer = Watched(
        model, trl.reward_funcs(gym), config(tmp_path, max_steps=9), rows, processing_class=tokenizer
    )
    with pytest.raises(sg.OutcomeError, match="first 5 batches failed.*Did you mean 'mcqa'"):
        trainer.train()


@pytest.fixture(scope="module")
def counter():
    """A row that wants 3 added, and a model that has been taught to add 3 or 4."""
    row = gym_row("example_session_state_mgmt")

    def taught(factory):
        environment = factory()
        names = [name for name in dir(factory) if name.endswith(("counter", "value"))]
        tools = [get_json_schema(getattr(environment, name)) for name in names]
        plain = tokenizer_for([""])
        asked = row["responses_create_params"]["input"]
        prompt = plain.apply_chat_template(asked, tools, add_generation_prompt=True, tokenize=False)
        result = '\n<|im_start|>user\n<tool_response>\n{"success": true}\n</tool_response><|im_end|>\n'
        examples = []
        for count in (3, 4):
            call = json.dumps({"name": "increment_counter", "arguments": {"count": count}})
            turn = f"<tool_call>\n{call}\n</tool_call><|im_end|>"
            examples.append((prompt, f"{turn}{result}<|im_start|>assistant\nDone.<|im_end|>"))
        tokenizer = tokenizer_for([text for pair in examples for text in pair])
        model = random_model(tokenizer)
        teach(model, tokenizer, examples, steps=160)
        return model, tokenizer

    return row, taught


def test_it_takes_steps_on_episodes_with_a_real_tool_call(gym, counter, tmp_path):
    row, taught = counter
    factory = trl.environment_factory(gym, [row])
    model, tokenizer = taught(factory)
    args = config(
        tmp_path, per_device_train_batch_size=8, max_completion_length=100, max_steps=3, learning_rate=1e-4
    )
    rows = trl.dataset([row])
    trainer = Watched(
        model, args=args, train_dataset=rows, processing_class=tokenizer, environment_factory=factory
    )
    trainer.train()
    batch = trainer.batches[0]
    texts = tokenizer.batch_decode(batch["completion_ids"])
    added_three = ['{"count": 3}}' in text and '{"success": true}' in text for text in texts]
    assert [advantage > 0 for advantage in batch["advantages"]] == added_three and any(added_three), texts
    assert trainer.logged("rewards/episode/mean")[0] == statistics.mean(added_three)
    assert min(trainer.logged("tools/call_frequency")) > 0.5 and trainer.logged("grad_norm")[0] > 0
    assert trainer.logged("shardgym/failures") == [0, 0, 0]
    assert gym.metrics()["gym/episodes/open"] == 0


@pytest.mark.parametrize("scorers", [(), (style,), ("gym", style)], ids=["alone", "with_style", "weighted"])
def test_an_episodes_verifier_sees_the_final_answer_and_its_failure_masks_the_sample(scorers, gym, tmp_path):
    rows = [
        {"hint": hint, "number": n, "task_source": "Guess"} for n, hint in enumerate(["a?", "b?", "d?", "c?"])
    ]
    tokenizer = tokenizer_for([""])
    functions = trl.reward_funcs(*(gym if each == "gym" else each for each in scorers)) if scorers else None
    trainer = one_group(rows)(
        random_model(tokenizer),
        tokenizer,
        tmp_path,
        4,
        reward_funcs=functions,
        environment_factory=trl.environment_factory(gym),
    )
    rewards = [1.0, 1.1, 1.3] if scorers else [1.0] * 3
    advantages = trainer.batches[0]["advantages"].tolist()
    assert advantages.pop(2) == 0 and advantages == pytest.approx(advantages_of(rewards), abs=1e-4)
    assert trainer.logged("reward") == [pytest.approx(statistics.mean(rewards))]
    assert trainer.logged("shardgym/failures/error") == [0.25]
    assert "b?" in tokenizer.decode(trainer.batches[0]["prompt_ids"][1])


@pytest.fixture
def saved_model(tmp_path):
    tokenizer = tokenizer_for([""])
    for each in (tokenizer, random_model(tokenizer)):
        each.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_the_three_ways_of_the_docs(gym, saved_model, tmp_path):
    names = {
        "gym": gym,
        "rows": quiz_rows(),
        "model": saved_model,
        "args": config(tmp_path),
        "format_reward": style,
    }
    exec(SNIPPETS["trl-python-1"].text, names)
    assert names["trainer"].reward_func_names == ["episode"]


@pytest.mark.parametrize("name", ["README-python-2", "trl-python-2"])
def test_a_program_of_the_docs_trains(name, gym, saved_model, tmp_path, write, monkeypatch, capsys):
    write(
        "shards.yaml",
        "shards: [{name: Sleeper, backend: python, entrypoint: 'tests.trainers.trl_envs:Sleeper'}]",
    )
    write("train.jsonl", "\n".join(map(json.dumps, rows := [SLEEPY[1]] * 4)))
    monkeypatch.chdir(tmp_path)
    exec(
        SNIPPETS[name].text,
        {"rows": rows, "model": saved_model, "args": config(tmp_path), "GRPOTrainer": Watched},
    )
    assert "'rewards/gym/mean': '1'" in capsys.readouterr().out


def test_the_example_outlives_the_replica_that_it_kills(gym, saved_model, tmp_path, monkeypatch, capsys):
    chart = tmp_path / "curve.svg"
    arguments = ["--model", saved_model, "--server-venv", ROOT / ".venv-test", "--steps", 4, "--chart", chart]
    monkeypatch.setattr("sys.argv", ["train.py", *map(str, arguments)])
    assert runpy.run_path(str(ROOT / "examples/trl/train.py"))["main"]() == 0
    printed = capsys.readouterr().out
    assert "step   4" in printed and "Restarts: 1. Masked samples: 0." in printed
    assert "a replica is killed" in chart.read_text()
