from benchmarks import math_groups
from shardgym.rewards.math import score_pair


def test_both_scorers_of_the_benchmark_are_right_on_its_groups():
    pairs, scores = math_groups.items(48, seed=0)
    assert list(map(score_pair, pairs)) == list(map(math_groups.plain_math_verify, pairs)) == scores
    assert len(set(pairs)) == 48 and len({truth for _, truth in pairs}) == 6 and sum(scores) == 36
