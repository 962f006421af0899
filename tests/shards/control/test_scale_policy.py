"""The policy against a model of a trainer: bursts of rows, with pauses for the update."""

import math
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgym.shards.control.scale_policy import Memory, Sample, decide


def simulate(arrivals, seconds, *, most=8, start_seconds=5, rate=1.0, others=lambda now: False):
    """The replicas at each second. `arrivals(now)` rows come, and a replica ends `rate` of them a second."""
    memory, born, rows, history = Memory(), [-math.inf], 0.0, []
    for now in range(seconds):
        serving = sum(at + start_seconds <= now for at in born)
        ended = min(rows, serving * rate)
        rows += arrivals(now) - ended
        waiting = max(round(rows - serving * rate), 0)
        sample = Sample(
            1.0, len(born), serving, min(rows / rate, serving), waiting, waiting, 0, round(ended), start_seconds,
            others_queue=others(now), others_lack_room=others(now), starting=len(born) - serving,
        )  # fmt: skip
        wanted, memory = decide(memory, sample, 1, most)
        born = (born + [now] * most)[:wanted]
        history.append(wanted)
    return history


def shrinks(history):
    return sum(after < before for before, after in pairwise(history))


@pytest.mark.parametrize("period", [20, 60, 100, 300, 1800])
def test_it_does_not_flap_over_a_trainers_steps(period):
    dice = random.Random(period)
    steps = {round(step * period + dice.uniform(0, period / 5)) for step in range(20)}
    history = simulate(lambda now: 100 * (now in steps), 20 * period)
    second_step = sorted(steps)[1]
    assert history[-1] == 8 and shrinks(history[second_step:]) == 0


def test_it_gives_all_back_once_the_steps_have_ended():
    history = simulate(lambda now: 100 * (now % 100 == 0 and now < 1000), 1300)
    assert history[1000] == 8 and history[-1] == 1


@pytest.mark.parametrize("load", [0.5, 2.5, 5])
def test_a_steady_load_settles_a_little_above_its_need(load):
    history = simulate(lambda now: 10 * load, 2000, most=100, rate=10)
    assert len(set(history[600:])) == 1 and load <= history[-1] <= math.ceil(load / 0.8)


def test_a_short_queue_now_and_then_is_not_worth_a_start():
    assert set(simulate(lambda now: 4 * (now % 30 == 0), 1000)) == {1}


def test_a_queue_behind_idle_replicas_is_not_their_fault():
    assert decide(Memory(), Sample(1, 2, 2, 0.2, 500, 500, longest_wait_seconds=100), 1, 8)[0] == 2


def test_it_yields_soon_to_a_shard_that_finds_no_room():
    history = simulate(lambda now: 100 * (now == 0), 60, others=lambda now: now >= 25)
    assert history[30] == 8 and history[36] == 1


def test_it_does_not_yield_each_step_to_a_shard_that_only_ends_later():
    history = simulate(lambda now: 100 * (now % 200 == 0), 4000, others=lambda now: now % 200 < 60)
    assert shrinks(history[200:]) == 0


@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 10**6), st.booleans()), max_size=80), st.integers(1, 9)
)
def test_it_stays_within_its_bounds_and_never_shrinks_under_a_queue(loads, most):
    memory, replicas = Memory(), 1
    for use, waiting, others in loads:
        sample = Sample(5, replicas, replicas, use * replicas, waiting, waiting, 0, 1, 1, others, others)
        wanted, memory = decide(memory, sample, 1, most)
        assert (replicas if sample.queues else 1) <= wanted <= (most if sample.queues else replicas)
        replicas = wanted
