"""What TRL is handed, with the real `datasets` and `transformers`, and shards on the fake cluster."""

import asyncio
import json

import pytest
from transformers.utils import get_json_schema

import shardgym as sg
from shardgym.integrations import trl
from shardgym.testing import FakeCluster

ASKED = [{"role": "user", "content": "Go."}]
LOOKUP = {
    "name": "look-up",
    "description": "Finds a word.\nReturns: its meaning",
    "parameters": {
        "properties": {
            "word": {"type": "string", "description": ""},
            "tongue": {"type": "string", "enum": ["en", "fr"], "description": "Args: which"},
            "near": {"type": "array", "items": {"type": "integer"}},
        },
        "required": ["word"],
    },
}


class Echo:
    def verify(self, row, completion):
        Echo.seen = row, completion
        return 1 / row.get("divisor", 1)


class Walk:
    def reset(self, row):
        self.left = row["left"]
        return {"left": self.left}, {}

    def step(self, stride: int):
        """Walk on.

        Args:
            stride: How far.
        """
        self.left -= stride
        return {"left": self.left}, 0.25 * stride, self.left <= 0, False, {}


class Vault:
    def reset(self, row):
        return None, {}

    def peek(self, key):
        return {(0, 1): "behind", "key": key}

    def answer(self):
        return "the secret"

    def verify(self, row, completion):
        Vault.seen = completion
        return 1.0


@pytest.fixture
def gym():
    shards = [
        {
            "name": name,
            "backend": "python",
            "entrypoint": f"{__name__}:{name}",
            "overrides": {"max_episodes": 3},
        }
        for name in ("Echo", "Walk", "Vault")
    ]
    cluster = FakeCluster([{"CPU": 4}] * 3)
    with sg.build_sharded_gym_actors({"shards": shards}, cluster=cluster) as gym:
        yield gym
    assert cluster.is_empty()


def rewards(functions, samples, completions=None, **others):
    """As TRL calls them."""
    samples = list(samples)
    columns = {key: [sample[key] for sample in samples] for key in samples[0] if key != "prompt"}
    given = {
        "prompts": [sample["prompt"] for sample in samples],
        "completions": completions or ["4"] * len(samples),
    }
    return [function(**given, **columns, **others) for function in functions]


def test_a_row_comes_back_as_it_was_and_its_keys_are_columns(gym):
    rows = [
        {
            "prompt": ASKED,
            "key": "4",
            "options": [{"A": 1}, {"B": 0.1 + 0.2}],
            "big": 2**70,
            "completions": 1,
        },
        {"prompt": ASKED, "key": 4, "note": "é😀"},
    ]
    samples = trl.dataset(iter(rows)).shuffle(seed=1).sort("note").map(lambda sample: {"extra": 1})
    assert [sample["key"] for sample in trl.dataset(rows)] == ["4", 4]
    for row, sample in zip(reversed(rows), samples, strict=True):
        assert rewards(trl.reward_funcs(gym, route="Echo"), [sample]) == [[1.0]]
        assert Echo.seen == (row, "4")


def test_a_sample_of_any_data_set_is_its_own_row(gym):
    assert rewards(trl.reward_funcs(gym, route="Echo"), [{"prompt": "p", "divisor": 4}]) == [[0.25]]


def test_a_gym_prompt_becomes_chat_messages():
    items = [
        {
            "role": "developer",
            "content": [{"type": "input_text", "text": "Be "}, {"type": "text", "text": "brief."}],
        },
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"x": 1}'},
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    [sample] = trl.dataset([{"responses_create_params": {"instructions": "Hi.", "input": items}}])
    call = {"type": "function", "id": "c", "function": {"name": "f", "arguments": {"x": 1}}}
    assert sample["prompt"][0]["content"] == "Hi."
    assert sample["prompt"][1:] == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]


def test_a_gym_rows_input_is_its_prompt_whatever_else_it_has():
    [sample] = trl.dataset(
        [{"responses_create_params": {"input": "Go."}, "prompt": "Hi.", "image": "ubuntu"}]
    )
    assert [message["content"] for message in sample["prompt"]] == ["Go."] and "image" not in sample


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ({"prompt": "p"}, "a list of rows"),
        ([{"prompt": "p"}, "p"], "row 1: .*a row is a mapping"),
        ([{"prompt": "p", "when": {1}}], "row 0: .*must be JSON.*holds a set"),
        ([{"prompt": "half an emoji \ud83d"}], "row 0: .*half of a character"),
        ([{"prompt": 3}], "must be text"),
        ([{"prompt": ASKED, "image": "cat.png"}], "row 0: .*it has 'image'"),
        ([{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}], "row 0: .*'image'"),
        ([{"prompt": "p"}, {"prompt": ASKED}], "one form"),
        (
            [
                {
                    "responses_create_params": {
                        "input": [{"role": "user", "content": [{"type": "input_image"}]}]
                    }
                }
            ],
            "row 0: .*'input_image'",
        ),
        ("missing.jsonl", "missing.jsonl: cannot be read"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(sg.ShardConfigError, match=message):
        trl.dataset(rows)


def test_rows_from_a_file(write):
    assert trl.dataset(write("rows.jsonl", b'\xef\xbb\xbf{"prompt": "p"}\r\n'))["prompt"][0] == "p"


def test_a_failure_in_one_scorer_masks_all_and_none_from_a_function_masks_nothing(gym):
    async def judge(divisor, prompts, **others):
        assert prompts == [ASKED] * 4  # With no answer key.
        return [None, 1.0, float("nan"), 2.0]

    samples = trl.dataset([{"prompt": ASKED, "divisor": divisor} for divisor in (1, 0, 2, 4)])
    functions = trl.reward_funcs(judge, gym, judge, route="Echo")
    assert [function.__name__ for function in functions] == ["judge_0", "gym", "judge_2"]
    judged = [None, None, None, 2.0]
    for _ in range(2):
        assert rewards(functions, samples) == [judged, [1.0, None, None, 0.25], judged]


def test_a_pools_item_is_the_prompt_the_completion_and_the_columns():
    def score(item):
        return float(item == {"prompt": ASKED, "completion": "4", "key": 4})

    with sg.WorkerPool(score, cluster=FakeCluster()) as pool:
        samples = trl.dataset([{"prompt": ASKED, "key": 4}])
        assert rewards(trl.reward_funcs(pool), samples, completion_ids=[[1]], trainer_state=None) == [[1.0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda gym: trl.reward_funcs(), "needs a scorer"),
        (lambda gym: trl.reward_funcs([gym]), "argument of its own"),
        (lambda gym: trl.reward_funcs(gym, timeout=0), "timeout"),
        (lambda gym: trl.rollouts(None), "takes a ShardSet"),
        (lambda gym: trl.rollouts(gym, on_failure={"hang": 0}), "none of the kinds"),
        (lambda gym: trl.rollouts(gym)["rollout_func"]([ASKED], None), "does not carry its row"),
        (lambda gym: rewards(trl.reward_funcs(gym), trl.dataset([{"seed": 1}])), "asked nothing"),
        (lambda gym: rewards(trl.reward_funcs(lambda **_: []), [{"prompt": "p"}]), "gave 0 rewards for 1"),
        (lambda gym: trl.environment_factory(gym)().reset(prompt="Go."), "only from chat messages"),
        (lambda gym: trl.environment_factory(gym, Vault), "no docstring"),
        (lambda gym: trl.environment_factory(gym, []), "No tool was found"),
        (lambda gym: trl.environment_factory(gym, [{"name": "reset"}]), "named 'reset'"),
        (lambda gym: trl.environment_factory(gym, [LOOKUP, {"name": "look-up"}]), "different arguments"),
        (
            lambda gym: trl.environment_factory(
                gym, [{"name": "f", "parameters": {"properties": {"from": {}}}}]
            ),
            "argument 'from'.*Leave out `tools`",
        ),
    ],
)
def test_a_bad_argument_is_refused(make, message, gym):
    with pytest.raises(sg.ShardConfigError, match=message):
        make(gym)


def test_the_model_is_told_all_of_a_tools_schema(gym):
    environment = trl.environment_factory(gym, [{"type": "function", "function": LOOKUP}])()
    schema = get_json_schema(getattr(environment, "look-up"))["function"]
    assert (schema["name"], schema["description"]) == ("look-up", "Finds a word. Returns - its meaning")
    word, tongue, near = schema["parameters"]["properties"].values()
    assert schema["parameters"]["required"] == ["word"] and word == {"type": "string", "description": "word"}
    assert '["en", "fr"]' in tongue["description"] and "integer" in near["description"]


def use(*calls):
    async def together():
        return await asyncio.gather(*calls, return_exceptions=True)

    return [each if isinstance(each, str) else repr(each) for each in asyncio.run(together())]


@pytest.mark.parametrize(("tools", "argument"), [(Walk, "stride"), (None, "action")])
def test_steps_earn_their_sum_and_none_follows_the_last(tools, argument, gym):
    factory = trl.environment_factory(gym, tools, route="Walk")
    walker, idler, clumsy = factory(), factory(), factory()
    assert {each.reset(left=3) for each in (walker, idler, clumsy)} == {'{"left": 3}'}
    wrong, first, last, late = use(walker.step(far=1), *(walker.step(**{argument: n}) for n in (1, 2, 8)))
    assert "TypeError" in wrong and first == '{"left": 2}' and "is over" in last and "RuntimeError" in late
    use(clumsy.step(**{argument: "far"}))
    assert [each.get_reward() for each in (walker, idler, clumsy)] == [0.75, 0.0, None]
    assert gym.metrics()["Walk/episodes/open"] == 0


def test_no_step_earns_nothing_until_steps_are_known_to_earn(gym, caplog):
    environment = trl.environment_factory(gym, route="Walk", on_failure={"error": -1})()
    environment.reset(left=3)
    assert environment.get_reward() is None and "has taken no step" in caplog.text


def test_on_failure_scores_a_failed_step_and_no_failed_reset(gym):
    factory = trl.environment_factory(gym, route="Walk", on_failure={"error": -1})
    clumsy, unlucky = factory(), factory()
    clumsy.reset(left=3)
    use(clumsy.step(action="far"))
    unlucky.reset()
    assert (clumsy.get_reward(), unlucky.get_reward()) == (-1, None)


def test_call_reaches_only_the_rows_tools_and_the_verifier_sees_their_names(gym):
    environment = trl.environment_factory(gym, route="Vault")()
    [sample] = trl.dataset([{"responses_create_params": {"input": "Open it.", "tools": [{"name": "peek"}]}}])
    assert json.dumps([{"name": "peek", "description": ""}]) in environment.reset(**sample)
    peeked, denied = use(
        environment.call(name="peek", arguments={"key": "a"}), environment.call(name="answer")
    )
    assert peeked == "{(0, 1): 'behind', 'key': 'a'}" and "no tool 'answer'" in denied
    assert environment.get_reward() == 1.0
    assert Vault.seen[0]["tool_calls"][0]["function"] == {"name": "peek", "arguments": {"key": "a"}}


def test_a_batch_that_can_never_be_open_at_once_is_refused(gym):
    factory = trl.environment_factory(gym, route="Walk")
    environments = [factory() for _ in range(4)]
    with pytest.raises(sg.ShardConfigError, match="for each sample of a batch.*raise max_episodes"):
        for environment in environments:
            environment.reset(left=1)


def test_a_new_reset_closes_the_episode_before_it(gym):
    environment = trl.environment_factory(gym, route="Walk")()
    for _ in range(5):
        environment.reset(left=1)
    assert gym.metrics()["Walk/episodes/open"] == 1


def test_a_run_whose_samples_have_all_begun_to_fail_is_ended(gym):
    functions = trl.reward_funcs(gym, route="Echo", give_up_after=1e-9)
    good, bad, logs = {"prompt": "p", "divisor": 1}, {"prompt": "p", "divisor": 0}, {}
    for batch in ([good], [bad] * 255, [bad, good, bad], [bad] * 255):
        rewards(functions, batch, log_metric=logs.__setitem__)
    assert logs["shardgym/failures/error"] == 1
    with pytest.raises(sg.ShardGymError, match="last 256 samples.*division by zero"):
        rewards(functions, [bad], log_metric=logs.__setitem__)
