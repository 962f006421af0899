"""What another host, or another user, can reach."""

import json
import sys
from pathlib import Path

import psutil
import pytest

import shardgym as sg
from shardgym.backends.addresses import is_loopback
from tests.checks.configs import agent, resources
from tests.envs import config
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard, server_pid
from tests.support import family

SERVER_KEY = "the-users-own-server-key"
# As Gym's agents do, it sends the model's URL to a Ray task.
FAR_AGENT = """
import json, socket, urllib.request
import ray
from nemo_gym.base_responses_api_agent import SimpleResponsesAPIAgent

@ray.remote(num_cpus=0, label_selector={"host": "node1"})
def play(url, messages):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})
    return socket.gethostname(), json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

class Agent(SimpleResponsesAPIAgent):
    ray_enabled = True

    async def responses(self, body: dict):
        raise NotImplementedError

    async def run(self, body: dict):
        url = self.resolve_model_base_url("policy_model")
        if body.get("tell"):
            print(url)
            raise ValueError(url)
        host, said = await play.remote(url, body["responses_create_params"]["input"])
        return {"reward": 1.0, "host": host, "said": said}

Agent.run_webserver()
"""
CALLER = """
import http.client, json, os, sys, encodings.idna
user, headers, calls = json.loads(sys.argv[1])
os.setuid(user)
body = json.dumps({"messages": [{"role": "user", "content": "Hello."}]})

def status(host, port, method, path):
    connection = http.client.HTTPConnection(host, port, timeout=30)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json", **headers})
    except ConnectionRefusedError:
        return "closed"
    return connection.getresponse().status

print(json.dumps([status(*call) for call in calls]))
"""
CHAT, CONFIG = ("POST", "/v1/chat/completions"), ("GET", "/global_config_dict_yaml")
PATHS = ("/v1/responses", "/v1/messages", "/ng-rollout/1/v1/responses", "/run", "/verify", "/shardgym/offer")
ROUTES = [CHAT, CONFIG, *(("POST", path) for path in PATHS)]
NOBODY = 65534


def listening(*pids):
    sockets = (each for pid in pids for each in psutil.Process(pid).net_connections())
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def in_slice(addresses):
    """The rest are Ray's."""
    return {(host, port) for host, port in addresses if 5000 <= port < 6000}


def statuses(hosts, caller, address, ports, routes, user=0, **headers):
    calls = [(address, port, *route) for port in ports for route in routes]
    done = hosts.run(caller, sys.executable, "-c", CALLER, json.dumps([user, headers, calls]))
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout))


@pytest.mark.nemo
def test_gyms_servers_serve_our_rows_and_ray_tasks_and_no_stranger(hosts, write, monkeypatch):
    monkeypatch.chdir(write("responses_api_agents/far/app.py", FAR_AGENT).parents[2])
    far = {"entrypoint": "app.py", "model_server": {"type": "responses_api_models", "name": "policy_model"}}
    workers = {"responses_api_models": {"vllm_model": {"num_workers": 2}}}
    plain = {"quiz": resources(), "quiz_agent": agent("quiz")}
    on_head = {"nodes": {"host": "head"}}
    cfg = gym_config(
        gym_shard("task", overrides={"far": {"responses_api_agents": {"far": far}}, **plain}, **on_head),
        gym_shard(
            "all",
            "mcqa",
            overrides={"default_host": "0.0.0.0", "server_key": SERVER_KEY, "policy_model": workers},
            **on_head,
        ),
        placement_strategy="PACK",
    )
    rows, head = example_rows("mcqa"), hosts.address("head")
    with (
        ScriptedPolicy(rows) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        task, everything = gym.status()

        def port_of(status, name):
            ((_, port),) = in_slice(listening(server_pid(status, name)))
            return port

        models, heads = (
            [port_of(each, name) for each in gym.status()] for name in ("policy_model", "head_server")
        )
        ours = in_slice(listening(*family(task.worker_pid), *family(everything.worker_pid)))
        opened = {port for host, port in ours if not is_loopback(host)}
        assert opened == {*models, *(port_of(everything, name) for name in ("mcqa", "mcqa_simple_agent"))}
        every_port = {port for _, port in ours}

        assert statuses(hosts, "node2", head, opened, ROUTES) == {401}
        assert statuses(hosts, "node2", head, every_port - opened, [CONFIG]) == {"closed"}
        assert statuses(hosts, "node2", head, models[:1], [CHAT], Authorization=f"Bearer {SERVER_KEY}") == {
            401
        }
        assert statuses(hosts, "head", "127.0.0.1", every_port - {models[0]}, ROUTES, NOBODY) == {401}
        keyed = {"Authorization": f"Bearer {SERVER_KEY}"}
        assert statuses(hosts, "head", "127.0.0.1", heads, [CONFIG], NOBODY, **keyed) == {401}
        assert policy.requests == 0

        assert statuses(hosts, "head", "127.0.0.1", heads, [CONFIG]) == {200}
        assert statuses(hosts, "node2", head, models[1:], [CHAT], **keyed) == {200}
        assert [out.value["reward"] for out in gym.run_rollouts(rows)] == [1.0] * len(rows)
        (away,) = gym.run_rollouts([directed({**rows[0], "agent_ref": {"name": "far"}}, "say:hello")])
        assert (away.value["host"], away.value["said"]) == ("node1", "hello")

        told = {**rows[0], "agent_ref": {"name": "far"}, "tell": True}
        for row in (told, directed(rows[0], "status:400")):
            (failed,) = gym.run_rollouts([row])
            assert not failed.ok
            if row is told:
                assert f"http://{head}:{models[0]}/shardgym-key-***/v1" in failed.failure.message
    assert "/shardgym-key-***/v1" in Path(task.log_dir, "far.log").read_text()
    model_log = Path(everything.log_dir, "policy_model.log").read_text()
    assert "/***/policy_model/v1" in model_log
    assert f"Refused a request from {hosts.address('node2')}" in model_log


def test_a_workers_port_opens_only_for_a_holder_on_another_host(hosts):
    import ray

    def addresses(gym):
        return {host for host, _ in listening(gym.status()[0].worker_pid)}

    def step_vector_env(gym):
        env = gym.vector_env("envs")
        env.reset(seed=0)
        return env.step([0])[1].tolist()

    def step_episode(gym):
        with gym.episode({"seed": 0}) as episode:
            episode.reset()
            return [episode.step(0).value[1]]

    shard = {"name": "envs", "backend": "gymnasium", "env_id": "CartPole-v1", "nodes": {"host": "head"}}
    for step in (step_vector_env, step_episode):
        with sg.build_sharded_gym_actors(config(shard)) as gym:
            assert step(gym) == [1.0] and addresses(gym) == {"127.0.0.1"}
            away = ray.remote(num_cpus=0, label_selector={"host": "node1"})(step)
            assert ray.get(away.remote(gym), timeout=60) == [1.0]
            assert addresses(gym) == {"127.0.0.1", hosts.address("head")}
