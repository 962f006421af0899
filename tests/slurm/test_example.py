import json
import re
import shutil
import sys

import pytest

from tests.docs.snippets import PATH, SNIPPETS, write_files
from tests.gym_support import gym_config, gym_shard
from tests.support import ROOT

pytestmark = pytest.mark.slurm


def test_smoke_runs_on_three_slurm_nodes_with_its_shard_on_the_gym_group(slurm, project):
    shutil.copytree(ROOT / "examples/slurm", project, dirs_exist_ok=True)
    list_nodes = (
        "import ray; ray.init(); [print(n['Labels']['shardgym/group'], n['NodeID']) for n in ray.nodes()]"
    )
    both = ["sh", "-c", 'python -m shardgym.smoke shards.yaml && python -c "$0"', list_nodes]
    done = slurm.run(
        sys.executable, "-m", "shardgym", "slurm", "job.yaml", "--wait", "--", *both, cwd=project
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 3 of 3 nodes" in done.stdout
    [gym_node] = re.findall(r"^gym (\w{8})", done.stdout, re.MULTILINE)
    assert re.search(rf"guess/0\W+{gym_node}\W+[\d.]+ s\W+5\W", done.stdout), done.stdout
    [service_log] = project.glob("logs/demo-*/service-balancer.log")
    assert '"GET /health HTTP/1.1" 200' in service_log.read_text()
    assert "error" not in done.stdout.lower()
    assert slurm.outside_attempts() == 0


def test_the_commands_in_the_docs_run(slurm, project):
    shutil.copytree(ROOT / "examples/slurm", project, dirs_exist_ok=True)
    write_files(project)
    (project / "train.py").write_text("print('trained')")
    done = slurm.run("bash", "-ec", SNIPPETS["slurm-bash-1"].text, cwd=project, env={"PATH": PATH})

    assert done.returncode == 0, done.stdout + done.stderr
    assert "#SBATCH" in (project / "job.sh").read_text() and "trained" in done.stdout
    assert ["trained" in log.read_text() for log in project.glob("logs/*.log")] == [True, True]


@pytest.mark.nemo
def test_real_gym_runs_in_a_job_against_a_policy_that_is_a_service(slurm, project):
    shard = gym_shard("mcqa", "mcqa", nodes={"shardgym/group": "gym"})
    policy = {
        "policy_base_url": "http://127.0.0.1:8200/v1",
        "policy_model_name": "scripted",
        "policy_api_key": "none",
    }
    (project / "recipe.json").write_text(json.dumps(gym_config(shard, **policy)))
    (project / "policy.py").write_text(
        "import signal\nfrom tests.gym_support import ScriptedPolicy, example_rows\n"
        "with ScriptedPolicy(example_rows('mcqa'), port=8200):\n    signal.pause()\n"
    )
    job = {
        "job_name": "gym",
        "time": "10",
        "config": "recipe.json",
        "groups": [{"name": "train", "nodes": 1}, {"name": "gym", "nodes": 1}],
        "services": [{"name": "policy", "command": "python policy.py", "memory": "1G"}],
    }
    done = slurm.launch(job, "--wait", "--", "python", "-m", "shardgym.smoke", "recipe.json", cwd=project)

    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"mcqa/0\W+\w{8}\W+[\d.]+ s\W+5\W+1\.0", done.stdout), done.stdout
    assert slurm.outside_attempts() == 0
