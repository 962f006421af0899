import json

import pytest

import shardgym as sg
from shardgym.checks import fatal, unregister_check
from shardgym.testing import FakeCluster
from tests.checks.configs import MCQA, MULTI_STEP, POLICY, job, shard
from tests.gym_support import ScriptedPolicy, directed, example_rows


@pytest.mark.nemo
def test_a_split_recipe_gives_the_same_rewards_on_real_gym(ray_cluster, cli, write):
    # Under this overlay a bare letter counts, so the rewards show whether it reached its server.
    lenient = {"resources_servers": {"mcqa": {"grading_mode": "lenient_answer_colon"}}}
    block = {"config_paths": [POLICY, MCQA, MULTI_STEP], "server_venv": "current", "mcqa": lenient}
    whole = write("whole.yaml", json.dumps({"env": {"nemo_gym": block}}))
    sharded = write("sharded.yaml", cli("split", whole, "--shards", 2).out)
    quiz, steps = example_rows("mcqa")[0], example_rows("example_multi_step")[0]
    quiz.pop("template_metadata", None)
    right = f"say:Answer: {quiz['expected_answer']}"
    rows = [directed(quiz, right), directed(quiz, "say:Answer: none"), steps, directed(steps, "wrong")]

    def rewards(recipe, overrides, policy):
        cfg = sg.load_config(recipe, overrides)
        with sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="scripted") as gym:
            outcomes = sorted(gym.run_rollouts(rows, timeout=60), key=lambda outcome: outcome.index)
            return len(gym.status()), [outcome.value["reward"] for outcome in outcomes]

    with ScriptedPolicy([quiz, steps]) as policy:
        assert rewards(whole, [], policy) == (1, [1, 0, 1, 0])
        smaller = [f"+env.nemo_gym.shards.{index}.actor_cpus=1" for index in range(2)]
        assert rewards(sharded, smaller, policy) == (2, [1, 0, 1, 0])


def test_a_start_runs_the_checks_before_it_reserves_anything():
    cluster = FakeCluster([{"CPU": 4}])
    sg.register_check("site_rule", at_start=True)(lambda job: fatal("Not on this cluster."))
    try:
        with pytest.raises(sg.ShardConfigError, match="site_rule: Not on this cluster"):
            sg.build_sharded_gym_actors(job(), cluster=cluster)
    finally:
        unregister_check("site_rule")
    assert cluster.is_empty()


@pytest.mark.parametrize("variable", ["PREFLIGHT_ONLY", "DRY_RUN"])
@pytest.mark.parametrize("command", ["smoke", "run"])
def test_smoke_and_run_stop_after_the_checks(cli, write, tmp_path, monkeypatch, command, variable):
    monkeypatch.setenv(variable, "1")
    recipe = write("r.json", json.dumps(job(shard("math"), shard("tools"))))
    output = ["--output", tmp_path / "out.jsonl"] * (command == "run")
    for route, code, line in (("math", 0, "✓ data"), ("chess", 1, "✗ FATAL data")):
        done = cli(
            command, recipe, "--data", write("rows.jsonl", json.dumps({"task_source": route})), *output
        )
        assert done.code == code and line in done.out
        assert ("- shard: tools" in done.out) == (variable == "DRY_RUN")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.json", "rows.jsonl"]
