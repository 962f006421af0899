"""Real NeMo Gym in tests: configs from the wheel, and the scripted policy."""

import contextlib
from pathlib import Path

import psutil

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
    "servers_of",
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


def servers_of(status):
    """Each process of a replica that has a log, by the log's name. Its parent, the warden, has that open."""
    found = {}
    for pid in family(status.worker_pid):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            logs = [Path(file.path) for file in process.parent().open_files()]
            found = {log.stem: pid for log in logs if log.parent == Path(status.log_dir)} | found
    return found


def server_pid(status, name):
    return servers_of(status)[name]
