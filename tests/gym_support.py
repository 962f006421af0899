"""Real NeMo Gym in tests: configs from the wheel, and the scripted policy."""

import os

from examples.nemo_gym.scripted_policy import ScriptedPolicy, directed, example_rows
from tests.support import family

__all__ = [
    "POLICY_PATH",
    "ScriptedPolicy",
    "directed",
    "example_rows",
    "gym_config",
    "gym_shard",
    "model_server",
    "server_path",
    "server_pid",
]

POLICY_PATH = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"


def server_path(server):
    return f"resources_servers/{server}/configs/{server}.yaml"


def gym_shard(name, *servers, **keys):
    return {"name": name, "config_paths": [POLICY_PATH, *map(server_path, servers)], "actor_cpus": 1, **keys}


def gym_config(*shards, **keys):
    return {
        "shards": list(shards),
        "server_venv": "current",
        "spinup_timeout": 180,
        "allowed_duplicate_entries": ["policy_model"],
        **keys,
    }


def model_server(**settings):
    own = {"entrypoint": "app.py", "model": "j", "api_key": "key-of-the-judge", **settings}
    own |= {"return_token_id_information": False, "uses_reasoning_parser": False}
    return {"responses_api_models": {"vllm_model": own}}


def server_pid(status, name):
    log = f"{status.log_dir}/{name}.log"
    return next(pid for pid in family(status.worker_pid) if os.readlink(f"/proc/{pid}/fd/1") == log)
