"""What becomes of one Gym result."""

import base64
import copy
import math

import numpy as np
import pytest

from shardgym.integrations.nemo_rl.conversion import Converter
from tests.trainers.nemo_rl_trainer import ByteTokenizer, result_of, turn

convert = Converter(ByteTokenizer())
replay = Converter(ByteTokenizer(), experts_dtype="int8")


def test_turns_alternate_and_the_result_has_text_in_place_of_tokens():
    tool = {"type": "function_call_output", "output": "4"}
    given = result_of(turn("Q:", "call"), tool, turn("Q:call=4", "four"), extra=3)
    before = copy.deepcopy(given)
    rollout = convert({}, given)
    assert [(m["role"], m["content"], bytes(m["token_ids"].tolist())) for m in rollout.messages] == [
        ("user", "", b"Q:"),
        ("assistant", "", b"call"),
        ("user", "", b"=4"),
        ("assistant", "", b"four"),
    ]
    assert ["generation_logprobs" in message for message in rollout.messages] == [False, True] * 2
    assert rollout.messages[3]["generation_logprobs"].tolist() == [-0.25] * 4
    _, kept_tool, last = rollout.result["response"]["output"]
    assert set(last) == {"type", "content", "prompt_str", "generation_str"}
    assert (last["prompt_str"], last["generation_str"]) == ("Q:call=4", "four")
    assert (kept_tool, rollout.result["extra"], rollout.failure, given) == (tool, 3, None, before)


def test_a_result_keeps_only_the_numbers_that_its_row_came_with():
    result = convert({"_ng_rollout_index": 1}, result_of(_ng_task_index=2**52, _ng_rollout_index=1)).result
    assert ("_ng_task_index" in result, result["_ng_rollout_index"]) == (False, 1)


def reasoning(text):
    return turn("Q", text, type="reasoning", content=None, summary=[{"text": text}])


@pytest.mark.parametrize(
    ("converter", "item", "expected"),
    [
        (convert, turn("Q", "fine"), (False, False)),
        (convert, turn("Q", "so </function_call>"), (True, False)),
        (convert, turn("Q", "so </think>"), (False, True)),
        (convert, reasoning("<think>a</think>"), (False, False)),
        (convert, reasoning("<think><think><tool_call>"), (True, True)),
        (convert, turn("Q", "<tool_call>", type="function_call", content=None), (False, False)),
        (Converter(ByteTokenizer(), ["[CALL]"], ["[T]"]), turn("Q", "[CALL][T]"), (True, True)),
        (Converter(ByteTokenizer(), ["[CALL]"], ["[T]"]), turn("Q", "<tool_call><think>"), (False, False)),
    ],
)
def test_flags(converter, item, expected):
    _, answer = converter({}, result_of(item)).messages
    assert (answer["is_invalid_tool_call"], answer["has_malformed_thinking"]) == expected


SCREENSHOT = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": "data:"}]}


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (result_of(turn("Q", "a"), turn("Qb", "c")), "tokenized anew"),
        (result_of(turn("Q", "a", generation_log_probs=[math.nan])), "no finite number"),
        (result_of(turn("Q", "")), "has generated tokens"),
        (result_of(turn("Q", "a"), SCREENSHOT), "'input_image'"),
        (result_of(reward_components={"style": math.nan}), "reward_components"),
        (0.5, "no response.output"),
    ],
)
def test_what_cannot_be_trained_on_is_a_failure_and_keeps_no_tokens(result, words):
    rollout = convert({}, result)
    assert words in rollout.failure.message
    assert "prompt_token_ids" not in str(rollout.result)


def chosen(*experts):
    """One for each token, in both of two layers."""
    return [[[expert], [expert]] for expert in experts]


def packed(experts):
    array = np.array(experts, np.int16)
    return f"nrlre1:int16:{'x'.join(map(str, array.shape))}:{base64.b64encode(array.tobytes()).decode()}"


@pytest.mark.parametrize("form", [list, packed])
def test_routed_experts_are_cut_like_the_tokens_and_a_later_prompt_supplies_the_last_one(form):
    first = turn("Q", "ab", routed_experts=form(chosen(1, 2, 0)))
    second = turn("Qab=", "c", routed_experts=form(chosen(9, 9, 3, 4, 5, 9)))
    rollout = replay({}, result_of(first, second))
    parts = [message["routed_experts"] for message in rollout.messages]
    assert [part.tolist() for part in parts] == [chosen(1), chosen(2, 3), chosen(4), chosen(5)]
    assert {part.dtype.name for part in parts} == {"int8"}
    assert "routed_experts" not in str(rollout.result)


@pytest.mark.parametrize(
    ("experts", "words"),
    [
        (None, "enable_return_routed_experts"),
        (chosen(1), r"shape (1, 2, 1)"),
        ([1, 2], "shape (2,)"),
        ("nrlre2:int16:2x1x1:AAAAAA==", "cannot be read"),
        ("nrlre1:int16:3x1x1:AAAAAA==", "cannot be read"),
    ],
)
def test_router_replay_fails_a_row_without_its_experts(experts, words):
    assert words in replay({}, result_of(turn("Q", "a", routed_experts=experts))).failure.message
