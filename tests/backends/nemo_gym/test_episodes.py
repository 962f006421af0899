"""Episodes on real NeMo Gym, on one replica that was given no policy."""

import asyncio
import json
import os
import signal

import pytest

import shardgym as sg
from tests.backends.nemo_gym.recorded import recordings, tool_outputs
from tests.backends.nemo_gym.test_collector import SESSIONS
from tests.checks.configs import agent
from tests.gym_support import example_rows, gym_config, gym_shard, server_pid
from tests.support import eventually, live_groups, restarted

pytestmark = pytest.mark.nemo

COUNTER, TURNS = "example_session_state_mgmt", "example_multi_turn_gymnasium"
TASK_SERVER = "example_single_tool_call_single_agent_turn"
SERVERS = {
    "table": """
import asyncio
from resources_servers.gymnasium import GymnasiumServer

class Server(GymnasiumServer):
    ray_enabled = False

    async def reset(self, metadata, session_id=None):
        self.session_state[session_id] = 1
        await asyncio.sleep(metadata.get("sleep", 0))
        return "Your turn.", {"open": len(self.session_state)}

    async def step(self, action, metadata, session_id=None):
        return None, 0.0, False, False, {}

Server.run_webserver()
""",
    "walk": """
from fastapi import Request
from fastapi.responses import PlainTextResponse
from nemo_gym.base_resources_server import SimpleResourcesServer

PLACES, CLOSED = {}, []

class Server(SimpleResourcesServer):
    ray_enabled = False

    def setup_webserver(self):
        app = super().setup_webserver()
        app.post("/step")(self.step)
        app.post("/closed")(self.closed)
        app.post("/{tool}")(self.any_tool)
        return app

    async def seed_session(self, request: Request, body: dict):
        PLACES[request.session["session_id"]] = 0
        return {"seeded_with": body}

    async def close_resources_session(self, request: Request, body: dict):
        CLOSED.append(body)

    async def closed(self):
        return CLOSED

    async def step(self, request: Request, body: dict):
        place = PLACES[request.session["session_id"]] = PLACES[request.session["session_id"]] + body["by"]
        return {"place": place, "reward": 0.5, "done": place == 3}

    async def any_tool(self, request: Request, tool: str):
        return PlainTextResponse(f"{tool} for {request.headers['x-shardgym-row']}")

    async def verify(self, request: Request, body: dict):
        return {"reward": PLACES.pop(request.session["session_id"], 0)}

Server.run_webserver()
""",
}


@pytest.fixture(scope="module")
def ray_cluster(shared_cluster, tmp_path_factory):
    folder, overrides = tmp_path_factory.mktemp("servers"), {}
    for name, source in SERVERS.items():
        (home := folder / "resources_servers" / name).mkdir(parents=True)
        (home / "app.py").write_text(source)
        (home / "requirements.txt").touch()
        overrides[name] = {"resources_servers": {name: {"entrypoint": "app.py", "domain": "other"}}}
        overrides[f"{name}_agent"] = agent(name)
    shard = gym_shard("all", COUNTER, TURNS, overrides=overrides)
    shard["config_paths"].append(SESSIONS)
    routes = {"weather": TASK_SERVER, "walks": "walk_environment_server"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        gym = sg.build_sharded_gym_actors(gym_config(shard, environment_server_routes=routes))
    with gym:
        yield gym
    eventually(lambda: not live_groups(), 10)


@pytest.fixture
def gym(ray_cluster):
    return ray_cluster


def own(name):
    return {"responses_create_params": {"input": "Go."}, "agent_ref": {"name": f"{name}_agent"}}


def count(episode):
    return episode.call("get_counter_value").value["count"]


def test_recorded_tool_calls_give_the_recorded_outputs_and_rewards_in_many_episodes_at_once(gym):
    async def play(recording):
        async with gym.episode(recording.row) as episode:
            assert (await episode.areset()).value == (None, {})
            outputs = [
                (await episode.acall(item["name"], **json.loads(item["arguments"]))).value
                for item in recording.output
                if item["type"] == "function_call"
            ]
            return outputs, (await episode.averify(recording.response)).value["reward"]

    async def play_all():
        return await asyncio.gather(*map(play, recorded))

    recorded = recordings(COUNTER, f"{COUNTER}_simple_agent") * 8
    assert asyncio.run(play_all()) == [(tool_outputs(each.output), each.reward) for each in recorded]


def test_verify_goes_by_the_state_and_a_reset_begins_anew(gym):
    row = example_rows(COUNTER)[0]
    with gym.episode(row) as episode:
        assert "Call reset() before call()" in episode.call("get_counter_value").failure.message
        assert episode.verify("Done.").failure.type_name == "ResetNeeded"
        episode.reset()
        assert episode.verify("Done.").value["reward"] == 0
        assert episode.call("increment_counter", {"count": 3}).value == {"success": True}
        assert episode.verify("Done.").value["reward"] == 1
        episode.reset()
        assert count(episode) == row["initial_count"]


def test_a_bad_call_fails_alone_and_no_name_leads_to_another_path(gym):
    names = ["", "..", "verify", "verify\n", "verify/", "./verify", "%76erify", "verify?", "shardgym/offer"]
    with gym.episode(example_rows(COUNTER)[0]) as episode:
        episode.reset()
        for name in (*names, "seed_session", "livez", "decrement"):
            failure = episode.call(name).failure
            assert "Its tools: get_counter_value, increment_counter." in failure.message, name
        assert episode.call("increment_counter", count="many").failure.http_status == 422
        assert "by name" in episode.call("increment_counter", 1).failure.message
        assert "has no /step" in episode.step("Hello.").failure.message
        assert episode.verify(None).failure.type_name == "InvalidCompletion"
        assert count(episode) == 3


def test_recorded_turns_give_the_recorded_questions_and_rewards(gym):
    for recording in recordings(TURNS, f"{TURNS}_agent"):
        turns = [item for item in recording.output if item.get("role") == "assistant"]
        with gym.episode(recording.row) as episode:
            assert episode.reset().value == (None, {})
            assert [episode.step([turn]).value for turn in turns] == [
                *((question, 0.0, False, False, {}) for question in recording.row["follow_ups"]),
                (None, recording.reward, True, False, {}),
            ]
            assert episode.step("One more.").failure.type_name == "ResetNeeded"
            assert "has no /verify" in episode.verify("Done.").failure.message
            episode.reset()
            assert [episode.step("No idea.").value[1:3] for _ in turns][-1] == (0.0, True)


def test_the_state_of_an_episode_that_is_left_early_is_freed(gym):
    def open_tables():
        with gym.episode(own("table")) as episode:
            observation, info = episode.reset().value
            assert observation == "Your turn."
            return info["open"]

    with gym.episode(own("table")) as episode:
        assert [episode.reset().value[1] for _ in range(2)] == [{"open": 1}] * 2
        assert open_tables() == 2
    eventually(lambda: open_tables() == 1)
    with gym.episode({**own("table"), "sleep": 60}, timeout=1) as episode:
        failure = episode.reset().failure
        assert failure.kind == "timeout" and "for the environment, at /reset of table" in failure.message
    eventually(lambda: open_tables() == 1)


def test_a_servers_own_step_and_a_verifier_that_frees_the_state(gym):
    with gym.episode(own("walk")) as episode:
        episode.reset()
        assert "takes a dict" in episode.step("North.").failure.message
        assert episode.step({"by": 1}).value == ({"place": 1}, 0.5, False, False, {})
        assert episode.step({"by": 2}).value == ({"place": 3}, 0.5, True, False, {})
        tool, _, number = episode.call("größe").value.split()
        assert tool == "größe" and int(number) > 0
        assert episode.verify("Done.").value["reward"] == 3
        assert "freed the episode's state" in episode.verify("Done.").failure.message
        assert episode.step({"by": 1}).failure.type_name == "ResetNeeded"


def test_a_task_is_seeded_and_closed_as_an_environment_server_would(gym):
    def task(taskset, row):
        return {"task_id": {"taskset": taskset, "task_id": "1"}, "task_input": row}

    prompt = {"responses_create_params": {"input": "Go."}}
    with gym.episode(task("weather", prompt)) as episode:
        assert episode.reset().value[1]["resources_session_id"]
        assert episode.call("get_weather", city="Oslo").value["city"] == "Oslo"
        called = {"role": "assistant", "tool_calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}]}
        assert episode.verify([called]).value["reward"] == 1
    assert gym.verify([task("weather", prompt)], [[called]])[0].value["reward"] == 1
    with gym.episode(task("walks", {**prompt, "goal": 3, "task_data": {"start": 0}})) as episode:
        seed = episode.reset().value[1]["seeded_with"]
        assert seed["task_data"] == {"goal": 3, "start": 0}
        episode.reset()
        assert {key: seed[key] for key in ("resources_session_id", "episode_id")} in episode.call(
            "closed"
        ).value


def test_an_episode_never_goes_on_with_a_revived_servers_empty_session(gym):
    row, worker = example_rows(COUNTER)[0], gym.status()[0].worker_pid
    with gym.episode(row) as first, gym.episode(row) as second:
        assert first.reset().ok and second.reset().ok
        os.kill(server_pid(gym.status()[0], f"{COUNTER}_resources_server"), signal.SIGKILL)
        assert restarted(gym).worker_pid == worker
        outcomes = [first.call("get_counter_value"), second.verify("Done."), first.reset()]
        assert [out.failure.kind for out in outcomes] == ["crashed"] * 3
    with gym.episode(row) as episode:
        episode.reset()
        assert count(episode) == row["initial_count"]
