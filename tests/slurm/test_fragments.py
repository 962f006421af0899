"""The fragments for a hosted judge and an external sandbox, and the gates that they set."""

import json
import logging
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import yaml

import shardgym as sg
from shardgym.cli.app import main
from shardgym.testing import FakeCluster
from tests.gym_support import ScriptedPolicy, directed, example_rows
from tests.support import ROOT

KEY = "nvapi-0123456789abcdef"
VARIABLES = {
    "JUDGE_BASE_URL": "http://judge.invalid/v1",
    "JUDGE_MODEL": "org/judge",
    "JUDGE_API_KEY": KEY,
    "NEMO_SKILLS_SANDBOX_HOST": "sandbox.invalid",
    "NEMO_SKILLS_SANDBOX_PORT": "6000",
}
JUDGE, SANDBOX = "http://judge.invalid/v1/models", "http://sandbox.invalid:6000/health"
EXAMPLE = ROOT / "examples/slurm/hosted_judge.yaml"


class Stamp:
    def run(self, row):
        return row


def shard(name, *services, **keys):
    gate = {"external_service_readiness": {"services": [f"${{{service}.service}}" for service in services]}}
    return {"name": name, "backend": "python", "entrypoint": f"{__name__}:Stamp", "overrides": gate, **keys}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Both fragments, under a recipe with a required variable of its own."""
    for name, value in {**VARIABLES, "OWN": "x"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("JUDGE_HEALTH_URL", raising=False)
    shards = [
        shard("judged", "hosted_judge", inherited_overlays=["judge_model"]),
        shard("tools", "external_sandbox"),
        shard("plain"),
    ]
    values = {
        "defaults": ["shardgym:hosted_judge", "shardgym:external_sandbox"],
        "env": {"nemo_gym": {"required_env": ["OWN"], "shards": shards}},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    (tmp_path / "job.yaml").write_text(
        f"{{job_name: a, time: 5, workdir: {tmp_path}, config: recipe.yaml, groups: [{{name: a, nodes: 3}}]}}"
    )
    return tmp_path / "recipe.yaml"


def test_each_shard_gets_only_the_service_that_it_names(recipe, monkeypatch):
    judged, tools, plain = sg.parse_shard_plan(recipe).shards
    assert judged.config["judge_model"]["responses_api_models"]["inference_provider"] == {
        "entrypoint": "app.py",
        "base_url": "http://judge.invalid/v1",
        "model": "org/judge",
        "api_key": KEY,
    }
    assert [(s.url, s.headers) for s in judged.readiness.services] == [
        (JUDGE, {"Authorization": f"Bearer {KEY}"})
    ]
    assert [(s.url, s.headers) for s in tools.readiness.services] == [(SANDBOX, {})]
    assert plain.readiness is None
    assert KEY not in json.dumps([tools.config, plain.config])
    monkeypatch.setenv("JUDGE_HEALTH_URL", "http://judge.invalid/ready")
    assert sg.parse_shard_plan(recipe).shards[0].readiness.services[0].url == "http://judge.invalid/ready"


def test_all_missing_or_empty_variables_stop_the_launch_together(recipe, monkeypatch, capfd):
    monkeypatch.delenv("JUDGE_BASE_URL")
    monkeypatch.delenv("OWN")
    monkeypatch.setenv("JUDGE_API_KEY", "")
    monkeypatch.setenv("NEMO_SKILLS_SANDBOX_PORT", "")
    named = "unset or empty: JUDGE_BASE_URL, JUDGE_API_KEY, NEMO_SKILLS_SANDBOX_PORT, OWN."
    assert main(["slurm", str(recipe.with_name("job.yaml")), "--", "true"]) == 1
    out, err = capfd.readouterr()
    assert (out, named in err) == ("", True)
    with pytest.raises(sg.ShardConfigError, match=named):
        sg.build_sharded_gym_actors(recipe, cluster=FakeCluster())


def test_the_key_is_in_no_script_plan_report_or_repr(recipe, monkeypatch, capfd):
    launch = ["slurm", str(recipe.with_name("job.yaml")), "--", "true"]
    commands = [
        launch,
        *([name, str(recipe), *flag] for name in ("plan", "check") for flag in ([], ["--json"])),
    ]
    assert [main(command) for command in commands] == [0] * 5
    monkeypatch.setenv("DRY_RUN", "1")
    assert main(launch) == 0
    plan = sg.parse_shard_plan(recipe)
    shown = "".join([*capfd.readouterr(), repr(plan), repr(plan.shards[0].readiness)])
    assert "require_env JUDGE_BASE_URL JUDGE_MODEL JUDGE_API_KEY" in shown
    assert "org/judge" in shown
    assert KEY not in shown


def test_shards_boot_while_the_gates_wait_and_others_do_not_wait_at_all(recipe):
    cluster = FakeCluster()
    cluster.serve(JUDGE, lambda now: (200 if now > 300 else 503, {}))
    cluster.serve(SANDBOX, lambda now: (200 if now > 100 else 503, {}))
    cluster.delay_start("judged", 250)
    cluster.delay_start("plain", 20)
    with sg.build_sharded_gym_actors(recipe, cluster=cluster) as gym:
        started = {status.shard: status.start_seconds for status in gym.status()}
    assert started == pytest.approx({"judged": 300, "tools": 100, "plain": 20}, abs=5)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_key_does_not_wait_for_anything_to_boot(recipe, status):
    cluster = FakeCluster()
    cluster.serve(JUDGE, lambda now: (status, {}))
    for name in ("judged", "tools", "plain"):
        cluster.delay_start(name, 500)
    with pytest.raises(
        sg.ShardSetupError, match=f"hosted_judge refused the request with HTTP {status}"
    ) as caught:
        sg.build_sharded_gym_actors(recipe, cluster=cluster)
    assert [failure.shard for failure in caught.value.failures] == ["judged"]
    assert cluster.now < 30 and cluster.is_empty()


class Judge(BaseHTTPRequestHandler):
    """Demands the key. Like some real services, it repeats a key that it refuses."""

    def do_GET(self):
        self._answer({"object": "list", "data": []})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.models.append(request["model"])
        verdict = "[[A!=B]]" if "nonsense" in json.dumps(request["messages"]) else "[[A=B]]"
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": verdict}}
        self._answer(
            {"id": "1", "object": "chat.completion", "created": 0, "model": "judge", "choices": [choice]}
        )

    def _answer(self, body):
        given = self.headers["Authorization"]
        admitted = given == f"Bearer {self.server.key}"
        data = json.dumps(body if admitted else {"error": f"Incorrect key: {given}"}).encode()
        self.send_response(200 if admitted else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def judge(recipe, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.key, server.models = KEY, []
        monkeypatch.setenv("JUDGE_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.nemo
def test_real_gym_scores_through_a_hosted_judge_that_demands_the_key(
    ray_cluster, judge, tmp_path, caplog, capfd
):
    caplog.set_level(logging.DEBUG, "shardgym")
    config = sg.load_config(EXAMPLE, [f"+env.nemo_gym.nemo_gym_log_dir={tmp_path}/logs"])
    right, quiz = example_rows("equivalence_llm_judge")[:3], example_rows("mcqa")[0]
    rows = [*right, *(directed(row, "say:nonsense") for row in right), quiz]
    with (
        ScriptedPolicy([*right, quiz]) as policy,
        sg.build_sharded_gym_actors(config, base_urls=[policy.url], model_name="scripted") as gym,
    ):
        rewards = {out.index: out.value["reward"] for out in gym.run_rollouts(rows, timeout=60)}
        assert [rewards[index] for index in range(7)] == [1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0]
        assert judge.models == ["org/judge"] * 6
        command_lines = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]

        judge.key = "a-rotated-key"
        [refused] = gym.run_rollouts(right[:1], timeout=60)
        assert not refused.ok
        shown = [
            repr(gym),
            repr(gym.status()),
            repr(refused),
            str(refused.failure),
            refused.failure.traceback,
        ]
    logs = {log: log.read_text() for log in (tmp_path / "logs").rglob("*") if log.is_file()}
    assert logs
    assert [log for log, text in logs.items() if KEY in text] == []
    assert KEY not in str([command_lines, shown, caplog.text, capfd.readouterr()])


@pytest.mark.nemo
def test_a_wrong_key_fails_a_real_start_at_once(ray_cluster, judge):
    judge.key = "another-key"
    with pytest.raises(sg.ShardSetupError, match="hosted_judge refused the request with HTTP 401") as caught:
        sg.build_sharded_gym_actors(EXAMPLE, base_urls=["http://127.0.0.1:9/v1"], model_name="scripted")
    assert {failure.kind for failure in caught.value.failures} == {"error"}  # Not the gate's timeout.
    assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.failures)
