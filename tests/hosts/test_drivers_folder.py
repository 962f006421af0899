"""The user's files are in a folder that only the head sees."""

import importlib.metadata
import sys

import pytest

import shardgym as sg
from tests.gym_support import POLICY_PATH, example_rows, gym_config, gym_shard, server_path

PROJECT = {
    "tasks/counting.py": """
        from .rules import STEP

        class Env:
            def run(self, row):
                import late

                return {"reward": row.n * STEP + late.BONUS, "row": row}
        """,
    "tasks/rules.py": "STEP = 10",
    "late.py": "BONUS = 1",
    "records.py": """
        import dataclasses

        @dataclasses.dataclass
        class Record:
            n: int
        """,
    "poles.py": """
        import gymnasium

        gymnasium.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
        """,
    "scoring.py": """
        import socket

        def where(row, result):
            return result["reward"], socket.gethostname()

        def score(item):
            return 1 / item.n
        """,
    "train.py": """
        import shardgym as sg
        import scoring
        from records import Record

        shards = [
            {"name": "count", "backend": "python", "entrypoint": "tasks.counting:Env", "nodes": {"host": "node1"}},
            {"name": "poles", "backend": "gymnasium", "env_id": "poles:Short-v0", "nodes": {"host": "node2"}},
        ]
        with sg.build_sharded_gym_actors({"shards": shards}, postprocess=scoring.where) as gym:
            print(next(gym.run_rollouts([Record(2)], route="count")).value)
            print(next(gym.run_rollouts([{}], route="poles")).value)
        with sg.WorkerPool(scoring.score, workers=3, pg_pack_strategy="STRICT_SPREAD") as pool:
            with pool.lease() as first, pool.lease() as second, pool.lease() as third:
                for lease in (first, second, third):
                    print(lease.run(Record(4)).value, "return 1 / item.n" in lease.run(Record(0)).failure.traceback)
        """,
}


def test_the_modules_beside_the_script_reach_shards_and_pools(hosts, write, tmp_path):
    for name, text in PROJECT.items():
        write(name, text)
    done = hosts.run("head", sys.executable, "train.py", cwd=tmp_path)
    assert done.stdout.splitlines() == ["(21, 'node1')", "(3.0, 'node2')", *["0.25 True"] * 3], done.stderr


def built_in(path):
    return importlib.metadata.distribution("nemo-gym").locate_file(path).read_text()


@pytest.mark.nemo
def test_gym_reads_the_drivers_config_files_even_one_named_like_its_own(hosts, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(server_path("mcqa"), built_in(server_path("mcqa")).replace("mcqa_simple_agent", "edited_agent"))
    write("configs/quiz.yaml", f"config_paths: [{server_path('mcqa')}]")
    top = write("top.yaml", "config_paths: [configs/quiz.yaml]")
    shard = gym_shard("quiz", nodes={"host": "node1"}, config_paths=[POLICY_PATH, str(top)])
    row = {**example_rows("mcqa")[0], "agent_ref": {"name": "edited_agent"}}
    with sg.build_sharded_gym_actors(gym_config(shard)) as gym:
        assert gym.verify([row], [rf"\boxed{{{row['expected_answer']}}}"])[0].value["reward"] == 1


@pytest.mark.nemo
def test_gyms_own_server_never_stands_in_for_the_users_edited_one(hosts, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent, verifier = "responses_api_agents/simple_agent/app.py", "resources_servers/mcqa/app.py"
    write(agent, built_in(agent))
    write(verifier, built_in(verifier) + "# Edited.\n")
    with pytest.raises(sg.ShardSetupError, match="(?s)node2.*mcqa: the driver has its code in") as caught:
        sg.build_sharded_gym_actors(gym_config(gym_shard("quiz", "mcqa", nodes={"host": "node2"})))
    assert "mcqa/app.py differs" in str(caught.value) and "simple_agent" not in str(caught.value)
