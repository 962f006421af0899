"""A backend is one folder."""

from tests.support import python

SPEC = """
from shardgym.backends.listed_routes import read_routes, survey_routes
from shardgym.config.backend_specs import BackendSpec

SPEC = BackendSpec(
    backend="shardgym.backends.dice.backend:Dice",
    survey=survey_routes,
    keys={"sides": lambda shard, key: shard.integer(key, None), "routes": read_routes},
    required={"sides": "Say how many sides the die has."},
    inherited_keys={"luck": lambda block, key: block.number(key, 1)},
    actor_cpus=3,
)
"""
BACKEND = """
from shardgym.backends.base import Backend

class Dice(Backend):
    def run(self, row, route):
        return self.context.shard.setting("sides") * self.context.shard.setting("luck")
"""
USER = """
import sys, shardgym.backends
shardgym.backends.__path__.append(sys.argv[1])

import shardgym as sg
from shardgym.cli.plan import describe_plan
from shardgym.testing import FakeCluster

def job(**keys):
    return {"shards": [{"name": "d", "backend": "dice", **keys}], "luck": 2}

plan = sg.parse_shard_plan(job(sides=6))
assert plan.shards[0].actor_cpus == 3 and "luck" not in plan.shards[0].config
assert "sides: 6" in describe_plan(plan)
with sg.build_sharded_gym_actors(plan, cluster=FakeCluster()) as gym:
    assert next(gym.run_rollouts([{}])).value == 12
print(sg.preflight(job(sides=6), data=[{"task_source": "d"}, {"task_source": "coins"}])["data"])
print(sg.preflight(job(env_id="x"))["plan"])
print(sg.preflight(job(sides=6, backend="python"))["plan"])
"""


def test_a_new_folder_gives_keys_defaults_checks_and_rows(tmp_path):
    (folder := tmp_path / "dice").mkdir()
    for name, text in {"__init__": "", "spec": SPEC, "backend": BACKEND}.items():
        (folder / f"{name}.py").write_text(text)
    done = python("-c", USER, tmp_path)
    assert done.returncode == 0, done.stderr
    for words in (
        "No shard hosts task_source 'coins'",
        "Say how many sides the die has.",
        "env_id: has no effect on a dice shard",
        "sides: has no effect on a python shard. Remove it, or set backend: dice.",
    ):
        assert words in done.stdout


def test_no_spec_imports_a_framework():
    script = "import sys; from shardgym.config.backend_specs import built_in; print(*built_in())\n"
    script += "print({'nemo_gym', 'gymnasium', 'numpy', 'ray', 'aiohttp', 'pydantic'} & set(sys.modules))"
    assert python("-c", script).stdout == "nemo_gym python gymnasium openenv\nset()\n"
