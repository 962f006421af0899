"""What `check` says of a shared venv, and of settings that only Gym's own parser finds."""

import json
import re

import pytest

from shardgym.checks.job import load_job
from shardgym.checks.rules.gym import shards_resolve
from shardgym.checks.running import check_job
from tests.checks.configs import MCQA, assert_finds, gym_shard, job, ref

pytestmark = pytest.mark.nemo

SERVERS = {
    "direct": {"app.py": "# No sys.path here.\nimport json, absent_a.sub\nfrom absent_b import name"},
    "nested": {
        "app.py": "from resources_servers.nested import scoring",
        "scoring.py": "from .deep.rules import RULES",
        "deep/rules.py": "import absent_c\nfrom .. import scoring",
    },
    "lazy": {
        "app.py": "def verify():\n    import absent_d, absent_unlisted",
        "requirements.txt": "\ufeffAbsent-D>=1  # a grader\r\n-e nemo-gym[dev] @ ../../\r\nnever-imported\r\n",
    },
    "sound": {
        "app.py": "import helper, yaml\ntry:\n    import absent_e\nexcept ImportError:\n    import optional",
        "helper.py": "import typing\nif typing.TYPE_CHECKING:\n    import absent_f",
        "optional.py": "import absent_g",
    },
    "vendored": {"app.py": "import sys\nsys.path.insert(0, 'vendor')\nimport absent_h"},
    "installing": {"app.py": "import os\nif os.name:\n    open('ran', 'w')\nimport absent_i"},
}
PUZZLES = "resources_servers/reasoning_gym/configs/reasoning_gym.yaml"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for server, files in SERVERS.items():
        for name, text in files.items():
            (path := root / "resources_servers" / server / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    (agent := root / "responses_api_agents/thinker").mkdir(parents=True)
    (agent / "app.py").write_text("import absent_j")
    thinker = {"entrypoint": "app.py", "model_server": ref("policy_model")}
    agents = {"thinker": {"responses_api_agents": {"thinker": thinker}}}
    policy = {"policy_base_url": "http://127.0.0.1:9/v1"}
    own = {
        name: {"resources_servers": {name: {"entrypoint": "app.py", "domain": "other"}}} for name in SERVERS
    }
    (root / "own.yaml").write_text(json.dumps(own))
    (root / "site.yaml").write_text("dry_run: true\nserver_spinup_timeout_seconds: 7200")
    (root / "slip.yaml").write_text("server_spinup_timeout_seconds: 2h")
    shards = [
        gym_shard("own", "own.yaml"),
        gym_shard("puzzles", PUZZLES),
        gym_shard("built", PUZZLES, overrides={"server_venv": "per_server"}),
        gym_shard("brought", PUZZLES, runtime_env={"pip": ["reasoning-gym"]}),
        gym_shard("quiz", MCQA, "site.yaml"),
        gym_shard("slip", "slip.yaml"),
        gym_shard("wait", overrides={"model_endpoint_readiness_timeout_seconds": "2h"}),
        gym_shard("verifying", overrides=agents),
        gym_shard("training", overrides=agents | policy),
        gym_shard("invalid", MCQA, "resources_servers/spartqa/configs/spartqa.yaml"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMO_GYM_EXTRA_ROOTS", str(root))
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.chdir(root)
        loaded = load_job(job(*shards, server_venv="current", spinup_timeout=900))
        report = check_job(loaded, ())
    assert not list(root.rglob("ran")) and not list(root.rglob("__pycache__"))
    return loaded, report


@pytest.fixture
def report(checked):
    return checked[1]


def test_each_package_that_a_server_cannot_do_without_is_named_and_no_other(report):
    pattern = r"shard '(\w+)': (\w+) (?:needs|lists and imports) (.+?), which"
    found = {
        (each.level, *words.groups())
        for each in report["gym"].findings
        if (words := re.match(pattern, each.message))
    }
    assert found == {
        ("fatal", "puzzles", "reasoning_gym", "reasoning_gym"),
        ("fatal", "own", "direct", "absent_a, absent_b"),
        ("fatal", "own", "nested", "absent_c"),
        ("warn", "own", "lazy", "absent_d"),
        ("fatal", "training", "thinker", "absent_j"),
        ("warn", "verifying", "thinker", "absent_j"),
        ("skipped", "brought", "reasoning_gym", "reasoning_gym"),
    }
    assert_finds(
        report, "gym", "fatal", "reasoning_gym/requirements.txt lists there, or set server_venv: per_server"
    )


@pytest.mark.parametrize(
    ("facts", "address", "level"),
    [
        ({}, "local", "fatal"),
        ({}, "127.0.0.1:9", "warn"),
        ({"nodes": [{"count": 2, "cpus": 64}]}, "", "warn"),
        ({"nodes": [{"count": 2, "cpus": 64}], "mounts": {}}, "", "skipped"),
    ],
)
def test_a_job_for_other_nodes_or_a_container_is_not_refused(checked, monkeypatch, facts, address, level):
    monkeypatch.setenv("RAY_ADDRESS", address)
    for name, value in facts.items():
        monkeypatch.setattr(checked[0], name, value)
    found = [each for each in shards_resolve(checked[0]) if "'puzzles': reasoning_gym needs" in each.message]
    assert [each.level for each in found] == [level]


@pytest.mark.parametrize(
    ("name", "level", "message"),
    [
        ("gym", "fatal", "shard 'invalid'.*the config of spartqa_simple_agent invalid"),
        ("gym", "fatal", "shard 'wait'.*readiness_timeout_seconds is '2h'. Give it as a number"),
        ("gym_settings", "warn", "server_spinup_timeout_seconds has no effect here. Give it as a number"),
        ("gym_settings", "warn", "dry_run is set"),
        (
            "gym_settings",
            "warn",
            r"spinup_timeout \(900 s\) ends .* server_spinup_timeout_seconds \(7200 s\)",
        ),
    ],
)
def test_what_only_gyms_files_hold_is_found(report, name, level, message):
    assert_finds(report, name, level, message)
