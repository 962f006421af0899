"""Whole episodes as rows."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

from shardgym.rows import read_rows
from tests.vector import envs
from tests.vector.support import assert_identical, on_fake


@pytest.fixture(scope="module")
def gym():
    with on_fake("CartPole-v1") as (gym, _):
        yield gym


def run(gym, *rows):
    return sorted(gym.run_rollouts(rows), key=lambda out: out.index)


def by_hand(seed, policy, options=None):
    env = gymnasium.make("CartPole-v1")
    observations, actions = [env.reset(seed=seed, options=options)[0]], []
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(policy(observations[-1]))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
    steps = len(actions)
    summary = {"reward": float(steps), "steps": steps, "terminated": terminated, "truncated": truncated}
    record = {"observations": observations, "actions": actions, "rewards": [1.0] * steps}
    return {**summary, "seed": seed, "info": {}}, record


def test_an_episode_equals_a_local_one_on_whichever_replica(gym):
    outcomes = run(gym, *({"seed": seed, "policy": envs.lean} for seed in range(6)))
    assert {out.replica for out in outcomes} == {0, 1}
    assert [out.value for out in outcomes] == [by_hand(seed, envs.lean)[0] for seed in range(6)]


def test_rows_from_pandas_have_gaps_and_whole_numbers_as_floats(gym):
    rows = [{"seed": 3, "policy": envs.lean, "record": False}, {"max_steps": 2, "reset_options": {}}]
    seeded, short = run(gym, *pd.DataFrame(rows).to_dict("records"))
    assert (seeded.value, short.value["steps"]) == (by_hand(3, envs.lean)[0], 2)


def test_each_form_of_a_policy(gym):
    gain = -1.0
    forms = [
        {"policy": lambda observation: envs.lean(observation, gain)},
        {"policy": "tests.vector.envs:lean", "policy_kwargs": {"gain": gain}},
        {"policy": "tests.vector.envs:Alternate", "policy_kwargs": {"first": 1}},
        {"policy": envs.Alternate(1)},
    ]
    expected = [by_hand(3, forms[0]["policy"])] * 2 + [by_hand(3, envs.Alternate(1))] * 2
    outcomes = run(gym, *({"seed": np.int64(3), "record": True, **form} for form in forms))
    assert_identical([out.value for out in outcomes], [summary | record for summary, record in expected])


def test_a_random_episode_can_be_played_again_from_its_seed(gym):
    first, second = (out.value for out in run(gym, {"record": True}, {"record": True, "id": "mine"}))
    assert first["seed"] != second["seed"] and set(first["actions"]) == {0, 1}
    assert_identical(run(gym, {"seed": first["seed"], "policy": "random", "record": True})[0].value, first)


def test_a_datasets_own_keys_are_not_taken_for_slips(gym):
    assert run(gym, {"seed": 0, "record_id": 7, "policy_id": "a"})[0].ok


def test_max_steps_and_reset_options(gym):
    options = {"low": 0.01, "high": 0.01}
    row = {"seed": 0, "policy": envs.lean, "max_steps": 5, "reset_options": options, "record": True}
    value = run(gym, row)[0].value
    assert (value["steps"], value["terminated"], value["truncated"]) == (5, False, True)
    assert_identical(value["observations"], by_hand(0, envs.lean, options)[1]["observations"][:6])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (7, "must be a mapping"),
        ({"seed": -1}, "row.seed: must be a whole number"),
        ({"seed": "1"}, "row.seed: must be a whole number"),
        ({"polcy": "random"}, "Did you mean 'policy'"),
        ({"seeds": [1]}, "Did you mean 'seed'"),
        ({"policy": "greedy"}, "row.policy: must be a function"),
        ({"policy": "tests.vector.envs:absent"}, "Correct policy"),
        ({"policy_kwargs": {"gain": 1}}, "Name a policy"),
        ({"max_steps": 0}, "row.max_steps"),
        ({"record": "no"}, "true or false"),
        ({"reset_options": 1}, "must be a mapping"),
        ({"policy": lambda observation: 1 / 0}, "division by zero"),
    ],
)
def test_a_bad_row_fails_alone(gym, row, message):
    bad, good = run(gym, row, {"seed": 0})
    assert bad.failure.kind == "error" and message in bad.failure.message
    assert good.ok


def test_an_env_that_raised_is_not_used_again(tmp_path):
    diary = tmp_path / "diary"
    with on_fake("Obedient", 1, 1, {"diary": str(diary)}) as (gym, _):
        bad, good = run(gym, {"policy": lambda _: envs.RAISE}, {"policy": lambda _: envs.END})
        assert bad.failure.type_name == "KeyError" and good.value["reward"] == 1
    assert diary.read_text().splitlines() == [f"step {envs.RAISE}", "close", f"step {envs.END}", "close"]


def test_the_rows_that_smoke_sends(gym):
    rows = [row for _, row in read_rows(gym.catalogs["envs"].extra["example_files"]["envs"])]
    assert [out.value["seed"] for out in run(gym, *rows)] == [0, 1, 2, 3, 4]
