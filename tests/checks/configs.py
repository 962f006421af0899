"""Small configs, and a way to read a report."""

import re

POLICY = "responses_api_models/vllm_model/configs/vllm_model_for_training.yaml"
MCQA = "resources_servers/mcqa/configs/mcqa.yaml"
MULTI_STEP = "resources_servers/example_multi_step/configs/example_multi_step.yaml"
CODE_GEN = "resources_servers/code_gen/configs/code_gen.yaml"
MATH = "resources_servers/math_with_judge/configs/math_with_judge.yaml"


def shard(name, **keys):
    return {"name": name, "backend": "python", "entrypoint": "json:JSONDecoder", **keys}


def gym_shard(name, *paths, **keys):
    return {"name": name, "config_paths": [POLICY, *paths], **keys}


def job(*shards, **keys):
    return {"env": {"nemo_gym": {"shards": list(shards or [shard("math")]), **keys}}}


def readiness(seconds):
    return {"services": [{"name": "judge", "url": "http://127.0.0.1:9/health"}], "timeout_seconds": seconds}


def ref(name, kind="responses_api_models"):
    return {"type": kind, "name": name}


def resources(**settings):
    return {"resources_servers": {"mcqa": {"entrypoint": "app.py", "domain": "other", **settings}}}


def agent(server, **settings):
    own = {
        "resources_server": ref(server, "resources_servers"),
        "model_server": ref("policy_model"),
        **settings,
    }
    return {"responses_api_agents": {"simple_agent": {"entrypoint": "app.py", **own}}}


def environment(name, **settings):
    """The entries of a Gym file with one resources server and its agent."""
    return {name: resources(**settings), f"{name}_agent": agent(name)}


def proxy(**settings):
    own = {"base_url": "http://127.0.0.1:9/v1", "api_key": "unused", "model": "judge", **settings}
    return {"responses_api_models": {"vllm_model": {"entrypoint": "app.py", **own}}}


def gpu_judge(model="judge"):
    own = {"entrypoint": "app.py", "model": model, "vllm_serve_kwargs": {"tensor_parallel_size": 4}}
    return {"responses_api_models": {"local_vllm_model": own}}


def assert_finds(report, name, level, pattern=""):
    """The check has a finding of this level that matches, and none that is worse."""
    result = report[name]
    assert result.status == level, str(report)
    assert any(f.level == level and re.search(pattern, f.message, re.DOTALL) for f in result.findings), str(
        result
    )
