import copy
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardgym as sg
from shardgym.integrations import TokenError, Tokens, tokens_of

IDS = st.lists(st.integers(0, 9), min_size=1, max_size=4)


def turn(prompt, generated, **others):
    logprobs = [-0.5] * len(generated)
    return {
        "prompt_token_ids": prompt,
        "generation_token_ids": generated,
        "generation_log_probs": logprobs,
    } | others


def result(*items):
    return {"reward": 1.0, "response": {"output": list(items)}}


def test_the_environments_tokens_are_masked():
    played = result({"type": "reasoning"}, turn([1, 2], [3]), {"output": "7"}, turn([1, 2, 3, 4, 5], [6, 7]))
    before = copy.deepcopy(played)
    expected = Tokens([1, 2], [3, 4, 5, 6, 7], [-0.5, 0.0, 0.0, -0.5, -0.5], [1, 0, 0, 1, 1])
    assert tokens_of(played) == tokens_of(sg.Outcome(0, played)) == expected and played == before


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=6), st.data())
def test_any_number_of_turns_gives_the_last_sequence_and_any_change_to_history_fails(pieces, data):
    items, history = [], []
    for context, generated in pieces:
        items.append(turn(history + context, generated))
        history = history + context + generated
    tokens = tokens_of(result(*items))
    assert tokens.prompt_ids + tokens.completion_ids == history
    written = [token for token, own in zip(tokens.completion_ids, tokens.mask, strict=True) if own]
    assert written == [token for _, generated in pieces for token in generated]
    assert [logprob != 0 for logprob in tokens.logprobs] == list(map(bool, tokens.mask))

    at = data.draw(st.integers(0, len(history) - 1))
    changed = [*history[:at], 99, *history[at + 1 :], 5]
    with pytest.raises(
        TokenError, match=f"tokenized anew: at token {at}, the prompt of turn {len(items) + 1}"
    ):
        tokens_of(result(*items, turn(changed, [1])))


def test_a_turn_that_wrote_nothing_is_passed_over():
    assert tokens_of(result(turn([1], [2]), turn([1, 2, 3], []))).completion_ids == [2]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (1.0, "no response.output"),
        ({"reward": 1.0}, "no response.output"),
        (result({"type": "message"}), "vllm_model_for_training.yaml"),
        (result(turn([1, 2], [3]), turn([1], [4])), "tokenized anew: at token 1"),
        (result(turn([], [3])), "prompt_token_ids"),
        (result(turn([1], ["token_id:3"])), "generation_token_ids"),
        (result(turn([1], [-1])), "generation_token_ids"),
        (result(turn([1], [2, 3], generation_log_probs=[-1.0])), "for each of its 2 tokens"),
        (result(turn([1], [2], generation_log_probs=[float("nan")])), "no finite number"),
        (result(turn([1], [2], generation_log_probs=[None])), "no finite number"),
    ],
)
def test_what_is_no_exact_sequence_is_refused(given, message):
    with pytest.raises(TokenError, match=message) as caught:
        tokens_of(given)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_failed_outcome_has_no_tokens():
    with pytest.raises(sg.OutcomeError):
        tokens_of(sg.Outcome(0, failure=sg.Failure("masked", "no judge", result=result(turn([1], [2])))))
