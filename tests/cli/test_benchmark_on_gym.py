"""A benchmark on real NeMo Gym, held to Gym's own numbers."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import shardgym as sg
from shardgym.cli.launching import Launch
from shardgym.errors import ShardSetupError
from tests.cli.test_benchmark import cells
from tests.envs import shard
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard

pytestmark = pytest.mark.nemo


class SometimesRight(ScriptedPolicy):
    """Is right as often as a row's `right` says, and wrong from then on."""

    def __init__(self, rows):
        super().__init__(rows)
        self._asked = Counter()

    def reply(self, row, messages, directives):
        self._asked[key := json.dumps(row)] += 1
        is_wrong = self._asked[key] > row.get("right", float("inf"))
        return super().reply(row, messages, {"wrong": ""} if is_wrong else directives)


def cannot_start(*_):
    raise ShardSetupError("No node is left.")


def test_a_resumed_benchmark_agrees_with_gyms_metrics_and_its_profile(
    ray_cluster, cli, write, tmp_path, monkeypatch
):
    quiz = [row | {"right": right} for row, right in zip(example_rows("mcqa"), (1, 0, 3, 4), strict=False)]
    tools = example_rows("example_multi_step")[:1]
    plain = [{"do": "echo", "reward": 1, "response": "text \ud83d", "odd": float("nan")}, {"do": "raise"}]
    files = {
        "mcqa": [*quiz, directed(quiz[0], "status:400")],
        "example_multi_step_simple_agent": tools,
        "env": plain,
    }
    cfg = gym_config(gym_shard("gym", "mcqa", "example_multi_step"), shard())
    output = tmp_path / "out.jsonl"
    run = ["run", write("gym.json", json.dumps(cfg)), "--output", output, "--repeats", 4]
    for route, rows in files.items():
        # As in a file that Gym has numbered before.
        lines = (
            json.dumps(row | {"agent_ref": None, "_ng_task_index": 0, "_ng_rollout_index": 0}) for row in rows
        )
        run += ["--data", write(f"{route}.jsonl", "\n".join(lines)), "--route", route]
    monkeypatch.setenv("COLUMNS", "120")
    with (
        SometimesRight(quiz + tools) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        run += ["--base-url", policy.url, "--model-name", "m"]
        monkeypatch.setattr(Launch, "start", lambda *_: contextlib.nullcontext(gym))
        trial = cli(*run, "--limit", 1, "--metrics-timeout", 0.001)
        assert trial.code == 0 and "mcqa_simple_agent are missing: No answer" in trial.out
        assert cli("show", output).out == trial.out and output.read_text().count("\n") == 12
        again = cli(*run, "--limit", 1, "--resume")
        assert again.code == 0 and "of mcqa_simple_agent, over 4 rollouts:" in again.out
        done = cli(*run, "--resume")
    monkeypatch.setattr(Launch, "start", cannot_start)
    assert done.code == 1 and cli(*run, "--resume").out == cli("show", output).out == done.out
    assert "of mcqa_simple_agent, over 16 rollouts, leaving out 4 that failed:" in done.out

    of_tools, of_quiz = json.loads((tmp_path / "out.jsonl.metrics.json").read_text())
    gyms = [f"{of_quiz['agent_metrics'][f'pass@{k}/accuracy'] / 100:.3f} (4)" for k in (1, 2, 4)]
    assert cells(done.out)[-1] == ["mcqa_simple_agent", "5", *gyms]
    assert gyms == ["0.500 (4)", "0.625 (4)", "0.750 (4)"] and of_tools["key_metrics"]["mean/reward"] == 1
    assert [task["mean/reward"] for task in of_quiz["group_level_metrics"]] == [0.25, 0, 0.75, 1]

    shown = cli("show", output, "--index", 20).out
    headings = [line.partition(" (")[0].strip("[]") for line in shown.splitlines() if line.startswith("[")]
    assert headings[:4] == ["tools", "system", "user", "tool call: get_synonym_value"]
    assert headings[-3:] == ["tool result: extract_synonym_values", "assistant", "result"]
    assert shown.endswith("Reward: 1.0\n")
    shown = cli("show", output, "--index", 16).out
    assert "[[status:400]]" in shown and "Failed: error (HTTPError, HTTP 400)" in shown

    # The command starts no Ray, and uploads only where its config or an env.yaml names a tracker.
    folder = tmp_path / "for gym"
    command = cli("show", output, "--export", "gym", folder).out.partition("Next: ")[2]
    program, *arguments = shlex.split(command)
    profiled = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=folder,
        env={**os.environ, "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "Masked from quality metrics: 8 rollout rows" in profiled.stdout, profiled.stderr
    agents = json.loads((folder / "rollouts_agent_metrics.json").read_text())
    assert {
        a["agent_ref"]["name"]: (a["mean/reward"], a.get("coverage/masked_rollouts")) for a in agents
    } == {
        "mcqa_simple_agent": (0.5, 4),
        "example_multi_step_simple_agent": (1, None),
        "env": (1, 4),
    }
    tasks = list(map(json.loads, (folder / "rollouts_reward_profiling.jsonl").read_text().splitlines()))
    assert [(task["sample"]["right"], task["mean/reward"]) for task in tasks[:4]] == [
        (n, n / 4) for n in (1, 0, 3, 4)
    ]
    assert json.loads((folder / "rollouts_aggregate_metrics.json").read_text()) == [of_tools, of_quiz]

    output.write_text(output.read_text().replace('"reward": 0.0', '"reward": 1.0', 1))
    assert "changed since NeMo Gym's metrics were taken" in cli("show", output).out
    done = cli(*run, "--resume")
    assert "are missing: No node is left." in done.out and "pass@4" in done.out
