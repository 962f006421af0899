"""Real NeMo Gym: start, memory, shutdown and rollouts, beside Gym's own `RunHelper` and `run_examples`."""

import argparse
import asyncio
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import ray

import shardgym as sg
from benchmarks import harness
from benchmarks.harness import Comparison, interleave, show
from examples.nemo_gym.scripted_policy import ScriptedPolicy, example_rows
from tests.gym_support import server_pid

POLICY = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
# 7 and 4 servers: a policy proxy each, and a resources server, an agent and a relay for each environment.
# shardgym launches no relay.
SHARDS = {"a": ["mcqa", "example_multi_step"], "b": ["example_session_state_mgmt"]}
ROLLOUTS = 500
MCQA_SERVERS = ["mcqa", "mcqa_simple_agent", "policy_model"]


def config_paths(servers: list[str]) -> list[str]:
    return [POLICY, *(f"resources_servers/{name}/configs/{name}.yaml" for name in servers)]


@ray.remote(num_cpus=1)
class StockShard:
    def start(self, config: dict[str, Any]) -> int:
        for fd in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        from nemo_gym.cli.env import RunHelper
        from nemo_gym.global_config import GlobalConfigDictParserConfig
        from omegaconf import OmegaConf

        self.loop = asyncio.new_event_loop()
        self.helper = RunHelper()
        options = {"skip_load_from_cli": True, "skip_load_from_dotenv": True}
        self.helper.start(
            GlobalConfigDictParserConfig(initial_global_config_dict=OmegaConf.create(config), **options)
        )
        return os.getpid()

    def rollouts_per_second(self, rows: list[Any]) -> float:
        """Timed in here, so that no row or result passes through Ray."""
        from nemo_gym.rollout_collection import RolloutCollectionHelper

        async def run() -> float:
            began = time.perf_counter()
            rewards = [(await done)[1]["reward"] for done in RolloutCollectionHelper().run_examples(rows)]
            return sum(rewards) / (time.perf_counter() - began)

        return self.loop.run_until_complete(run())

    def stop(self) -> None:
        self.helper.shutdown()


def stock_config(servers: list[str], number: int, url: str, venvs: Path) -> dict[str, Any]:
    """Every venv is a link to this one, so that Gym builds none."""
    folders = [
        "responses_api_models/vllm_model",
        "responses_api_agents/simple_agent",
        "environment_servers/legacy_agent",
    ]
    for folder in folders + [f"resources_servers/{name}" for name in servers]:
        (venvs / folder).mkdir(parents=True, exist_ok=True)
        if not (venvs / folder / ".venv").exists():
            (venvs / folder / ".venv").symlink_to(sys.prefix)
    low = 6000 + 1000 * harness.SIDE + 500 * number
    return {
        "config_paths": config_paths(servers),
        "policy_base_url": url,
        "policy_api_key": "unused",
        "policy_model_name": "scripted",
        "skip_venv_if_present": True,
        "uv_venv_dir": str(venvs),
        "ray_head_node_address": ray.get_runtime_context().gcs_address,
        "head_server": {"port": low},
        "port_range_low": low + 1,
        "port_range_high": low + 499,
    }


def build(shards: dict[str, list[str]], url: str) -> sg.ShardSet:
    cfg = {
        "shards": [
            {"name": name, "config_paths": config_paths(own), "actor_cpus": 1} for name, own in shards.items()
        ],
        "allowed_duplicate_entries": ["policy_model"],
        "placement_strategy": "PACK",
        "server_venv": "current",
    }
    return sg.build_sharded_gym_actors(cfg, base_urls=[url], model_name="scripted")


def megabytes(actor_pids: list[Any]) -> float:
    """The proportional set size of the actors and all their descendants."""
    actors = map(psutil.Process, actor_pids)
    return (
        sum(each.memory_full_info().pss for actor in actors for each in (actor, *actor.children(True))) / 1e6
    )


def our_life(url: str) -> tuple[float, float, float]:
    began = time.perf_counter()
    gym = build(SHARDS, url)
    start = time.perf_counter() - began
    memory = megabytes([status.pid for status in gym.status()])
    began = time.perf_counter()
    gym.shutdown()
    return start, memory, time.perf_counter() - began


def stock_life(url: str, venvs: Path) -> tuple[float, float, float]:
    configs = [stock_config(servers, number, url, venvs) for number, servers in enumerate(SHARDS.values())]
    began = time.perf_counter()
    actors = [StockShard.remote() for _ in configs]
    pids = ray.get([actor.start.remote(config) for actor, config in zip(actors, configs, strict=True)])
    start = time.perf_counter() - began
    memory = megabytes(pids)
    began = time.perf_counter()
    ray.get([actor.stop.remote() for actor in actors])
    for actor in actors:
        ray.kill(actor)
    return start, memory, time.perf_counter() - began


def lives(url: str, venvs: Path, rounds: int) -> list[Comparison]:
    got = interleave({"ours": lambda: our_life(url), "theirs": lambda: stock_life(url, venvs)}, rounds)
    ours, theirs = (list(zip(*got[name], strict=True)) for name in ("ours", "theirs"))
    beside = "Gym's `RunHelper` in Ray actors"
    return [
        Comparison("Start of two Gym shards, 11 servers", beside, "s", ours[0], theirs[0], 4, inverse=True),
        Comparison("Their memory (PSS)", beside, "MB", ours[1], theirs[1], 0.75, at_most=True),
        Comparison("Their shutdown", beside, "s", ours[2], theirs[2], 5, inverse=True),
    ]


def rollouts(url: str, venvs: Path, rounds: int) -> Comparison:
    """Only right answers count, and the policy gives no others."""
    rows = example_rows("mcqa") * (ROLLOUTS // 5)
    stock = StockShard.remote()
    ray.get(stock.start.remote(stock_config(["mcqa"], 0, url, venvs)))
    with build({"a": ["mcqa"]}, url) as gym:

        def ours() -> float:
            began = time.perf_counter()
            return sum(out.value["reward"] for out in gym.run_rollouts(rows)) / (time.perf_counter() - began)

        contenders = {"ours": ours, "theirs": lambda: ray.get(stock.rollouts_per_second.remote(rows))}
        interleave(contenders, 1)
        got = interleave(contenders, rounds)
    ray.get(stock.stop.remote())
    return Comparison(
        "mcqa, instant policy, through the gateway",
        "plain `run_examples`",
        "rollouts/s",
        got["ours"],
        got["theirs"],
        1.0,
    )


def revival(url: str, rounds: int) -> Comparison:
    """Each kind of server in turn. Both times end when a row has its right reward."""
    rows = example_rows("mcqa")[:1]

    def seconds_to_reward(gym: sg.ShardSet, began: float) -> float:
        if next(gym.run_rollouts(rows, retries=1)).value["reward"] != 1:
            raise RuntimeError("a wrong reward")
        return time.perf_counter() - began

    warm, cold = [], []
    for server in MCQA_SERVERS * rounds:
        began = time.perf_counter()
        with build({"a": ["mcqa"]}, url) as gym:
            cold.append(seconds_to_reward(gym, began))
            pid, began = server_pid(gym.status()[0], server), time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            warm.append(seconds_to_reward(gym, began))
    return Comparison(
        "Killed Gym server to serving again", "a cold start", "s", warm, cold, 0.3, at_most=True
    )


def main(argv: list[str]) -> list[Comparison]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args(argv).rounds
    with (
        sg.local_cluster([{"CPU": 4}]),
        ScriptedPolicy(example_rows("mcqa")) as policy,
        tempfile.TemporaryDirectory() as venvs,
    ):
        logging.getLogger("shardgym").setLevel(logging.ERROR)
        return [
            *lives(policy.url, Path(venvs), rounds),
            rollouts(policy.url, Path(venvs), rounds + 2),
            revival(policy.url, rounds),
        ]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
