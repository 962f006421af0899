"""Gym's own start-up limits, and the budget that they extend."""

import asyncio
import json

import pytest

import shardgym as sg
from shardgym.backends.base import Backend, Catalog
from shardgym.backends.models import Model
from shardgym.integrations.nemo_rl import recipe
from tests.checks.configs import MCQA, POLICY, assert_finds, gym_shard, job, readiness
from tests.shards.control.test_start import failed_start

KEY = "server_spinup_timeout_seconds"
MODELS = "model_endpoint_readiness_timeout_seconds"
RECIPE = f"""
env:
  nemo_gym:
    config_paths:
    - {POLICY}
    - {MCQA}
"""


def unsharded(**keys):
    return {"env": {"nemo_gym": {"config_paths": [POLICY, MCQA], **keys}}}


@pytest.mark.parametrize(
    ("cfg", "seconds"),
    [
        (unsharded(**{KEY: 7200}), 7200),
        (unsharded(**{KEY: "7200"}), 7200),
        (unsharded(**{KEY: 600}), 1800),
        (unsharded(**{KEY: None}), 1800),
        (unsharded(**{KEY: 0}), 86_400),
        (unsharded(**{KEY: -1}), 86_400),
        (unsharded(**{KEY: float("inf")}), 86_400),
        (unsharded(**{KEY: 100_000}), 100_000),
        (unsharded(**{KEY: "${oc.env:PATIENCE}"}), 1800),
        (unsharded(**{KEY: 7200}, external_service_readiness=readiness(300)), 7500),
        (unsharded(**{MODELS: 3600}), 3600),
        (unsharded(**{MODELS: 0}), 1800),
        (unsharded(**{MODELS: False}), 1800),
        (job(gym_shard("a"), **{KEY: 7200}), 7200),
        (job(gym_shard("a"), gym_shard("b", overrides={KEY: 5000}), common_overrides={KEY: 2000}), 5000),
        (job(gym_shard("a"), **{KEY: 7200}, external_service_readiness=readiness(3600)), 7200),
        (job(gym_shard("a"), **{KEY: 7200}, spinup_timeout=900), 900),
    ],
)
def test_gyms_limits_extend_a_budget_that_the_user_has_not_set(cfg, seconds):
    assert sg.parse_shard_plan(cfg).spinup_timeout == seconds


@pytest.mark.parametrize("value", ["2h", "", [7200], float("nan"), 10**400])
def test_a_limit_that_is_no_number_is_warned_of_and_the_job_starts(value, cluster, caplog):
    cluster.host("nemo_gym")
    plan = sg.parse_shard_plan(unsharded(**{KEY: value}))
    sg.build_sharded_gym_actors(plan, cluster=cluster).shutdown()
    assert plan.spinup_timeout == 1800
    assert f"{KEY} is " in caplog.text and "no effect. Give it as a number of seconds" in caplog.text


def test_spinup_timeout_in_an_unsharded_block_points_at_gyms_key():
    with pytest.raises(sg.ShardConfigError, match=f"set {KEY} instead"):
        sg.parse_shard_plan(unsharded(spinup_timeout=7200))


def test_it_is_set_by_an_override_or_from_the_environment(cli, write, monkeypatch):
    monkeypatch.setenv("PATIENCE", "5400")
    overridden = cli("plan", write("a.yaml", RECIPE), f"++env.nemo_gym.{KEY}=7200", "--json")
    interpolated = cli("plan", write("b.yaml", f"{RECIPE}    {KEY}: ${{oc.env:PATIENCE}}"), "--json")
    assert [json.loads(done.out)["spinup_timeout"] for done in (overridden, interpolated)] == [7200, 5400]


def test_nemo_rl_waits_as_long_for_its_policy():
    plan = recipe.plan_of(recipe.block_of(unsharded(**{KEY: 7200})["env"]))
    assert plan.spinup_timeout == plan.shards[0].config[MODELS] == 7200


def test_a_slow_judge_meets_an_error_whose_remedy_works(cluster):
    cluster.host("nemo_gym")
    cluster.delay_start("nemo_gym", 3000)
    error = str(failed_start(unsharded(), cluster))
    assert "start-up budget (1800 s)" in error and f"Set env.nemo_gym.{KEY} above 1800" in error
    with sg.build_sharded_gym_actors(unsharded(**{KEY: 3600}), cluster=cluster) as gym:
        assert gym.status()[0].start_seconds >= 3000


def test_a_spinup_timeout_that_ends_gyms_limit_early_is_warned_of(cluster, caplog):
    cluster.host("a", agents=["a"])
    sg.build_sharded_gym_actors(
        job(gym_shard("a"), spinup_timeout=900, **{KEY: 7200}), cluster=cluster
    ).shutdown()
    assert f"env.nemo_gym.spinup_timeout (900 s) ends the start before Gym's {KEY} (7200 s)" in caplog.text
    assert_finds(sg.preflight(job(spinup_timeout=7200, **{KEY: 7200})), "budget", "ok")


class SlowToLoad(Backend):
    """Learns its limit as it starts, as Gym does from a file, and has a model that never answers if asked to."""

    async def start(self):
        catalog = Catalog(("slow",), start_limits={KEY: 3600})
        self.context.announce(catalog)
        if self.context.config.get("with_model"):
            self.context.add_models([Model("judge", (), is_gyms=True)], 600)
        await asyncio.sleep(3000)
        return catalog

    async def run(self, row, route):
        return row


SLOW = {"name": "slow", "backend": f"{__name__}:SlowToLoad"}


def test_a_limit_in_one_of_gyms_files_holds_for_the_start_and_for_restarts(cluster):
    with sg.build_sharded_gym_actors(job(SLOW), cluster=cluster) as gym:
        cluster.kill_actor("slow")
        cluster.advance(3100)
        assert [(status.state, status.restarts) for status in gym.status()] == [("ready", 1)]
    assert "spinup_timeout (2000 s)" in str(failed_start(job(SLOW, spinup_timeout=2000), cluster))


def test_the_wait_for_models_begins_once_the_servers_are_up(cluster):
    error = failed_start(job(SLOW, with_model=True, spinup_timeout=7200), cluster)
    assert 3590 < cluster.now < 3620 and MODELS in str(error)
