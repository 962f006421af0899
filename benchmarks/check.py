"""`shardgym check` beside NeMo Gym's own offline parse of the same config, each in a new process.

Usage: python -m benchmarks.check [UNSHARDED_RECIPE]. The default is 40 environments and the policy proxy.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shardgym as sg
from benchmarks.harness import Comparison, interleave, show

POLICY = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
GYM_PARSE = """
import json, sys
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf
config = OmegaConf.create(json.load(open(sys.argv[1])))
GlobalConfigDictParser().parse(GlobalConfigDictParserConfig(
    initial_global_config_dict=config, skip_load_from_cli=True, skip_load_from_dotenv=True, offline=True))
print("parsed")
"""


def generated_recipe(folder: Path) -> Path:
    paths = [POLICY]
    for name in (f"quiz{number}" for number in range(40)):
        agent = {
            "entrypoint": "app.py",
            "resources_server": {"type": "resources_servers", "name": name},
            "model_server": {"type": "responses_api_models", "name": "policy_model"},
        }
        entries = {
            name: {"resources_servers": {"mcqa": {"entrypoint": "app.py", "domain": "other"}}},
            f"{name}_agent": {"responses_api_agents": {"simple_agent": agent}},
        }
        paths.append(str(folder / f"{name}.yaml"))
        Path(paths[-1]).write_text(json.dumps(entries))
    recipe = folder / "recipe.json"
    recipe.write_text(json.dumps({"config_paths": paths}))
    return recipe


def seconds(proof: str, *arguments: object) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    if proof not in done.stdout:
        raise RuntimeError(done.stdout + done.stderr)
    return time.perf_counter() - began


def main(argv: list[str]) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        recipe = argv[0] if argv else generated_recipe(Path(folder))
        policy = {"policy_base_url": "http://127.0.0.1:1/v1", "policy_api_key": "x", "policy_model_name": "x"}
        config = Path(folder, "gym.json")
        config.write_text(json.dumps({**policy, **sg.parse_shard_plan(recipe).shards[0].config}))
        contenders = {
            # This check passes only if Gym has resolved the whole config.
            "ours": functools.partial(seconds, "✓ overlays", "-m", "shardgym", "check", recipe),
            "gym": functools.partial(seconds, "parsed", "-c", GYM_PARSE, config),
        }
        samples = interleave(contenders, 5)
    name, beside = "shardgym check", "Gym's offline parse"
    return [Comparison(name, beside, "s", samples["ours"], samples["gym"], target=2.0, at_most=True)]


if __name__ == "__main__":
    show(main(sys.argv[1:]))
