"""verl's own reward loop, agent loop and replay buffer, with two reward actors."""

import contextlib
import gc
import json
import os

import datasets
import numpy as np
import pytest
import ray
import transfer_queue as tq
from huggingface_hub import snapshot_download
from verl import DataProto

import shardgym as sg
from shardgym.integrations import masking
from shardgym.integrations.verl import records
from tests import forked_workers
from tests.docs.snippets import SNIPPETS
from tests.support import all_gone, eventually, family, live_groups
from tests.trainers.support import SMALL_MODEL, gym_from_test_venv
from tests.trainers.verl_job import GROUP, Job, logprob, overrides_in, spelled

KWARGS = "reward.custom_reward_function.reward_kwargs"
# The page's command, with our scorer, and a pool that fits here.
POOL = [
    *overrides_in("verl-bash-1"),
    f"{KWARGS}.scorer='tests.trainers.verl_envs:compute_score'",
    f"{KWARGS}.workers=2",
    f"{KWARGS}.timeout=3",
]
EPISODES = overrides_in("verl-bash-3")
OUR_SAMPLER = overrides_in("verl-bash-4")


def ours(prefix="shardgym-"):
    return [group for group in live_groups() if group["name"].startswith(prefix)]


def holders():
    return [ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith("shardgym-verl")]


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(function), timeout=60)


def processes_of(holder):
    def pids(holder):
        held = holder.take()
        statuses = [] if isinstance(held, Exception) else held.status()
        return [os.getpid(), *(getattr(status, "host_pid", status.pid) for status in statuses)]

    return [pid for root in inside(holder, pids) for pid in family(root)]


@pytest.fixture(scope="module")
def running_job(tmp_path_factory):
    """Its end is a test too: with verl's actors goes all that they have started."""
    model = snapshot_download(SMALL_MODEL, allow_patterns=["*config.json", "*token*.json"])
    folder = tmp_path_factory.mktemp("verl")
    before = set(family(os.getpid()))
    with (
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        forked_workers.local_cluster([{"CPU": 16}]),
    ):
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
        job = Job(model, folder)
        yield job
        started = [pid for holder in holders() for pid in processes_of(holder)]
        job.end()
        all_gone(started)
        eventually(lambda: not holders())
    eventually(lambda: set(family(os.getpid())) <= before)


@pytest.fixture
def job(running_job):
    yield running_job
    running_job.clear_queue()


def questions(*cues):
    return [
        {
            "data_source": "quiz",
            "prompt": [{"role": "user", "content": cue}],
            "reward_model": {"ground_truth": "yes"},
            "extra_info": {"index": index},
        }
        for index, cue in enumerate(cues)
    ]


def column(samples, field):
    return {text: sample[field] for text, sample in samples.items()}


def test_a_hung_and_a_crashed_sample_leave_the_batch_and_both_actors_use_one_pool(job):
    scripts = {"Q1": ["yes 1", "no 1", "hang", "yes 2"], "Q2": ["crash", "yes 3", "no 2", "no 3"]}
    scripts |= {f"Q{n}": [f"no {n}.{k}" for k in range(GROUP)] for n in range(3, 9)}
    job.configure(POOL, scripts, questions(*scripts))
    samples, _ = job.step()

    advantages = column(samples, "advantage")
    assert len(samples) == 30
    assert [advantages[text] for text in ("yes 1", "yes 2", "no 1")] == pytest.approx([1 / 3, 1 / 3, -2 / 3])
    assert [advantages[text] for text in ("yes 3", "no 2", "no 3")] == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    assert samples["yes 1"]["extra"].keys() == {"score", "acc", "host"}
    [pool] = ours("shardgym-pool")
    assert len(pool["bundles"]) == 2

    def has_a_copy(actor):
        return any(type(each) is sg.WorkerPool for each in gc.get_objects())

    assert all(inside(actor, has_a_copy) for actor in job.rewards.reward_loop_workers)


def test_our_sampler_counts_failures_by_kind_and_leaves_out_a_lone_survivor(job):
    scripts = {"Q1": ["yes alone", "crash", "crash", "crash"], "Q2": ["yes", "no", "hang", "no too"]}
    scripts = {cue: ["yes"] * GROUP + samples for cue, samples in scripts.items()}
    job.configure([*POOL, *OUR_SAMPLER, f"+{KWARGS}.on_failure={{timeout:-1}}"], scripts, questions(*scripts))
    assert not any(job.step()[1].values())
    samples, metrics = job.step()

    assert column(samples, "advantage") == {"yes": 1, "no": 0, "no too": 0, "hang": -1}
    assert samples["hang"]["extra"] == {"score": -1, "acc": 0, "host": None, "failures/timeout": 1}
    assert samples["yes"]["extra"].keys() == samples["hang"]["extra"].keys()
    assert {key: count for key, count in metrics.items() if count} == {
        "training/failures": 4,
        "training/failures/crashed": 3,
        "training/failures/timeout": 1,
        "training/lone_survivors": 1,
    }
    assert not any(tq.kv_list().values())


def test_validation_counts_a_masked_sample_as_wrong_and_its_kind_comes_with_the_next_step(job):
    scripts = {"Q1": ["yes", *["yes", "no"] * 2], "Q2": ["crash", *["yes", "no"] * 2]}
    job.configure([*POOL, *OUR_SAMPLER], scripts, questions(*scripts))
    metrics = job.trainer._validate()
    assert metrics["val-core/quiz/acc/mean@1"] == 0.5
    assert metrics["val-aux/quiz/acc_success_only/mean@1"] == metrics["val-aux/quiz/reward/mean@1"] == 1

    _, metrics = job.step()
    assert (metrics["validation/failures/crashed"], metrics["training/failures"]) == (1, 0)


@pytest.mark.parametrize(
    ("setting", "first_group", "metric"),
    [
        ("trainer.v1.trainer_mode=colocate_async", ["yes", "no", "no", "crash"], "rollout_failure"),
        ("trainer.v1.sampler.sync_refill_failed_groups=true", ["crash"] * GROUP, "rollout_failure"),
        ("algorithm.filter_groups={enable:true,metric:acc}", ["no"] * GROUP, "filter_groups"),
    ],
)
def test_our_sampler_draws_another_prompt_where_verls_would(job, setting, first_group, metric):
    scripts = {"Q1": first_group, "Q2": ["yes 2", "no 2"] * 2, "Q3": ["yes 2", "no 2"] * 2}
    job.configure([*POOL, *OUR_SAMPLER, setting], scripts, questions(*scripts), prompts=1)
    samples, metrics = job.step()
    assert column(samples, "advantage") == {"yes 2": 0.5, "no 2": -0.5}
    assert metrics[f"training/{metric}/evicted_samples"] == 1
    assert metrics["training/failures/crashed"] == first_group.count("crash")


def test_our_sampler_ends_a_run_in_which_no_group_is_whole(job, monkeypatch):
    monkeypatch.setattr(masking, "_GIVE_UP_FAILURES", 3)
    settings = [
        "trainer.v1.trainer_mode=colocate_async",
        "+trainer.v1.sampler.sampler_kwargs.give_up_after=0.001",
    ]
    broken = ["yes", "no", "no", "raise"]
    scripts = {"Q": broken * 2 + ["yes"] * GROUP + broken * 20}
    job.configure([*POOL, *OUR_SAMPLER, *settings], scripts, questions("Q"))
    assert job.step()[1]["training/failures/error"] == 2
    with pytest.raises(sg.ShardGymError, match="last 3 groups have failed.*give_up_after.*no answer"):
        job.step()


def test_the_legacy_trainer_is_told_at_the_first_call_what_to_change(job):
    def batch_of(*texts):
        ids = job.tokenizer(list(texts), padding=True, padding_side="right", return_tensors="pt")
        tensors = {"prompts": ids.input_ids[:, :0], "responses": ids.input_ids}
        columns = {
            key: np.array([questions("Q")[0][key] for _ in texts]) for key in ("data_source", "reward_model")
        }
        return DataProto.from_dict(tensors | {"attention_mask": ids.attention_mask}, columns)

    job.configure([*POOL, "trainer.use_v1=false"], {"Q": []}, questions("Q"))
    with pytest.raises(sg.ShardConfigError, match="cannot drop a sample.*Set trainer.use_v1=true"):
        job.rewards.compute_rm_score(batch_of("yes", "no"))

    every_kind = "{timeout:0,error:0,crashed:-1,memory:0,unroutable:0,masked:0,cancelled:0}"
    job.configure([*POOL, "trainer.use_v1=false", f"+{KWARGS}.on_failure={every_kind}"], {"Q": []})
    scored = job.rewards.compute_rm_score(batch_of("crash", "crash", "yes", "no"))
    assert scored.batch["rm_scores"].sum(dim=1).tolist() == [-1, -1, 1, 0]
    assert scored.non_tensor_batch["failures/crashed"].tolist() == [1, 1, 0, 0]
    assert "host" in scored.non_tensor_batch

    job.configure([*POOL, "trainer.use_v1=false", "reward.reward_manager.name=rate_limited"], {"Q": []})
    with pytest.raises(ray.exceptions.RayError, match="Set reward.reward_manager.name=naive"):
        job.rewards.compute_rm_score(batch_of("yes", "no"))


@pytest.fixture
def gym_recipe(job):
    recipe = SNIPPETS["verl-yaml-1"].text.replace("/opt/gym-venv", gym_from_test_venv()["server_venv"])
    (job.folder / "gym.yaml").write_text(recipe)
    (job.folder / "loops.yaml").write_text(SNIPPETS["verl-yaml-2"].text)


def test_nemo_gym_verifies_samples_that_have_been_through_parquet(job, gym_recipe):
    exec(SNIPPETS["verl-python-1"].text, {})
    job.configure(
        overrides_in("verl-bash-2"), {"2+2?": [r"\boxed{A}", r"\boxed{B}", "Four.", r"So \boxed{A}"]}
    )
    samples, _ = job.step()
    assert column(samples, "reward") == {r"\boxed{A}": 1, r"\boxed{B}": 0, "Four.": 0, r"So \boxed{A}": 1}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_a_nemo_gym_episode_runs_its_tools_and_is_verified_on_the_same_shards(job, gym_recipe):
    count = {
        "type": "object",
        "properties": {"count": {"anyOf": [{"type": "integer"}]}},
        "required": ["count"],
    }
    tools = [{"type": "function", "name": "increment_counter", "parameters": count, "strict": False}]
    row = {
        "responses_create_params": {"input": "Add 3.", "tools": tools},
        "agent_ref": {"name": "example_session_state_mgmt_simple_agent"},
        "initial_count": 4,
        "expected_count": 7,
    }
    scripts = [
        [call("increment_counter", count=1) + call("increment_counter", count=2), "Both."],
        [call("increment_counter", count="many"), call("increment_counter", count=3), "Mended."],
        [call("verify"), "Unknown."],
        ["Idle."],
    ]
    job.configure(EPISODES, {"Add 3.": scripts}, records([row]))
    samples, _ = job.step()

    both, mended, unknown, idle = (samples["".join(turns)] for turns in scripts)
    assert [sample["reward"] for sample in (both, mended, unknown, idle)] == [1, 1, 0, 0]
    assert job.tokenizer.decode(both["responses"]).count('tool\n{"success": true}') == 2
    assert "valid integer" in job.tokenizer.decode(mended["responses"])
    assert "There is no tool 'verify'" in job.tokenizer.decode(unknown["responses"])
    assert sum(len(group["bundles"]) for group in ours("shardgym-shards")) == 1


@pytest.fixture
def tally(job):
    """Configures episodes of `Tally`, and sees that all were closed."""
    shard = {"name": "tally", "backend": "python", "entrypoint": "tests.trainers.verl_envs:Tally"}
    shard |= {"options": {"folder": str(job.folder)}, "actor_cpus": 1}
    (job.folder / "tally.json").write_text(json.dumps({"shards": [shard]}))

    def configure(scripts, *overrides, broken=(), **keys):
        entry = {
            "name": "episode",
            "_target_": "shardgym.integrations.verl.EpisodeLoop",
            "recipe": "tally.json",
        }
        (job.folder / "loops.yaml").write_text(json.dumps([entry | keys]))
        rows = [{"prompt": cue, "broken": cue in broken} for cue in scripts]
        job.configure([*EPISODES, *overrides], scripts, records(rows))

    yield configure
    eventually(lambda: not list(job.folder.glob("open-*")))


def test_an_episode_of_two_turns_keeps_its_tokens_and_failed_ones_leave_the_batch(job, tally):
    turns = ["1 to begin with", "2 and then stop"]
    tally({"Q1": [turns, ["1 stop"], ["1", "hang"], ["1", "abort"]]}, *OUR_SAMPLER, timeout=3)
    samples, metrics = job.step()

    assert column(samples, "advantage") == {"".join(turns): 1, "1 stop": -1}
    assert metrics["training/failures/timeout"] == metrics["training/failures/cancelled"] == 1
    sample, tokenizer = samples["".join(turns)], job.tokenizer
    first, second = (spelled(tokenizer, text) for text in turns)
    assert first[:-1] != tokenizer.encode(turns[0])
    heard = tokenizer.encode("<|im_start|>user\nHeard 1 to begin with.<|im_end|>\n<|im_start|>assistant\n")
    assert sample["responses"] == first + heard + second
    assert sample["response_mask"] == [1] * len(first) + [0] * len(heard) + [1] * len(second)
    assert sample["rollout_log_probs"] == [*map(logprob, first), *[0] * len(heard), *map(logprob, second)]
    assert sample["prompts"] + first + heard in job.prompts_seen()
    assert "Say a number." in tokenizer.decode(sample["prompts"])
    assert (sample["reward"], sample["tag"]["min_global_steps"], sample["tag"]["max_global_steps"]) == (
        3,
        0,
        1,
    )


def test_an_episode_ends_at_verls_limits_and_on_failure_scores_chosen_kinds(job, tally):
    long, no_room = "5 " + "x" * 100, "7 " + "y" * 50
    tally(
        {"Q1": [["1", "2", "4"], ["1", long], [no_room, "1"], ["3", "nonsense"]], "Q2": []},
        "data.max_response_length=60",
        "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2",
        broken=["Q2"],
        on_failure={"error": -1},
    )
    samples, _ = job.step()

    [cut] = [text for text in samples if text.startswith("15 x")]
    assert column(samples, "reward") == {"12": 3, cut: 6, no_room: 7, "3nonsense": -1}
    assert len(samples[cut]["responses"]) == 60
    assert samples[no_room]["responses"] == spelled(job.tokenizer, no_room)


def test_episodes_go_on_after_the_holder_of_their_shards_is_killed(job, tally):
    tally({"Q1": [f"{number} stop" for number in range(2 * GROUP)]})
    job.step()
    [holder] = [each for each in holders() if "tally" in inside(each, lambda holder: repr(holder.take()))]
    started = processes_of(holder)
    ray.kill(holder)
    all_gone(started)

    samples, _ = job.step()
    assert sorted(column(samples, "reward").values()) == [4, 5, 6, 7]


def test_a_scorer_that_cannot_be_loaded_ends_a_run_that_would_draw_prompts_for_ever(job):
    settings = [f"{KWARGS}.scorer='my.rewards:compute_score'", "trainer.v1.trainer_mode=colocate_async"]
    job.configure(
        [*POOL, *settings, f"+{KWARGS}.on_failure={{error:0}}"], {"Q": ["yes"] * 400}, questions("Q")
    )
    with pytest.raises(
        ValueError, match="(?s)shardgym has ended the run.*no module 'my.rewards'.*PYTHONPATH"
    ):
        job.step()
    eventually(lambda: not tq.kv_list().get("shardgym"))
