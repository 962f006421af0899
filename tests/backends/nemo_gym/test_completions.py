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
    assert response_of({**given, "output": items}, {}, False).items() >= {**given, "output": items}.items()
    assert response_of({**given, "output": []}, {}, True)["output"] == []
    thought, answer, _ = response_of({"output": items}, {}, True)["output"]
    assert thought["summary"][0]["text"] == "5?"
    assert answer == {**items[0], "content": [{"type": "output_text", "text": "4", "annotations": []}]}


@pytest.mark.parametrize(
    ("completion", "text"),
    [
        (None, "The completion is None. Give text"),
        (b"4", "is b'4'"),
        ([1, 2], "holds 1 in place of a message"),
        (["4"], "holds '4' in place of a message"),
        ([], "no message of the assistant"),
        ({"output": []}, "no message of the assistant"),
        ({"output": [PROMPT[1]]}, "no message of the assistant"),
        ([{"type": "function_call_output", "call_id": "1", "output": "4"}], "cannot be told"),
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


def asks(content):
    return {"role": "user", "content": content}


def calls(name):
    return says(None, tool_calls=[{"id": name, "function": {"name": name}}])


SHOTS = [asks("1+1?"), says("2"), asks("2+2?")]
GREETED = [says("Hello."), asks("2+2?")]
TOOLS = [
    asks([{"type": "input_text", "text": "2+2?"}]),
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "name": "old", "call_id": "1", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "2"},
]
TOOLS_AS_CHAT = [asks("2+2?"), calls("old"), {"role": "tool", "content": "2"}]


@pytest.mark.parametrize(
    ("prompt", "echo"),
    [
        (SHOTS, [PROMPT[0], *SHOTS]),
        ([PROMPT[0], *SHOTS], SHOTS),
        (SHOTS, [asks("Q: 1+1?"), says("<think>Hm.</think>\n2"), asks("Q: 2+2?")]),
        (PROMPT, SHOTS),
        ("2+2?", SHOTS),
        (GREETED, GREETED),
        (TOOLS, TOOLS),
        (TOOLS, TOOLS_AS_CHAT),
        (TOOLS_AS_CHAT, TOOLS),
    ],
)
def test_the_prompt_is_dropped_in_whatever_form_it_comes_back(prompt, echo):
    assert output([*echo, says("4")], prompt=prompt) == output("4", prompt=prompt) == [("assistant", "4")]
    assert output([*echo, calls("new")], prompt=prompt) == [("function_call", ("new", "{}"))]
    with pytest.raises(RowFailedError, match="no message of the assistant"):
        output(echo, prompt=prompt)


def test_a_response_that_repeats_the_prompts_answers_loses_them():
    assert output({"output": [*SHOTS, says("4")]}, prompt=SHOTS) == [("assistant", "4")]
    assert output({"output": [asks("Go."), says("4")]}, prompt=SHOTS) == [("user", "Go."), ("assistant", "4")]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        (SHOTS, SHOTS[:2]),
        (SHOTS, [asks("1+1?"), says("Two."), asks("2+2?"), says("4")]),
        (PROMPT, [asks("1+1?"), says("2"), asks("Q: 2+2?"), says("4")]),
        (SHOTS[:2], [SHOTS[0], {**calls("new"), "content": "2"}]),
    ],
)
def test_a_conversation_in_which_the_prompts_end_cannot_be_told_is_refused(prompt, completion):
    with pytest.raises(RowFailedError, match="InvalidCompletion") as caught:
        output(completion, prompt=prompt)
    assert "Give only the generated messages" in caught.value.failure.message
