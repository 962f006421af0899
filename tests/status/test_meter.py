import random
from types import SimpleNamespace

import pytest

from shardgym import Failure, Outcome
from shardgym.shards.episodes.counting import EpisodeCounter
from shardgym.shards.episodes.wire import RESET, STEP, VERIFY
from shardgym.status.fingerprints import fingerprints, mask
from shardgym.status.meter import Meter, brief
from shardgym.status.tally import Tally


class Watched:
    reads = 0

    def __init__(self, reward):
        self._reward = reward

    @property
    def reward(self):
        Watched.reads += 1
        return self._reward


@pytest.mark.parametrize("batch", [1, 8, 100_000])
def test_a_flood_is_counted_exactly_and_its_rewards_by_a_fair_sample(batch):
    """The first of each group of 8 scores, and the first rows all do."""
    outcomes = [Outcome(n, Watched(float(n % 8 == 0 or n < 2000))) for n in range(100_000)]
    meter, Watched.reads, seeded = Meter(), 0, random.getstate()
    for first in range(0, len(outcomes), batch):
        meter.count(outcomes[first : first + batch], ())
    tally = meter.take(0, 2)
    assert tally.rows == 100_000 and tally.is_sampled and Watched.reads < 2000
    assert tally.reward_sum / tally.rewards == pytest.approx(0.1425, abs=0.05)
    assert random.getstate() == seeded
    meter.count(outcomes[:3], ())
    again = meter.take(2, 4)
    assert (again.rows, again.rewards, again.is_sampled) == (3, 3, False)


def test_only_a_finite_reward_of_a_row_that_succeeded_counts():
    class Hostile:
        @property
        def reward(self):
            raise RuntimeError

    failure = Failure("masked", "the judge failed", result={"reward": 9.0})
    values = [{"reward": 1}, 0.0, float("nan"), "7", {"score": 3}, None, Hostile()]
    meter = Meter()
    meter.count([*(Outcome(0, value) for value in values), Outcome(0, failure=failure)], [failure])
    tally = meter.take(0, 1)
    assert (tally.rows, tally.rewards, tally.reward_sum, tally.failures["masked"]["count"]) == (8, 2, 1, 1)


def test_a_secret_is_masked_by_one_who_does_not_have_it():
    prints = fingerprints(["sk-abcdef", "sk-abcdef-longer", "-----BEGIN\nbodybodybody\n"], "job")
    text = "sk-abcdeX key=sk-abcdef,xsk-abcdef-longer\nbodybodybody"
    assert mask(text, prints, "job") == "sk-abcdeX key=***,x***\n***"
    assert "abcdef" not in str(prints)


def test_a_long_message_is_cut_anywhere_but_in_a_secret():
    assert brief("ValueError: " + "错" * 600) == "ValueError: " + "错" * 488 + "..."
    secret = "zq " * 33 + "!"
    for lead in range(0, 100, 7):
        assert "zq" not in brief("x" * lead + secret * 50, fingerprints([secret], "job"), "job")


def test_a_report_in_the_middle_of_a_count_loses_no_failure():
    meter, total, failure = Meter(), Tally(), Failure("error", "x")

    class Interrupted(list):
        def __iter__(self):
            total.add(meter.take(1, 2))
            return super().__iter__()

    meter.count([Outcome(0, failure=failure)], Interrupted([failure]))
    assert total.rows == 0
    total.add(meter.take(2, 3))
    assert (total.rows, total.failures["error"]["count"]) == (1, 1)


@pytest.mark.parametrize("verbs", [(STEP, VERIFY), (VERIFY, STEP), (STEP, VERIFY, VERIFY)])
@pytest.mark.parametrize("calls_per_report", [1, 100])
def test_an_episode_has_one_reward_and_verify_wins(verbs, calls_per_report):
    meter, total = Meter(scored=False), Tally()
    counter = EpisodeCounter(SimpleNamespace(meter=lambda *_, **__: meter, counted=lambda: None), "env")
    values = {RESET: 0, STEP: (0, 5.0, True, False, {}), VERIFY: {"reward": 1.0}}
    for n, verb in enumerate((RESET, *verbs) * 2, 1):
        counter.count(verb, Outcome(0, values[verb]))
        if n % calls_per_report == 0:
            total.add(meter.take(20 * n - 2, 20 * n))
    total.add(meter.take(198, 200))
    assert (total.rewards, total.reward_sum) == (2, 2)
    assert total.recent_reward_sum / total.recent_rewards == pytest.approx(1)


def test_a_key_that_is_renewed_while_the_job_runs_is_masked(monkeypatch):
    assert brief("401 for sk-late-0123456789") == "401 for sk-late-0123456789"
    monkeypatch.setenv("JUDGE_API_KEY", "sk-late-0123456789")
    assert brief("401 for sk-late-0123456789") == "401 for ***"
