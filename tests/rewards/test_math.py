import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardgym as sg
from shardgym.rewards import math
from tests.pools.items import kinds
from tests.support import python

TOWER = r"\boxed{9^{9^{9^{9}}}}"
BEYOND_THE_ALARM = r"\boxed{1E999999999}"
PAIRS = [
    (r"So the answer is \boxed{\frac{1}{2}}.", "0.5", 1.0),
    ("The final answer is 42", "42", 1.0),
    (r"$\boxed{(x+1)^2}$", "x^2 + 2x + 1", 1.0),
    (r"\boxed{\{3, 1\}}", r"\{1, 3\}", 1.0),
    (r"\boxed{\text{Tuesday}}", r"\text{Tuesday}", 1.0),
    (r"\boxed{41}", "42", 0.0),
    (r"\boxed{(1, 2)}", "(1, 2]", 0.0),
    ("I give up.", "42", 0.0),
    ("", "42", 0.0),
]
GSM8K_CELL = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs, at $2 each.\n#### 9"
# What math-verify alone gets wrong, and what must stay apart from a wrong answer.
HARD = [
    ("35", r"35\%", 1.0),
    ("0.35", r"35\%", 1.0),
    (r"35.0\%", r"35\%", 1.0),
    ("0.0", 2e-9, 0.0),
    (r"5.5 \times 10^{-12}", 2.1e-9, 0.0),
    (r"\frac{1}{3^{50}}", r"\frac{1}{3^{45}}", 0.0),
    (r"6.2 \times 10^{14}", "6.2e14", 1.0),
    ("2:00", "02:00", 1.0),
    ("9", GSM8K_CELL, 1.0),
    ("25", "025", 1.0),
    (r"\frac{?}{", GSM8K_CELL, 0.0),
    ("9", r"\frac{1}{", "error"),
    ("9", "see the solution above", "error"),
]


@pytest.fixture(scope="module", autouse=True)
def pool_ends_with_the_module():
    yield
    math.shutdown()


def test_threads_that_all_come_first_get_the_right_scores():
    math.shutdown()
    with ThreadPoolExecutor(len(PAIRS)) as threads:
        scores = list(threads.map(lambda row: math.compute_score(*row[:2]), PAIRS))
    assert scores == [row[2] for row in PAIRS] and all(type(score) is float for score in scores)


def test_the_expected_scores_are_those_of_math_verifys_own_metric():
    code = (
        "from math_verify import *; from math_verify.metric import math_metric\n"
        "metric = math_metric([LatexExtractionConfig()], [ExprExtractionConfig(), LatexExtractionConfig()])\n"
        f"print([metric([r'\\boxed{{' + truth + '}}'], [output])[0] for output, truth, _ in {PAIRS!r}])"
    )
    assert python("-c", code).stdout.strip() == str([row[2] for row in PAIRS])


def test_a_timeout_gives_the_timeout_score_and_is_logged_and_counted(caplog):
    before = math.failure_counts()["timeout"]
    with caplog.at_level(logging.WARNING):
        assert math.compute_score(BEYOND_THE_ALARM, "1", timeout_score=-1.0, timeout=0.3) == -1.0
    assert math.failure_counts()["timeout"] == before + 1
    assert "1E999999999" in caplog.text and "limit of 0.3 s" in caplog.text
    assert math.compute_score(r"\boxed{1}", "1") == 1.0


def test_a_batch_tells_a_wrong_answer_from_no_verdict():
    outputs = [r"\boxed{1}", TOWER, r"\boxed{2}", BEYOND_THE_ALARM, r"\boxed{1}", r"\boxed{1}"]
    outcomes = math.compute_scores(outputs, ["1", "1", "1", "1", "", "1"], timeout=1)
    assert kinds(outcomes) == [1.0, "timeout", 0.0, "timeout", "error", 1.0]
    assert "ground truth" in outcomes[4].failure.message


def test_a_pool_on_ray_gives_verdicts_and_failures_where_there_is_none(ray_cluster):
    pairs = [(rf"So it is $\boxed{{{answer}}}$.", truth) for answer, truth, _ in HARD]
    with sg.WorkerPool(math.score_pair, 1, 60, warmup=math.warmup) as pool:
        hung = pool.submit((BEYOND_THE_ALARM, "1"), timeout=0.3).result()
        assert kinds([hung, *pool.map(pairs)]) == ["timeout", *(row[2] for row in HARD)]


def test_answers_that_stand_alone_get_the_same_verdicts():
    outputs, truths, expected = zip(*HARD, strict=True)
    assert kinds(math.compute_scores(outputs, truths)) == list(expected)


def test_scoring_leaves_math_verify_as_it_was_for_its_other_users():
    from math_verify import parse, verify

    assert math.score_pair((r"\boxed{0.0}", "0.000000002")) == 0.0
    assert verify(
        parse("0.000000002", parsing_timeout=None), parse("0.0", parsing_timeout=None), timeout_seconds=None
    )


def test_a_tower_outlasts_math_verifys_own_alarm_without_reading_as_wrong():
    assert kinds(math.compute_scores([TOWER], ["1"], timeout=5.5)) == ["timeout"]


def test_an_answer_that_outgrows_the_memory_cap_fails_alone():
    pairs = [(r"\boxed{1}", "1"), (r"\boxed{(x+y+z+1)^{1000}}", "1"), (r"\boxed{2}", "2")]
    with sg.WorkerPool.local(math.score_pair, 1, 60, memory_per_worker="150MiB", warmup=math.warmup) as pool:
        assert kinds(pool.map(pairs)) == [1.0, "memory", 1.0]


@pytest.mark.parametrize(
    ("output", "truth"),
    [
        (r"\boxed{42}", 42),
        (r"\boxed{0.00001}", 1e-05),
        (r"\boxed{0.00001}", np.float32(1e-05)),
        (r"\boxed{-\infty}", -np.inf),
    ],
)
def test_a_ground_truth_may_be_a_number(output, truth):
    assert math.compute_score(output, truth) == 1.0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: math.compute_score(None, "1"), "model_output must be text"),
        (lambda: math.compute_score("1", ["1"]), "ground_truth must be text or a number"),
        (lambda: math.compute_score("1", float("nan")), "ground_truth is NaN"),
        (lambda: math.compute_score("1", "1", timeout=0), "timeout must be a positive number"),
        (lambda: math.compute_scores(["1", "2"], ["1"]), "2 model outputs and 1 ground truths"),
        (lambda: math.compute_scores("12", "12"), "two lists"),
    ],
)
def test_bad_input_raises_instead_of_scoring_zero(call, words):
    with pytest.raises(sg.ShardConfigError, match=words):
        call()


def test_a_missing_math_verify_names_the_extra(monkeypatch):
    math.shutdown()
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ImportError, match=r"shardgym\[math\]"):
        math.compute_score("1", "1")


def test_the_caller_loads_neither_ray_nor_sympy_and_a_fork_gets_a_pool_of_its_own():
    code = (
        "import os, sys; from shardgym.rewards.math import compute_score\n"
        "print(compute_score('1', '1'), flush=True)\n"
        "if os.fork() == 0: print(compute_score('2', '2')); sys.exit()\n"
        "os.wait(); print(compute_score('3', '3'), 'ray' in sys.modules, 'sympy' in sys.modules)"
    )
    done = python("-W", "ignore::DeprecationWarning", "-c", code)
    assert (done.stdout.split(), done.stderr) == (["1.0", "1.0", "1.0", "False", "False"], "")
