"""Which of Gym's servers listen beyond loopback, as `check` lists them."""

import importlib.util
from pathlib import Path

import pytest

import shardgym as sg
from shardgym.backends.nemo_gym.inventory import Reference, Server
from shardgym.backends.nemo_gym.remote_calls import remote_callers
from tests.checks.configs import (
    CODE_GEN,
    MCQA,
    agent,
    assert_finds,
    gpu_judge,
    gym_shard,
    job,
    proxy,
    ref,
    resources,
)

pytestmark = pytest.mark.nemo

MODELS_ALONE = """anyswe_agent anyterminal_agent cvdp_agent harbor_agent harness_agent harness_exa_search hermes_agent
hermes_sandboxed_agent mini_swe_agent mini_swe_agent_2 miniswe_sandboxed_agent opencode_sandboxed_agent
pi_sandboxed_agent pinchbench stirrup_agent swe_agents vibench_agent"""


def test_of_gyms_agents_only_those_that_work_elsewhere_open_a_server():
    root = Path(importlib.util.find_spec("nemo_gym").origin).parents[1]
    model, verifier = (
        Reference("model_server", "responses_api_models", "model"),
        Reference("resources_server", "resources_servers", "verifier"),
    )

    def server(name, kind, folder=None, *references):
        return Server(name, kind, name, "app.py", folder, "", None, 1, False, False, references)

    servers = [server(each.name, each.type) for each in (model, verifier)] + [
        server(app.parent.name, "responses_api_agents", str(app.parent), model, verifier)
        for app in root.glob("responses_api_agents/*/app.py")
    ]
    named = {each.name: each for each in servers}
    callers = remote_callers(named, dict.fromkeys(named, ""), [root])
    # harbor_agent_general takes no reference in Gym.
    assert set(callers["verifier"]) == {"osworld_agent", "harbor_agent_general"}
    assert set(callers["model"]) == {*MODELS_ALONE.split(), *callers["verifier"]}


def test_check_lists_what_is_opened_and_why(write, monkeypatch):
    monkeypatch.chdir(write("responses_api_agents/mine/app.py", "play.remote(self.server_client)").parents[2])
    write("responses_api_agents/heir/app.py", "from responses_api_agents.simple_agent.app import SimpleAgent")
    write("resources_servers/judged/app.py", "from nemo_gym.sandbox import AsyncSandbox")

    def own(implementation):
        return {
            "responses_api_agents": {implementation: agent("quiz")["responses_api_agents"]["simple_agent"]}
        }

    judged = {"resources_servers": {"judged": {"entrypoint": "app.py", "domain": "other", "by": "judge"}}}
    episodes = {"entrypoint": "app.py", "agent_server": ref("h", "responses_api_agents")}
    episodes["resources_server"] = ref("quiz", "resources_servers")
    shards = {
        "plain": gym_shard("plain", MCQA, CODE_GEN, overrides={"quiz": resources(), "heir": own("heir")}),
        "task": gym_shard("task", overrides={"quiz": resources(), "mine": own("mine"), "idle": proxy()}),
        "named": gym_shard("named", overrides={"judged": judged, "judge": proxy()}),
        "tools": gym_shard(
            "tools",
            overrides={
                "quiz": resources(),
                "h": own("hermes_agent"),
                "env": {"environment_servers": {"single_agent_turn": episodes}},
            },
        ),
        "shut": gym_shard(
            "shut", overrides={"quiz": resources(), "mine": own("mine"), "default_host": "localhost"}
        ),
        "one": gym_shard("one", overrides={"quiz": resources(host="0.0.0.0", port=5999)}),
        "all": gym_shard(
            "all", str(write("open.yaml", "default_host: 0.0.0.0")), overrides={"quiz": resources()}
        ),
        "ip": gym_shard("ip", overrides={"use_absolute_ip": True}),
        "gpu": gym_shard("gpu", overrides={"judge": gpu_judge()}),
        "exa": gym_shard("exa", overrides={"quiz": resources(), "exa": own("harness_exa_search")}),
        "weak": gym_shard("weak", MCQA, overrides={"server_key": "short-key"}),
    }
    report = sg.preflight(job(*shards.values()))
    (listed,) = (each for each in report.to_dict()["checks"] if each["name"] == "reachable")
    lines = [found["message"] for found in listed["findings"]]
    assert listed["status"] == "ok" and all(f"✓ reachable: {line}" in str(report) for line in lines)
    remote = "listens on its node's address, for the Ray tasks or sandboxes of"
    assert {line.removesuffix("; a caller needs its key") for line in lines if "needs its key" in line} == {
        f"task: policy_model {remote} mine",
        f"task: quiz {remote} mine",
        f"exa: policy_model {remote} exa",
        f"named: judge {remote} judged",
        f"tools: policy_model {remote} h",
        f"tools: quiz {remote} h",
        "one: quiz listens on 0.0.0.0, port 5999, as its host says",
        "all: policy_model listens on 0.0.0.0, as default_host says",
        "all: quiz listens on 0.0.0.0, as default_host says",
        "ip: policy_model listens on its node's address, as use_absolute_ip says",
    }
    assert {f"{name}: every server listens on loopback only" for name in ("plain", "shut")} < set(lines)
    assert_finds(report, "reachable", "ok", "gpu: Gym starts a vLLM for judge on 0.0.0.0")
    assert_finds(report, "reachable", "ok", "exa: exa may relay .* 0.0.0.0:18080")
    assert_finds(report, "gym", "fatal", "shard 'weak'.*server_key must be")
    assert "short-key" not in str(report)


def test_a_url_that_is_written_out_needs_the_users_key(monkeypatch):
    monkeypatch.setenv("SANDBOX_URL", "http://node7:5999")

    def shard(name, url, **keys):
        servers = {"judge": proxy(host="0.0.0.0", port=5999), "quiz": resources(sandbox_model_base_url=url)}
        return gym_shard(name, overrides={**servers, **keys})

    keyed = shard("keyed", "http://node7:5999/shardgym-key-${server_key}", server_key="0123456789abcdef")
    made = shard("made", "http://node7:${judge.responses_api_models.vllm_model.port}")
    lapsed = shard("lapsed", "${oc.env:SANDBOX_URL}", server_key="0123456789abcdef")
    report = sg.preflight(job(shard("bare", "http://node7:5999/v1"), keyed, made, lapsed))
    assert_finds(report, "gym", "warn", "shard 'bare'.*quiz.sandbox_model_base_url.*judge.*Set server_key")
    assert_finds(report, "gym", "warn", "shard 'lapsed'.*judge.*Put /shardgym-key-<server_key>")
    assert len(report["gym"].findings) == 2


def test_a_sandboxs_url_on_another_port_may_be_a_proxy_unless_it_is_the_policys():
    def shard(name, url):
        model = {"type": "responses_api_models", "name": "judge"}
        quiz = resources(sandbox_model_base_url=url, model_server=model)
        return gym_shard(name, overrides={"judge": proxy(base_url="http://gpu1:8000/v1"), "quiz": quiz})

    report = sg.preflight(job(shard("proxied", "https://gate/v1"), shard("direct", "http://gpu1:8000")))
    assert_finds(report, "gym", "warn", "shard 'proxied'.*no key.*judge")
    assert len(report["gym"].findings) == 1
