"""Real NeMo Gym in tests: configs from the wheel, and the scripted policy."""

from examples.nemo_gym.scripted_policy import ScriptedPolicy, directed, example_rows

__all__ = [
    "POLICY_PATH",
    "ScriptedPolicy",
    "directed",
    "example_rows",
    "gym_config",
    "gym_shard",
    "server_path",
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
