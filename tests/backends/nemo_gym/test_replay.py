"""Real models' recorded turns, played against the wheel's environments, earn the recorded rewards."""

import pytest

import shardgym as sg
from tests.backends.nemo_gym.recorded import ReplayingPolicy, recordings, tool_outputs
from tests.envs import by_index
from tests.gym_support import gym_config, gym_shard

pytestmark = [pytest.mark.nemo, pytest.mark.usefixtures("ray_cluster")]

# Each runs offline, and has a recorded reward above 0. The value ends the name of its agent.
SERVERS = {
    "calendar": "simple_agent",
    "citation_if": "simple_agent",
    "code_gen": "simple_agent",  # Verifies in Ray tasks.
    "example_multi_step": "simple_agent",
    "example_multi_turn_gymnasium": "agent",  # Has /reset and /step, and keeps its place by session.
    "example_session_state_mgmt": "simple_agent",  # A counter for each session.
    "example_single_tool_call": "simple_agent",
    "example_tool_call_multireward": "simple_agent",
    "math_with_code": "simple_agent",  # A Python process for each session.
    "single_step_tool_use_with_argument_comparison": "agent",
    "xlam_fc": "simple_agent",
}
# math_with_code's tool has gained fields since it was recorded, and its agent a limit of three turns.
SAME_TOOL_OUTPUTS = SERVERS.keys() - {"math_with_code"}


def test_eleven_environments_give_each_recorded_reward():
    recorded = {server: recordings(server, f"{server}_{agent}") for server, agent in SERVERS.items()}
    everything = [each for own in recorded.values() for each in own]
    assert (len(recorded), len(everything)) == (11, 55)
    assert all(any(each.reward for each in own) for own in recorded.values())

    cfg = gym_config(gym_shard("all", *SERVERS))
    with (
        ReplayingPolicy(everything) as policy,
        sg.build_sharded_gym_actors(cfg, base_urls=[policy.url], model_name="m") as gym,
    ):
        outcomes = by_index(gym.run_rollouts([each.row for each in everything], timeout=120))

    assert len(outcomes) == 55
    values = (out.value for out in outcomes)
    results = {server: [next(values) for _ in own] for server, own in recorded.items()}
    assert {server: [result["reward"] for result in own] for server, own in results.items()} == {
        server: [each.reward for each in own] for server, own in recorded.items()
    }
    said = {server: [tool_outputs(r["response"]["output"]) for r in own] for server, own in results.items()}
    for server in SAME_TOOL_OUTPUTS:
        assert said[server] == [tool_outputs(each.output) for each in recorded[server]], server
    assert sum(len(outputs) for own in said.values() for outputs in own) == 55
    assert said["math_with_code"][0][0]["stdout"] == "[-3]\n"
