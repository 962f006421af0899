"""A stand-in for a checkout of NeMo RL, with only the names that the launcher and the adapter use."""

_CALLER = "from nemo_rl.environments.nemo_gym import spinup_nemo_gym_actor\n"


def write_checkout(root, gym_venv, script=""):
    files = {
        "nemo_rl/__init__.py": "",
        "nemo_rl/environments/nemo_gym.py": "spinup_nemo_gym_actor = None\n",
        "nemo_rl/algorithms/grpo.py": _CALLER,
        "nemo_rl/algorithms/single_controller_utils/setup.py": _CALLER,
        "nemo_rl/distributed/ray_actor_environment_registry.py": (
            "get_actor_python_env = {'nemo_rl.environments.nemo_gym.NemoGym': 'uv run --extra nemo_gym'}.get\n"
        ),
        "nemo_rl/utils/venvs.py": (
            f"def create_local_venv_on_each_node(command, name):\n    return '{gym_venv}/bin/python'\n"
        ),
        "examples/nemo_gym/run_grpo_nemo_gym.py": script,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
