"""The parts of the verl adapter that need neither verl nor Ray."""

import asyncio
import json
import pickle

import pytest
from omegaconf import OmegaConf

import shardgym as sg
from shardgym.integrations.masking import Score
from shardgym.integrations.prompts import tools_of
from shardgym.integrations.verl import MaskedSampleError, compute_score, records, scorer
from shardgym.integrations.verl.modes import Mode
from shardgym.integrations.verl.playing import play
from shardgym.integrations.verl.samples import row_in
from shardgym.integrations.verl.sharing import digest
from shardgym.integrations.verl.verdicts import Verdicts
from shardgym.outcome import FAILURE_KINDS
from tests.support import python

TIMEOUT = sg.Failure("timeout", "too slow")


def test_the_reward_function_loads_without_verl_and_a_pools_worker_without_ray():
    done = python(
        "-c",
        "import sys, shardgym.integrations.verl.scorer\n"
        "assert 'ray' not in sys.modules\n"
        "from shardgym.integrations.verl import compute_score, records\n"
        "assert not {'verl', 'torch', 'transfer_queue'} & sys.modules.keys()",
    )
    assert done.returncode == 0, done.stderr


class Manager:
    """Calls the function as verl's reward managers do."""

    def __init__(self, *settings):
        defaults = ["trainer.use_v1=false", "reward.reward_manager.name=naive"]
        self.config = OmegaConf.from_dotlist([*defaults, *settings])

    def run_single(self, **reward_kwargs):
        return asyncio.run(compute_score("source", "text", "truth", {}, **reward_kwargs))


@pytest.mark.parametrize(
    ("settings", "kwargs", "words"),
    [
        ([], {"on_failure": {"timeout": 0}}, "Set trainer.use_v1=true. Or .* lacks error, crashed"),
        (["reward.reward_model.enable=true"], {}, "true and reward.reward_model.enable_resource_pool=true"),
    ],
)
def test_a_mode_that_cannot_mask_is_refused_at_the_first_call(settings, kwargs, words):
    with pytest.raises(sg.ShardConfigError, match=words):
        Manager(*settings).run_single(**kwargs)


def test_a_reward_model_may_have_its_own_gpus_but_may_not_overwrite_an_episodes_reward():
    settings = ["trainer.use_v1=true", "reward.reward_model.enable=true"]
    Mode.of(Manager(*settings, "reward.reward_model.enable_resource_pool=true").config).check_for_episodes(())
    with pytest.raises(sg.ShardConfigError, match="overwrites the rewards"):
        Mode.of(Manager(*settings).config).check_for_episodes(FAILURE_KINDS)


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"worker": 3}, "'worker'.*Did you mean 'workers'"),
        ({"scorer": 3}, "scorer must name a function"),
        ({"scorer": "a:b", "scorer_kwargs": 3}, "scorer_kwargs must be a mapping"),
        ({"on_failure": {"timeouts": 0}}, "Did you mean 'timeout'"),
        ({"give_up_after": 0}, "give_up_after must be a positive number"),
        ({"recipe": "gym.yaml", "scorer": "a:b"}, "With a recipe, reward_kwargs takes no 'scorer'"),
        ({"recipe": "gym.yaml", "overrides": "a=1"}, "overrides must be a list"),
        ({"recipe": "gym.yaml", "timeout": "5s"}, "timeout must be a positive number"),
        ({"recipe": {"shards": []}}, "recipe must be the path"),
    ],
)
def test_a_bad_key_is_named(kwargs, words):
    with pytest.raises(sg.ShardConfigError, match=words):
        asyncio.run(compute_score("source", "text", "truth", {}, **kwargs))


def test_settings_with_keys_of_several_types_are_told_apart():
    assert digest({"weights": {1: 0.5, "default": 1}}) != digest({"weights": {2: 0.5, "default": 1}})


def strict(data_source, solution_str, ground_truth, extra_info):
    return {"reward": 1}


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("no.such:score", [], "no module 'no.such'.*PYTHONPATH"),
        ("no/such.py:score", [], "no file /.*no/such.py"),
        (f"{__name__}:stict", [], "no function 'stict'. Did you mean 'strict'"),
        (f"{__name__}:strict", ["timeuot"], "cannot be called with.*Did you mean 'timeout'"),
    ],
)
def test_a_scorer_that_cannot_be_called_fails_the_pools_start(name, keys, words):
    with pytest.raises(sg.ShardConfigError, match=words):
        scorer.warm_up(name, keys, ["timeout", "workers"])


def test_a_scorers_dict_needs_a_score():
    sample = dict.fromkeys(["data_source", "solution_str", "ground_truth", "extra_info"])
    with pytest.raises(ValueError, match="no `score`, only .'reward'."):
        scorer.Scorer(f"{__name__}:strict", {})(sample)


async def alone(facts):
    return {}


def test_a_scored_failure_waits_for_another_actors_keys_where_verl_needs_them_on_every_sample():
    mode, told = Mode(is_legacy=True, reward_keys=("format",)), {}
    one, other = (Verdicts(mode, {"on_failure": {"timeout": -1}}) for _ in range(2))
    extras = {"acc": True, "format": 1.0, "pred": "4"}

    async def exchange(facts):
        told.update(facts)
        return told

    async def both():
        failed = one.give(one.rule.of_failure(TIMEOUT), None, "math", exchange)
        return await asyncio.gather(failed, other.give(Score(1.0), extras, "math", exchange))

    assert asyncio.run(both()) == [
        {"score": -1, "acc": 0, "format": -1, "pred": None, "failures/timeout": 1},
        {"score": 1, **extras, "failures/timeout": 0},
    ]


def test_nothing_but_failures_ends_the_run_and_one_success_starts_the_count_again():
    async def fail(verdicts, times):
        for _ in range(times):
            with pytest.raises(MaskedSampleError, match="timeout: too slow") as caught:
                await verdicts.give(Score(None, TIMEOUT), None, "math", alone)
        return caught.value

    async def scenario():
        error = await fail(Verdicts(Mode(), {}), 300)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
        impatient = Verdicts(Mode(), {"give_up_after": 1e-9})
        await fail(impatient, 255)
        assert await impatient.give(Score(0.5), None, "math", alone) == {"score": 0.5, "acc": 0.5}
        await fail(impatient, 255)
        with pytest.raises(sg.ShardGymError, match="All of the last 256 samples.*give_up_after.*too slow"):
            await impatient.give(Score(None, TIMEOUT), None, "math", alone)

    asyncio.run(scenario())


def test_a_record_has_the_rows_prompt_as_chat_and_the_row_whole():
    parts = [{"type": "input_text", "text": "2+"}, {"type": "input_text", "text": "2?"}]
    request = {"instructions": "Be brief.", "input": [{"role": "user", "content": parts}]}
    row = {"responses_create_params": request, "hint": None}
    [record] = records([row], agent_name="episode")
    assert record["prompt"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "2+2?"},
    ]
    assert (row_in(record["extra_info"]), record["agent_name"]) == (row, "episode")
    assert row_in({"gym_row": {"seed": 1}}) == {"seed": 1}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"seed": 1}, "no prompt"),
        ({"prompt": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"prompt": [{"role": "assistant", "tool_calls": [{}]}]}, "only messages of text"),
        ({"prompt": "Go.", "seen": {1}}, "must be JSON, and this one holds a set"),
    ],
)
def test_a_row_that_cannot_be_a_record_is_named(row, words):
    with pytest.raises(sg.ShardConfigError, match=f"row 1: .*{words}"):
        records([{"prompt": "Fine."}, row])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (None, "has no row"),
        ({"options": [{"A": "4", "B": None}]}, "parquet"),
        ("{", "not JSON"),
        ("[]", "list"),
    ],
)
def test_a_row_that_is_missing_or_mangled_is_not_verified(given, words):
    with pytest.raises(ValueError, match=f"{words}.*json.dumps"):
        row_in({"gym_row": given})


class Safe:
    def reset(self, row):
        self.code = 7
        return None, {}

    def turn(self, to, **ignored):
        return {"open": 7 / to == 1}

    def verify(self, row, completion):
        return float('"open": true' in completion[-2]["content"])


class Stepper:
    def reset(self, row):
        return {"left": 2}, {}

    def step(self, action):
        if isinstance(action, dict):
            outputs = [{"call_id": call["id"], "output": "turned"} for call in action["tool_calls"]]
            return None, 1, False, False, {"tool_outputs": outputs}
        return [{"role": "system", "content": "Go on."}], json.loads(action), action == "2", False, {}


class Graded(Stepper):
    def verify(self, row, completion):
        return 10 * len(completion)


class Script:
    def __init__(self, turns):
        self.turns, self.heard = iter(turns), []

    async def begin(self, messages):
        self.heard += messages

    async def speak(self):
        if isinstance(turn := next(self.turns), str):
            return {"role": "assistant", "content": turn}
        call = {"id": "call", "function": {"name": turn[0], "arguments": turn[1]}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    async def hear(self, messages):
        self.heard += messages
        return True


@pytest.fixture
def played(cluster):
    def played(env, *turns):
        schema = {"properties": {"to": {}}, "required": ["to"]}
        row, policy = {"tools": [{"name": "turn", "parameters": schema}]}, Script(turns)

        async def episode():
            async with gym.episode(row) as opened:
                return await play(opened, policy, tools_of(row))

        shard = {"name": "env", "backend": "python", "entrypoint": f"{__name__}:{env}"}
        with sg.build_sharded_gym_actors({"shards": [shard]}, cluster=cluster) as gym:
            return asyncio.run(episode()), [(each["role"], each["content"]) for each in policy.heard]

    return played


def test_the_policy_is_told_of_its_mistakes_and_reaches_only_the_rows_tools(played):
    mistakes = [("code", {}), ("turn", "[7]"), ("turn", {"by": 7})]
    outcome, heard = played("Safe", *mistakes, ("turn", {"to": 7}), "Open.")
    assert outcome.value == 1
    for (role, text), words in zip(heard, ["no tool 'code'", "JSON object", "'to'", "true"], strict=True):
        assert role == "tool" and words in text


@pytest.mark.parametrize("arguments", [{"to": 0}, {"to": 0, "slowly": True}])
def test_a_tool_that_breaks_is_a_failure_and_no_text_for_the_policy(played, arguments):
    outcome, heard = played("Safe", ("turn", arguments), "Open.")
    assert (outcome.failure.type_name, heard) == ("ZeroDivisionError", [])


def test_steps_add_up_and_each_form_of_observation_becomes_messages(played):
    outcome, heard = played("Stepper", ("turn", {"to": 1}), "0.5", "2")
    assert outcome.value == 3.5
    assert heard == [("user", '{"left": 2}'), ("tool", "turned"), ("system", "Go on.")]


def test_an_env_that_steps_and_has_a_verifier_is_scored_by_that(played):
    assert played("Graded", "1", "2")[0].value == 30


@pytest.mark.parametrize(("reward", "kind"), [("NaN", "masked"), ("[1, 2]", "error")])
def test_a_step_without_one_finite_reward_masks_the_episode(played, reward, kind):
    score = Verdicts(Mode(), {}).rule.score(played("Stepper", "1", reward, "2")[0])
    assert (score.reward, score.failure.kind) == (None, kind)
