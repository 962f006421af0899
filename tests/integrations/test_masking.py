import numpy as np
import pytest

import shardgym as sg
from shardgym.integrations.masking import MaskingRule, failure_counts, with_peers_mean
from shardgym.outcome import FAILURE_KINDS
from tests.support import python


def failed(kind):
    return sg.Outcome(0, failure=sg.Failure(kind, "\x1b[2Jwhy"))


@pytest.mark.parametrize("kind", FAILURE_KINDS)
def test_only_chosen_kinds_are_scored(kind):
    score = MaskingRule({"timeout": -1}).score(failed(kind))
    assert score.reward == (-1.0 if kind == "timeout" else None) and score.failure.kind == kind


@pytest.mark.parametrize("result", [1, True, np.float32(1), {"reward": 1.0}])
def test_a_reward_of_any_numeric_type(result):
    score = MaskingRule().score(sg.Outcome(0, result))
    assert (score.reward, type(score.reward), score.failure) == (1.0, float, None)


@pytest.mark.parametrize(
    ("result", "kind"),
    [(None, "masked"), (float("nan"), "masked"), ("1", "error"), ({"rewrad": 1}, "error"), ([1.0], "error")],
)
def test_a_result_with_no_reward_is_a_failure(result, kind):
    score = MaskingRule().score(sg.Outcome(0, result))
    assert (score.reward, score.failure.kind) == (None, kind)


@pytest.mark.parametrize(
    ("on_failure", "message"),
    [
        ({"time_out": 0}, "Did you mean 'timeout'"),
        ({"timeout": float("nan")}, "finite number"),
        ({"timeout": "0"}, "finite number"),
        (0.0, "must be a mapping"),
    ],
)
def test_a_bad_on_failure_is_refused(on_failure, message):
    with pytest.raises(sg.ShardConfigError, match=message):
        MaskingRule(on_failure)


def test_each_sort_of_failure_is_logged_once_and_as_text(caplog):
    rule = MaskingRule()
    for kind in ("timeout", "timeout", "crashed"):
        rule.score(failed(kind))
    assert len(caplog.messages) == 2 and "\x1b" not in "".join(caplog.messages)


def test_a_masked_sample_leaves_the_mean_where_it_was():
    assert with_peers_mean([1.0, None, 0.0, 1.0, 1.0]) == [1.0, 0.75, 0.0, 1.0, 1.0]
    assert with_peers_mean([None, None]) == [0.0, 0.0]


def test_every_kind_is_counted_always():
    counts = failure_counts([None, failed("timeout").failure])
    assert len(counts) == 8 and {name for name in counts if counts[name]} == {"failures", "failures/timeout"}


def test_no_trainer_is_imported():
    program = (
        "import sys, shardgym, shardgym.integrations.trl\n"
        "print({'torch', 'transformers', 'datasets', 'trl', 'verl', 'nemo_rl', 'ray'} & set(sys.modules))"
    )
    assert python("-c", program).stdout == "set()\n"
