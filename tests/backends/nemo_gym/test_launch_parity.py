"""Forked servers give the same results as servers that are launched as Gym does."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

import shardgym as sg
from tests.envs import by_index
from tests.gym_support import ScriptedPolicy, directed, example_rows, gym_config, gym_shard
from tests.support import footprint

pytestmark = [pytest.mark.nemo, pytest.mark.usefixtures("ray_cluster")]

SERVERS = [
    "mcqa",
    "gpqa_diamond",
    "example_multi_step",
    "example_single_tool_call",
    "example_session_state_mgmt",
    "workplace_assistant",
]


class ToolCaller(ScriptedPolicy):
    """Makes the calls of a `[[calls:HEX]]` directive, one each turn."""

    def reply(self, row, messages, directives):
        if "calls" not in directives:
            return super().reply(row, messages, directives)
        calls = json.loads(bytes.fromhex(directives["calls"]))
        turn = sum(message["role"] == "tool" for message in messages)
        if turn == len(calls):
            return {"content": "Done."}
        return {"tool_calls": [{"id": f"call-{turn}", "type": "function", "function": calls[turn]}]}


def right_and_wrong(server, row):
    def call(name, **arguments):
        return {"name": name, "arguments": json.dumps(arguments)}

    if server == "workplace_assistant":
        calls = row["ground_truth"]
    elif server == "example_session_state_mgmt":
        counts = re.findall(r"add (\d+)", row["responses_create_params"]["input"][-1]["content"])
        calls = [
            *(call("increment_counter", count=int(count)) for count in counts),
            call("get_counter_value"),
        ]
    elif server == "example_single_tool_call":
        calls = [call("get_weather", city="Oslo")]
    else:
        return [row, directed(row, "wrong")]
    return [directed(row, f"calls:{json.dumps(made).encode().hex()}") for made in (calls, [])]


def essence(result):
    """A result without its random ids and its times."""
    keys = ("type", "name", "arguments", "output", "generation_token_ids")
    return result["reward"], [[item.get(key) for key in keys] for item in result["response"]["output"]]


def test_six_environments_give_the_same_results_forked_and_stock():
    known = {server: example_rows(server) for server in SERVERS}
    rows = [each for server in SERVERS for row in known[server] for each in right_and_wrong(server, row)]
    results = {}
    with ToolCaller(known["mcqa"] + known["gpqa_diamond"] + known["example_multi_step"]) as policy:
        for launch, scripts in (("auto", 0), ("stock", 13)):
            cfg = gym_config(gym_shard("all", *SERVERS), server_launch=launch)
            with sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym:
                commands = [Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in footprint(gym)]
                assert sum(command[1:2] == ["app.py"] for command in commands) == scripts
                outcomes = by_index(gym.run_rollouts(rows, timeout=100))
            results[launch] = [essence(out.value) for out in outcomes]
    assert results["auto"] == results["stock"]
    rewards = defaultdict(set)
    for out in outcomes:
        rewards[out.route.removesuffix("_simple_agent")].add(out.value["reward"])
    assert all(rewards[server] == {0.0, 1.0} for server in SERVERS if server != "example_single_tool_call")
