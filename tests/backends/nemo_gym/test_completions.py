"""Each form of a completion, as the Responses object that a verifier gets."""

import pytest

from shardgym.backends.base import RowFailedError
from shardgym.backends.nemo_gym.completions import response_of

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]


def output(completion, parses_reasoning=False, prompt=PROMPT):
    """Each item as its type, and what it says."""

    def said(item):
        if item["type"] == "function_call":
            return item["name"], item["arguments"]
        parts = item.get("summary") or item.get("content") or item["output"]
        return parts if isinstance(parts, str) else "|".join(p.get("text", p["type"]) for p in parts)

    items = response_of(completion, {"input": prompt}, parses_reasoning)["output"]
    return [(item.get("role") or item["type"], said(item)) for item in items]


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


class Dumped:
    def __init__(self, fields):
        self.fields = fields

    def model_dump(self, mode, by_alias):
        return self.fields


@pytest.mark.parametrize(
    "completion",
    [
        "4",
        says("4"),
        [says("4")],
        (says([{"type": "text", "text": "4"}]),),
        [Dumped(says("4", tool_calls=None, refusal=None))],
        [*PROMPT, says("4")],
        [PROMPT[1], says("4")],
        {"output": [says([{"type": "output_text", "text": "4"}], type="message")]},
        Dumped({"output": [says("4")], "error": None}),
    ],
)
def test_every_form_gives_the_same_answer(completion):
    assert output(completion) == [("assistant", "4")]


def test_an_empty_text_is_an_answer():
    assert output("") == output([says(None)]) == [("assistant", "")]


def test_the_assistants_turns_in_the_prompt_are_no_part_of_the_answer():
    shots = [{"role": "user", "content": "1+1?"}, says("2"), PROMPT[1]]
    assert output([*shots, says("4")], prompt=shots) == [("assistant", "4")]
    turns = [says("Sure?"), {"role": "user", "content": "Yes."}, says("4")]
    assert output(turns, prompt=shots) == [("assistant", "Sure?"), ("user", "Yes."), ("assistant", "4")]


def test_reasoning_is_set_apart_only_where_the_model_server_would():
    assert output("<think>5?</think>4") == [("assistant", "<think>5?</think>4")]
    assert output("<think>5?</think>4", True) == [("reasoning", "5?"), ("assistant", "4")]
    assert output("<think>5?</think>", True) == [("reasoning", "5?")]
    assert output([says("4", reasoning_content="5?")]) == [("reasoning", "5?"), ("assistant", "4")]


def test_tool_calls_are_paired_with_their_outputs_with_ids_or_without():
    calls = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}},
        {"id": "b", "type": "function", "function": {"name": "neg", "arguments": "{not json"}},
        {"name": "now"},
    ]
    completion = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "No."}]},
        {"role": "tool", "name": "add", "content": {"sum": 4}},
        {"role": "tool", "name": "now", "content": "noon"},
        says("4"),
    ]
    assert [said for _, said in output(completion)] == [
        *(("add", '{"a": 2}'), ("neg", "{not json"), ("now", "{}")),
        *("No.", '{"sum": 4}', "noon", "4"),
    ]
    add, neg, now, *answers = (item.get("call_id") for item in response_of(completion, {}, False)["output"])
    assert answers == [neg, add, now, None] and len({add, neg, now}) == 3


def test_an_image_that_the_environment_showed_is_kept():
    shown = [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert output([says("?"), {"role": "user", "content": shown}])[1] == ("user", "Look.|input_image")


def test_a_responses_object_keeps_all_that_it_has():
    message = says([{"type": "output_text", "text": "<think>5?</think>4", "annotations": []}])
    items = [{**message, "type": "message", "id": "m", "generation_token_ids": [4]}, {"type": "mcp_call"}]
    given = {"id": "r", "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    assert response_of({**given, "output": items}, {}, True).items() >= {**given, "output": items}.items()
    assert response_of({"output": []}, {}, True)["output"] == []


@pytest.mark.parametrize(
    ("completion", "text"),
    [
        (None, "The completion is None. Give text"),
        (b"4", "is b'4'"),
        ([1, 2], "holds 1 in place of a message"),
        (["4"], "holds '4' in place of a message"),
        ([], "no message of the assistant"),
        (PROMPT, "no message of the assistant"),
        ({"text": "4"}, "only ['text']"),
        ([{"content": "4"}], "has the role None"),
        ([{"role": "assistant", "text": "4"}], "has no `content`"),
        ([says(4)], "has the content 4"),
        ([says(None, tool_calls=[{"function": {}}])], "names no function"),
        ([says(None, tool_calls=[{"name": "f", "arguments": {"a": {1}}}])], "not JSON serializable"),
        ([says("4"), {"role": "tool", "content": "5"}], "answers no call"),
        ({"output": [], "status": "failed"}, "did not finish (failed)"),
        ({"output": [], "error": {"message": "Overloaded."}}, "Overloaded."),
    ],
)
def test_what_is_no_completion_is_a_failure_that_says_why(completion, text):
    with pytest.raises(RowFailedError) as caught:
        output(completion)
    failure = caught.value.failure
    assert (failure.kind, failure.type_name) == ("error", "InvalidCompletion") and text in failure.message
